"""Matrices in memory, and element-wise formulas on them that compile to one loop over vectors."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from llvmlite import ir

from . import floats, language
from .buffers import row_stride
from .language import FLOAT, INTEGER, POINTER, Count, Number, Value, Variable, as_type, builder, fold, loop, maximum


def padded(columns: int) -> int:
    return math.ceil(columns / language.PROCESSOR.lanes) * language.PROCESSOR.lanes


class Elements:
    """A formula over matrices of one shape. Nothing is computed until it is assigned or summed."""

    rows: Count
    columns: Any

    def read(self, row: Count, column: Count, lanes: int) -> Value:
        raise NotImplementedError

    def map(self, function: Callable[[Value], Value]) -> "Elements":
        return _Applied(function, self)

    def __add__(self, other: "Elements | Number") -> "Elements":
        return _Applied(operator.add, self, other)

    def __sub__(self, other: "Elements | Number") -> "Elements":
        return _Applied(operator.sub, self, other)

    def __mul__(self, other: "Elements | Number") -> "Elements":
        return _Applied(operator.mul, self, other)

    __radd__, __rmul__ = __add__, __mul__


class _Applied(Elements):
    def __init__(self, function: Callable[..., Value], first: Elements, *others: Elements | Number) -> None:
        self.function, self.operands = function, (first, *others)
        self.rows, self.columns = first.rows, first.columns

    def read(self, row: Count, column: Count, lanes: int) -> Value:
        values = [part.read(row, column, lanes) if isinstance(part, Elements) else part for part in self.operands]
        return self.function(*values)


@dataclass(eq=False)
class Matrix(Elements):
    """A view of memory. `m[i]` is a row as a matrix, `m[i, j]` a number, and `m[...] = formula` fills it.

    Formulas read and write whole vectors, so they are for matrices from an `Arena`, whose rows are `padded`, and for
    those that `has_whole_vectors` admits.
    """

    address: Count
    rows: Count
    columns: Any
    stride: Count
    dtype: torch.dtype = torch.float32
    offset: Count = 0
    is_transposed: bool = False
    """Rows, not columns, are neighbours in memory, and `stride` is between columns."""
    room: int = 0
    """If its rows are padded, the most that it may have."""
    holds_pairs: bool = False
    """The bits of each element are two bfloat16 values, for two steps of a product's sum."""

    @property
    def T(self) -> "Matrix":
        return replace(self, rows=self.columns, columns=self.rows, is_transposed=not self.is_transposed)

    @property
    def strides(self) -> tuple[Count, Count]:
        return (1, self.stride) if self.is_transposed else (self.stride, 1)

    @property
    def has_whole_vectors(self) -> bool:
        """Whether formulas can use it although it has no padding."""
        return not self.is_transposed and self.columns == padded(self.columns)

    @property
    def start(self) -> Count:
        """The address of its first element."""
        return self.address + self.offset * self.dtype.itemsize

    def part(self, first: Count, rows: Count) -> "Matrix":
        return replace(self, rows=rows, offset=self._index(first, 0))

    def moved(self, elements: Count) -> "Matrix":
        return replace(self, offset=self.offset + elements)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self.read(index[0], index[1], lanes=1)
        return self if index is ... else self.part(index, 1)

    def __setitem__(self, index: Any, new: Any) -> None:
        if isinstance(index, tuple):
            self.write(index[0], index[1], new, lanes=1)
            return
        target = self[index]
        lanes = _lanes_per_step(target)
        for row in loop(0, target.rows):
            for column in loop(0, padded(target.columns), lanes):
                target.write(row, column, new.read(row, column, lanes) if isinstance(new, Elements) else new, lanes)

    def read(self, row: Count, column: Count, lanes: int) -> Value:
        return floats.widen(self.read_bits(row, column, lanes).node, self.dtype)

    def write(self, row: Count, column: Count, value: Number, lanes: int) -> None:
        stored = floats.narrow_quickly(as_type(value, _repeated(FLOAT, lanes)), self.dtype)
        self.write_bits(row, column, Value(stored))

    def read_bits(self, row: Count, column: Count, lanes: int) -> Value:
        kind = _repeated(floats.STORED_AS[self.dtype], lanes)
        return Value(builder().load(self._pointer(row, column), typ=kind, align=1))

    def write_bits(self, row: Count, column: Count, bits: Value) -> None:
        builder().store(bits.node, self._pointer(row, column), align=1)

    def prefetch(self, row: Count, column: Count) -> None:
        """Start fetching that element into cache. It may lie outside the matrix."""
        for_reading, keep, is_data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        language.intrinsic("llvm.prefetch.p0", ir.VoidType(), [self._pointer(row, column), for_reading, keep, is_data])

    def _index(self, row: Count, column: Count) -> Count:
        between_rows, between_columns = self.strides
        return self.offset + row * between_rows + column * between_columns

    def _pointer(self, row: Count, column: Count) -> ir.Value:
        base = builder().inttoptr(as_type(self.address, INTEGER), POINTER)
        index = as_type(self._index(row, column), INTEGER)
        return builder().gep(base, [index], source_etype=floats.STORED_AS[self.dtype])


class Arena:
    """Hands out matrices, one after the other from `address`. Whoever fills one leaves its padding zero."""

    def __init__(self, address: Count) -> None:
        self.address, self.size = address, 0

    def matrix(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Matrix:
        per_float = torch.float32.itemsize // dtype.itemsize
        stride = row_stride(math.ceil(columns / per_float))
        matrix = Matrix(self.address, rows, columns, stride * per_float, dtype, self.size * per_float, room=rows)
        self.size += rows * stride
        return matrix


def total(elements: Elements) -> Value:
    return _reduce(elements, operator.add, 0.0)


def largest(elements: Elements) -> Value:
    return _reduce(elements, maximum, -math.inf)


def _reduce(elements: Elements, combine: Callable[[Value, Value], Value], neutral: float) -> Value:
    lanes = _lanes_per_step(elements)
    result = Variable(Value(as_type(neutral, _repeated(FLOAT, lanes))))
    for row in loop(0, elements.rows):
        for column in loop(0, padded(elements.columns), lanes):
            result.value = combine(result.value, elements.read(row, column, lanes))
    return fold(result.value, combine)


def _lanes_per_step(elements: Elements) -> int:
    """Up to four registers at a time, since a sum into one would wait for itself."""
    return math.gcd(padded(elements.columns), 4 * language.PROCESSOR.lanes)


def _repeated(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)
