"""The parameters' gradients, added up from their parts in one launch."""

import triton
import triton.language as tl

from .tiles import inside

_PARTS_AT_ONCE = tl.constexpr(32)


@triton.jit
def _sum_rows(parts, factors, row, d, count, ROWS: tl.constexpr, DIM: tl.constexpr):
    """[d] of one row of `parts` [count,ROWS,DIM], summed with the weights `factors` [count,ROWS] if there are any."""
    total = tl.zeros([_PARTS_AT_ONCE, d.shape[0]], tl.float32)
    for start in range(0, count, _PARTS_AT_ONCE):
        part = start + tl.arange(0, _PARTS_AT_ONCE).to(tl.int64)
        rows = part * ROWS + row
        values = tl.load(parts + rows[:, None] * DIM + d[None, :], inside(part < count, d, DIM), 0).to(tl.float32)
        if factors is not None:
            values *= tl.load(factors + rows, part < count, 0)[:, None]
        total += values
    return tl.sum(total, 0)


@triton.jit
def _sum_column(matrix, column, count, COLUMNS: tl.constexpr):
    total = tl.zeros([1024], tl.float32)
    for start in range(0, count, 1024):
        rows = start + tl.arange(0, 1024)
        total += tl.load(matrix + rows.to(tl.int64) * COLUMNS + column, rows < count, 0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["samples", "part_count", "tile_count"])
def add_parameter_gradients(
    parts, d_residuals, masses, tile_d_biases,
    d_weight, d_covariance_projection, d_gate_weight, d_centroids, d_bias, d_gate_bias,
    samples, part_count, tile_count,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, WEIGHT_ROWS: tl.constexpr,
    PART_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """A program for each row of `parts`, then each centroid, then each bias, of which the gate's comes last."""
    row, d = tl.program_id(0), tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    if row < PART_ROWS:
        if parts is not None:
            total = _sum_rows(parts, None, row, d, part_count, PART_ROWS, DIM)
            axis = row - WEIGHT_ROWS
            if d_weight is not None:
                tl.store(d_weight + row * DIM + d, total, (d < DIM) & (row < WEIGHT_ROWS))
            if d_covariance_projection is not None:
                tl.store(d_covariance_projection + axis * DIM + d, total, (d < DIM) & (axis >= 0) & (axis < WIDTH))
            if d_gate_weight is not None:
                tl.store(d_gate_weight + d, total, (d < DIM) & (row == PART_ROWS - 1))
    elif row < PART_ROWS + CLUSTERS:
        if d_centroids is not None:
            cluster = row - PART_ROWS
            total = _sum_rows(d_residuals, masses, cluster, d, samples, CLUSTERS, DIM)
            tl.store(d_centroids + cluster * DIM + d, -total, d < DIM)
    elif tl.program_id(1) == 0:
        choice = row - PART_ROWS - CLUSTERS
        if choice < CHOICES:
            if d_bias is not None:
                tl.store(d_bias + choice, _sum_column(tile_d_biases, choice, tile_count, CHOICES + 1))
        elif d_gate_bias is not None:
            tl.store(d_gate_bias, _sum_column(tile_d_biases, CHOICES, tile_count, CHOICES + 1))
