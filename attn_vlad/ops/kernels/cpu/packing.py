"""The operands of the large products, in the form that `multiply` takes. Their dtype is chosen here."""

from dataclasses import replace
from typing import Any, cast

import torch

from . import floats, language
from .language import Count, loop, when
from .matrices import Arena, Matrix, padded
from .operands import Operands, loaded, readable


class Packer:
    """Bfloat16 features are multiplied as they are where the processor can, and what they meet is rounded to suit.

    The instruction takes two steps of the sum at once, so those must lie side by side in both operands.
    """

    def __init__(self, operands: Operands, scratch: Arena) -> None:
        self._scratch = scratch
        self.rounds = operands.formula.dtype() == torch.bfloat16 and language.PROCESSOR.multiplies_bfloat16
        self.dtype = torch.bfloat16 if self.rounds else torch.float32

    def left(self, matrix: Matrix) -> Matrix:
        if self.rounds and matrix.is_transposed:
            return self.right(matrix.T).T
        return self.rounded(matrix)

    def right(self, matrix: Matrix) -> Matrix:
        if not self.rounds:
            return loaded(self._scratch, matrix) if matrix.is_transposed else self.rounded(matrix)
        if not matrix.is_transposed:
            return self._pair_rows(self.rounded(matrix))
        source = self.rounded(matrix.T)
        pairs = Matrix(source.start, source.rows, _half(source.columns), source.stride // 2)
        return replace(loaded(self._scratch, pairs.T), holds_pairs=True)

    def exact_right(self, matrix: Matrix) -> list[Matrix]:
        """Right operands that add up to the transposed `matrix`: the rounded one, and what rounding took from it."""
        if not self.rounds or matrix.dtype == self.dtype:
            return [self.right(matrix.T)]
        exact = readable(self._scratch, matrix)
        high, low = self.rounded(exact), self._scratch.matrix(cast(int, exact.rows), exact.columns, self.dtype)
        low[...] = exact - high
        return [self.right(high.T), self.right(low.T)]

    def rounded(self, matrix: Matrix) -> Matrix:
        """`matrix` in the products' dtype and with padding, which is a copy only if it lacks either."""
        if matrix.dtype == self.dtype and matrix.room:
            return matrix
        return loaded(self._scratch, matrix, self.dtype)

    def _pair_rows(self, source: Matrix) -> Matrix:
        lanes, rows = language.PROCESSOR.lanes, language.as_value(source.rows)
        target = self._scratch.matrix(_half(source.room), source.columns)

        def pair(row: Count, has_second: bool) -> None:
            for column in loop(0, padded(source.columns), lanes):
                first = source.read(2 * row, column, lanes)
                second = source.read(2 * row + 1, column, lanes) if has_second else 0.0
                target.write(row, column, floats.pair(first, second), lanes)

        for row in loop(0, rows // 2):
            pair(row, has_second=True)
        with when(rows % 2 > 0):
            pair(rows // 2, has_second=False)
        return replace(target, rows=_half(source.rows), holds_pairs=True)


def _half(count: Any) -> Any:
    return (count + 1) // 2
