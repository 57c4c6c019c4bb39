"""Copies between a tensor and a thread's own matrices. Only these know of dtypes, memory orders and ragged ends."""

from functools import cache, partial

import torch

from . import language
from .language import Count, Function, Processor, Value, call, loop, shuffle
from .matrices import Matrix, padded

_BLOCK = 8
# A map's channels lie far apart, so the processor does not guess which is read next.
_PREFETCHED_ROWS = 16


def load(target: Matrix, source: Matrix) -> None:
    """Copy `source` into the first columns of `target`, and zero the others with the padding."""
    if source.columns != padded(target.columns):
        target[...] = 0.0
    copy(target, source)


def copy(target: Matrix, source: Matrix) -> None:
    """Copy all of `source`, and touch nothing else."""
    if source.is_transposed:
        target, source = target.T, source.T
    function = _compiled(language.PROCESSOR, target.dtype, source.dtype, target.is_transposed)
    call(function.address, target.start, target.stride, source.start, source.stride, source.rows, source.columns)


@cache
def _compiled(processor: Processor, target: torch.dtype, source: torch.dtype, transposes: bool) -> Function:
    return Function(partial(_copy, target, source, transposes), 6)


def _copy(target_dtype: torch.dtype, source_dtype: torch.dtype, transposes: bool, *arguments: Value) -> None:
    target_start, target_stride, source_start, source_stride, rows, columns = arguments
    source = Matrix(source_start, rows, columns, source_stride, source_dtype)
    target = Matrix(target_start, rows, columns, target_stride, target_dtype, is_transposed=transposes)
    if not transposes:
        lanes = language.PROCESSOR.lanes
        whole_columns = columns - columns % lanes
        for row in loop(0, rows):
            for column in loop(0, whole_columns, lanes):
                target.write(row, column, source.read(row, column, lanes), lanes)
            _copy_singly(target[row], source[row], whole_columns)
        return
    whole_rows, whole_columns = rows - rows % _BLOCK, columns - columns % _BLOCK
    for row in loop(0, whole_rows, _BLOCK):
        for column in loop(0, whole_columns, _BLOCK):
            for line in range(_BLOCK):
                source.prefetch(row + line + _PREFETCHED_ROWS, column)
            block = [source.read(row + line, column, _BLOCK) for line in range(_BLOCK)]
            for line, vector in enumerate(_transposed(block)):
                target.write(row, column + line, vector, _BLOCK)
        _copy_singly(target.part(row, _BLOCK), source.part(row, _BLOCK), whole_columns)
    _copy_singly(target.part(whole_rows, rows - whole_rows), source.part(whole_rows, rows - whole_rows), 0)


def _copy_singly(target: Matrix, source: Matrix, first_column: Count) -> None:
    for column in loop(first_column, source.columns):
        for row in loop(0, source.rows):
            target[row, column] = source[row, column]


def _transposed(block: list[Value]) -> list[Value]:
    """Swap the corners of each 2×2 square, then those of each 4×4 square, and then those of the whole."""
    block = list(block)
    for side in (1, 2, 4):
        upper_lanes = [lane - side + _BLOCK if lane & side else lane for lane in range(_BLOCK)]
        lower_lanes = [lane + side for lane in upper_lanes]
        for upper in range(_BLOCK):
            if not upper & side:
                pair = block[upper], block[upper + side]
                block[upper], block[upper + side] = shuffle(*pair, upper_lanes), shuffle(*pair, lower_lanes)
    return block
