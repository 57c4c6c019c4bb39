"""The shapes of what the forward kernel leaves for the backward kernel. They do not depend on the processor."""

import math

import torch

from ..variants import Buffers, Formula

CACHE_LINE = 16  # In float32 values. No processor has wider vectors.


def row_stride(columns: int) -> int:
    lines = math.ceil(columns / CACHE_LINE)
    # With an even number of lines to a row, a column would crowd into a few of the cache's sets.
    if lines % 2 == 0:
        lines += 1
    return lines * CACHE_LINE


def record_shapes(formula: Formula) -> dict[str, tuple[int, int]]:
    """The matrices of one sample. `lengths` are those of the residuals."""
    clusters, width = formula.clusters, formula.width
    shapes = {"sums": (clusters, formula.dim), "masses": (1, formula.choices), "lengths": (1, clusters)}
    if formula.has("dot_projection"):
        shapes |= dict.fromkeys(["theta", "phi"], (clusters, width))
        shapes |= dict.fromkeys(["correlation", "signed_root"], (clusters, clusters))
    if formula.has("covariance_projection"):
        steps = ["covariance", "unit_covariance", "first_step", "first_root", "second_step", "second_root"]
        shapes |= dict.fromkeys(steps, (width, width))
    return shapes


def record_size(formula: Formula) -> int:
    return sum(rows * row_stride(columns) for rows, columns in record_shapes(formula).values())


def position_widths(formula: Formula) -> tuple[int, int]:
    """The room for one position's probabilities, and for its projection."""
    projected = formula.width if formula.has("covariance_projection") else 0
    return math.ceil(formula.choices / CACHE_LINE) * CACHE_LINE, math.ceil(projected / CACHE_LINE) * CACHE_LINE


def saved(formula: Formula, samples: int, positions: int) -> Buffers:
    """It holds nothing of the output, which callers may overwrite."""
    if not formula.wanted:
        return {}
    return {
        "records": ((samples, record_size(formula)), torch.float32),
        "per_position": ((samples, positions, sum(position_widths(formula))), torch.float32),
    }
