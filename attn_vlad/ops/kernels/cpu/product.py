"""The matrix product. Its operands are already in cache, so unlike a BLAS it does not copy them first."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import torch
from llvmlite import ir

from . import floats, language
from .language import FLOAT, INTEGER, Count, Function, Processor, Value, Variable, as_type, call, loop, minimum, when
from .matrices import Matrix, padded

AddProduct = Callable[[Value, Value, Value], Value]

# A block of the result stays in registers. By their number, these are its widths in vectors and the heights for each.
# Narrower and lower ones take what is left over.
_BLOCKS: dict[int, dict[int, tuple[int, ...]]] = {
    16: {2: (6, 4, 2, 1), 1: (6, 4, 2, 1)},
    32: {4: (6, 4, 1), 3: (8, 4, 1), 2: (8, 4, 1), 1: (8, 4, 1)},
}
# So much of the right operand stays in the first-level cache while all rows pass by it.
_PANEL_BYTES = 16384


def multiply(result: Matrix, left: Matrix, right: Matrix, add: Value | bool = False) -> None:
    """`result` [M,N] becomes `left` [M,K] times `right` [K,N], or gains it. Only `left` may be transposed.

    The operands are float32, or both come from a `Packer`.
    """
    assert not result.is_transposed
    assert not right.is_transposed
    assert right.holds_pairs == (left.holds_pairs or left.dtype == torch.bfloat16)
    keeps_result = language.where(add, Value(INTEGER(1)), 0) if isinstance(add, Value) else int(add)
    between_rows, left_step = left.strides
    left_row_bytes = between_rows * left.dtype.itemsize
    lanes, widest = language.PROCESSOR.lanes, max(_BLOCKS[language.PROCESSOR.registers])
    blocks, rest = divmod(padded(right.columns) // lanes, widest)
    for first, count, vectors in ((0, blocks, widest), (blocks * widest * lanes, 1, rest)):
        if count and vectors:
            places = result.moved(first).start, left.start, right.moved(first).start
            strides = result.stride, left_row_bytes, left_step, right.stride
            sizes = left.rows, right.rows, count * vectors * lanes
            function = _compiled(language.PROCESSOR, vectors, right.holds_pairs)
            call(function.address, *places, *strides, *sizes, keeps_result)


@cache
def _compiled(processor: Processor, vectors: int, in_pairs: bool) -> Function:
    """Each width of block is a function of its own, since few layers need more than one."""
    return Function(partial(_product, vectors, floats.add_paired_products if in_pairs else _add_product), 11)


def _add_product(sums: Value, left: Value, right: Value) -> Value:
    return sums + left * right


def _product(vectors: int, add_product: AddProduct, *arguments: Value) -> None:
    result_start, left_start, right_start, result_stride, left_row_bytes, left_step, right_stride = arguments[:7]
    rows, depth, columns, keeps_result = arguments[7:]
    width, heights = vectors * language.PROCESSOR.lanes, _BLOCKS[language.PROCESSOR.registers][vectors]
    panel_depth = _PANEL_BYTES // (4 * width)
    for first in loop(0, depth, panel_depth):
        steps, adds = minimum(depth - first, panel_depth), keeps_result + first > 0
        for column in loop(0, columns, width):
            right = Matrix(right_start, steps, width, right_stride, offset=first * right_stride + column)
            for row, height in _cut(rows, heights):
                result = Matrix(result_start, height, width, result_stride, offset=row * result_stride + column)
                starts = [left_start + (row + line) * left_row_bytes for line in range(height)]
                left_rows = [Matrix(start, steps, 1, left_step, offset=first * left_step) for start in starts]
                _block(result, left_rows, right, adds, add_product)


def _cut(length: Value, sizes: Sequence[int]) -> Iterator[tuple[Count, int]]:
    """The start and size of each piece, in a loop for each size."""
    done: Count = 0
    for size in sizes:
        end = length - (length - done) % size
        for start in loop(done, end, size):
            yield start, size
        done = end


def _block(result: Matrix, left_rows: list[Matrix], right: Matrix, adds: Value, add_product: AddProduct) -> None:
    lanes = language.PROCESSOR.lanes
    assert isinstance(result.rows, int)
    rows, columns = range(result.rows), range(0, result.columns, lanes)
    zero = Value(as_type(0.0, ir.VectorType(FLOAT, lanes)))
    sums = {(row, column): Variable(zero) for row in rows for column in columns}
    for step in loop(0, right.rows):
        vectors = {column: right.read(step, column, lanes) for column in columns}
        for row in rows:
            factor = Value(as_type(left_rows[row][step, 0], zero.node.type))
            for column in columns:
                sums[row, column].value = add_product(sums[row, column].value, factor, vectors[column])
    # Last, since a long sum that took its terms one by one would round most of each away.
    with when(adds):
        for (row, column), running in sums.items():
            running.value += result.read(row, column, lanes)
    for (row, column), running in sums.items():
        result.write(row, column, running.value, lanes)
