"""Copies between a tensor and a thread's own matrices. Only these know of memory orders and ragged ends."""

from functools import cache

import torch

from . import floats, language
from .language import Count, Function, Processor, Value, as_value, call, loop, minimum, shuffle, where
from .matrices import Matrix, padded

Kind = tuple[torch.dtype, bool]
"""A matrix's dtype, and whether it is transposed."""

# A map's channels lie far apart, so the processor does not guess which is read next.
_PREFETCHED_ROWS = 16


def load(target: Matrix, source: Matrix) -> None:
    """Copy `source` into the first columns of `target`, and zero the others with the padding."""
    if source.columns != padded(target.columns):
        target[...] = 0.0
    copy(target, source)


def copy(target: Matrix, source: Matrix) -> None:
    """Copy all of `source`, and touch nothing else."""
    if source.is_transposed or target.is_transposed:
        target, source = target.T, source.T
    function = _compiled(language.PROCESSOR, (target.dtype, target.is_transposed), (source.dtype, source.is_transposed))
    call(function.address, target.start, target.stride, source.start, source.stride, source.rows, source.columns)


@cache
def _compiled(processor: Processor, target_kind: Kind, source_kind: Kind) -> Function:
    def body(*arguments: Value) -> None:
        target_start, target_stride, source_start, source_stride, rows, columns = arguments
        target = Matrix(target_start, rows, columns, target_stride, target_kind[0], is_transposed=target_kind[1])
        source = Matrix(source_start, rows, columns, source_stride, source_kind[0], is_transposed=source_kind[1])
        if target.is_transposed or source.is_transposed:
            _copy_blocks(target, source)
        else:
            _copy_rows(target, source)

    return Function(body, 6)


def _copy_rows(target: Matrix, source: Matrix) -> None:
    lanes = language.PROCESSOR.lanes
    whole_columns = source.columns - source.columns % lanes
    for row in loop(0, source.rows):
        for column in loop(0, whole_columns, lanes):
            target.write_bits(row, column, _read_for(target, source, row, column, lanes))
        _copy_singly(target[row], source[row], whole_columns)


def _copy_blocks(target: Matrix, source: Matrix) -> None:
    """The one that is not transposed is usually a tensor and not in cache, so the loops follow its rows."""
    lanes, rows, columns = language.PROCESSOR.lanes, as_value(source.rows), source.columns
    tensor = source if target.is_transposed else target
    block_rows, block_columns = _left_to_blocks(rows), _left_to_blocks(columns)

    def vector_starts(matrix: Matrix, row: Value, column: Value) -> list[tuple[Value, Value]]:
        return [(row, column + line) if matrix.is_transposed else (row + line, column) for line in range(lanes)]

    for next_row in loop(0, block_rows, lanes):
        row = minimum(rows - lanes, next_row)
        for next_column in loop(0, block_columns, lanes):
            column = minimum(columns - lanes, next_column)
            for start in vector_starts(tensor, row + _PREFETCHED_ROWS, column):
                tensor.prefetch(*start)
            block = [_read_for(target, source, *start, lanes) for start in vector_starts(source, row, column)]
            for start, vector in zip(vector_starts(target, row, column), _transposed(block), strict=True):
                target.write_bits(*start, vector)
        _copy_singly(target.part(row, lanes), source.part(row, lanes), block_columns)
    _copy_singly(target.part(block_rows, rows - block_rows), source.part(block_rows, rows - block_rows), 0)


def _left_to_blocks(length: Value) -> Value:
    """How much of a side is copied in square blocks. The last may overlap the one before, unless little remains."""
    lanes = language.PROCESSOR.lanes
    rest = length % lanes
    return where((length > lanes) & (rest > 2), length, length - rest)


def _read_for(target: Matrix, source: Matrix, row: Count, column: Count, lanes: int) -> Value:
    """Elements of `source` as the bits that `target` stores."""
    if target.dtype == source.dtype:
        return source.read_bits(row, column, lanes)
    return Value(floats.narrow(source.read(row, column, lanes).node, target.dtype))


def _copy_singly(target: Matrix, source: Matrix, first_column: Count) -> None:
    for column in loop(first_column, source.columns):
        for row in loop(0, source.rows):
            target.write_bits(row, column, _read_for(target, source, row, column, 1))


def _transposed(block: list[Value]) -> list[Value]:
    """Swap the corners of each 2×2 square, then those of each 4×4 square, and so on up to the whole."""
    block, size = list(block), len(block)
    for side in (2**power for power in range(size.bit_length() - 1)):
        upper_lanes = [lane - side + size if lane & side else lane for lane in range(size)]
        lower_lanes = [lane + side for lane in upper_lanes]
        for upper in range(size):
            if not upper & side:
                pair = block[upper], block[upper + side]
                block[upper], block[upper + side] = shuffle(*pair, upper_lanes), shuffle(*pair, lower_lanes)
    return block
