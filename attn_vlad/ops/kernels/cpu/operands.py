"""What a kernel is given, as matrices."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...operands import Inputs
from ..variants import Formula, input_shapes
from .buffers import position_widths, record_shapes, record_size
from .copying import load
from .language import INTEGER, POINTER, Count, Value, builder
from .matrices import Arena, Matrix


class Numbers(NamedTuple):
    """A kernel's first arguments. The addresses of the `Inputs` follow, and in the backward pass their gradients'."""

    samples: Any
    positions: Any
    sample_stride: Any
    stride: Any
    """Of x, along the axis that is not adjacent in memory."""
    workers: Any
    team_size: Any
    scratch_size: Any
    """The float32 values of one worker."""
    scratch: Any
    descriptors: Any
    """The output, or in the backward pass its gradient."""
    records: Any
    per_position: Any


ARGUMENTS = len(Numbers._fields) + 2 * len(Inputs._fields)


class Record(SimpleNamespace):
    """All that is kept of one sample: the matrices that `buffers.record_shapes` names."""

    def __init__(self, formula: Formula, address: Count) -> None:
        arena = Arena(address)
        super().__init__(**{name: arena.matrix(*shape) for name, shape in record_shapes(formula).items()})


class Operands:
    """The arguments of a kernel, for x whose channels or else whose positions are adjacent in memory."""

    def __init__(self, formula: Formula, positions_adjacent: bool, address: Value) -> None:
        code = builder()
        start = code.inttoptr(address.node, POINTER)
        places = [code.gep(start, [INTEGER(index)], source_etype=INTEGER) for index in range(ARGUMENTS)]
        values = iter([Value(code.load(place, typ=INTEGER)) for place in places])
        self.formula, self.positions_adjacent = formula, positions_adjacent
        self.numbers = Numbers(*(next(values) for _ in Numbers._fields))
        self._inputs = {name: next(values) for name in Inputs._fields}
        self._gradients = {name: next(values) for name in Inputs._fields}

    def x(self, sample: Count) -> Matrix:
        """[N,D]"""
        return self._like_x(self._inputs["x"], self.numbers.stride, sample * self.numbers.sample_stride)

    def x_gradient(self, sample: Count) -> Matrix:
        """[N,D]"""
        positions, dim = self.numbers.positions, self.formula.dim
        stride = positions if self.positions_adjacent else dim
        return self._like_x(self._gradients["x"], stride, sample * positions * dim)

    def input(self, name: str) -> Matrix:
        return self._dense(name, self._inputs[name])

    def gradient(self, name: str) -> Matrix:
        return self._dense(name, self._gradients[name])

    def shape(self, name: str) -> tuple[Any, Any]:
        """Of an input. A vector is one row."""
        shape = input_shapes(self.formula, self.numbers.samples, self.numbers.positions)[name]
        return (shape[0], shape[1]) if len(shape) == 2 else (1, shape[0])

    def descriptor(self, sample: Count, branch: str | None = None) -> Matrix:
        """The part of a sample's descriptor that is VLAD's [K,D] or a branch's square, or of its gradient."""
        formula = self.formula
        start, rows, columns = 0, formula.clusters, formula.dim
        if branch is not None:
            start = formula.start_of(branch)
            rows = columns = formula.clusters if branch == "dot" else formula.width
        return Matrix(self.numbers.descriptors, rows, columns, columns, formula.dtype(), sample * formula.size + start)

    def record(self, index: Count) -> Record:
        size = record_size(self.formula)
        return Record(self.formula, self.numbers.records + index * size * torch.float32.itemsize)

    def saved(self, sample: Count, first: Count, count: Count) -> tuple[Matrix, Matrix]:
        """The probabilities [count,K+G] and projections [count,d] of the positions from `first` on."""
        formula, widths = self.formula, position_widths(self.formula)
        stride = sum(widths)
        offset = (sample * self.numbers.positions + first) * stride
        address = self.numbers.per_position
        probabilities = Matrix(address, count, formula.choices, stride, offset=offset)
        return probabilities, Matrix(address, count, formula.width, stride, offset=offset + widths[0])

    def scratch(self, thread: Value) -> Arena:
        return Arena(self.numbers.scratch + thread * self.numbers.scratch_size * torch.float32.itemsize)

    def _like_x(self, address: Value, stride: Count, offset: Count) -> Matrix:
        positions, dim, dtype = self.numbers.positions, self.formula.dim, self.formula.dtype()
        return Matrix(address, positions, dim, stride, dtype, offset, self.positions_adjacent)

    def _dense(self, name: str, address: Value) -> Matrix:
        rows, columns = self.shape(name)
        return Matrix(address, rows, columns, columns, self.formula.dtype(name))


def loaded(scratch: Arena, source: Matrix, dtype: torch.dtype = torch.float32) -> Matrix:
    """A padded copy."""
    room = source.rows if isinstance(source.rows, int) else source.room
    target = scratch.matrix(room, source.columns, dtype).part(0, source.rows)
    if source.has_whole_vectors:
        target[...] = source
    else:
        load(target, source)
    return target


def readable(scratch: Arena, source: Matrix) -> Matrix:
    """`source` for element-wise formulas, which is a copy only if it needs widening or padding."""
    is_ready = source.dtype == torch.float32 and source.has_whole_vectors
    return source if is_ready else loaded(scratch, source)
