"""The matrix product. Its operands are already in cache, so unlike a BLAS it does not copy them first."""

from collections.abc import Iterator, Sequence
from functools import cache

from llvmlite import ir

from . import language
from .language import FLOAT, INTEGER, Count, Function, Processor, Value, Variable, as_type, call, loop, minimum, when
from .matrices import Matrix, padded

# A block of the result stays in registers. Lower ones take the rows that are left over.
_HEIGHTS = (6, 4, 2, 1)
# So much of the right operand stays in the first-level cache while all rows pass by it.
_PANEL_BYTES = 16384


def multiply(result: Matrix, left: Matrix, right: Matrix, add: Value | bool = False) -> None:
    """`result` [M,N] becomes `left` [M,K] times `right` [K,N], or gains it. Only `left` may be transposed."""
    assert not result.is_transposed
    assert not right.is_transposed
    keeps_result = language.where(add, Value(INTEGER(1)), 0) if isinstance(add, Value) else int(add)
    operands = result.start, result.stride, left.start, *left.strides, right.start, right.stride
    call(_compiled(language.PROCESSOR).address, *operands, left.rows, left.columns, padded(right.columns), keeps_result)


@cache
def _compiled(processor: Processor) -> Function:
    return Function(_product, 11)


def _product(*arguments: Value) -> None:
    result_start, result_stride, left_start, left_stride, left_step, right_start, right_stride = arguments[:7]
    rows, depth, columns, keeps_result = arguments[7:]
    lanes, widest = language.PROCESSOR.lanes, language.PROCESSOR.registers // 8
    panel_depth = _PANEL_BYTES // (4 * lanes * widest)
    for first in loop(0, depth, panel_depth):
        steps, adds = minimum(depth - first, panel_depth), keeps_result + first > 0
        for column, width in _cut(columns, [vectors * lanes for vectors in (4, 2, 1) if vectors <= widest]):
            right = Matrix(right_start, steps, width, right_stride, offset=first * right_stride + column)
            for row, height in _cut(rows, _HEIGHTS):
                result = Matrix(result_start, height, width, result_stride, offset=row * result_stride + column)
                left = Matrix(left_start, height, steps, left_stride, offset=row * left_stride + first * left_step)
                _block(result, left, left_step, right, adds)


def _cut(length: Value, sizes: Sequence[int]) -> Iterator[tuple[Count, int]]:
    """The start and size of each piece, in a loop for each size."""
    done: Count = 0
    for size in sizes:
        end = length - (length - done) % size
        for start in loop(done, end, size):
            yield start, size
        done = end


def _block(result: Matrix, left: Matrix, left_step: Value, right: Matrix, adds: Value) -> None:
    lanes = language.PROCESSOR.lanes
    assert isinstance(result.rows, int)
    rows, columns = range(result.rows), range(0, result.columns, lanes)
    zero = Value(as_type(0.0, ir.VectorType(FLOAT, lanes)))
    sums = {(row, column): Variable(zero) for row in rows for column in columns}
    left_rows = [Matrix(left[row].start, left.columns, 1, left_step) for row in rows]
    for step in loop(0, right.rows):
        vectors = {column: right.read(step, column, lanes) for column in columns}
        for row in rows:
            factor = left_rows[row][step, 0]
            for column in columns:
                sums[row, column].value += factor * vectors[column]
    # Last, since a long sum that took its terms one by one would round most of each away.
    with when(adds):
        for (row, column), running in sums.items():
            running.value += result.read(row, column, lanes)
    for (row, column), running in sums.items():
        result.write(row, column, running.value, lanes)
