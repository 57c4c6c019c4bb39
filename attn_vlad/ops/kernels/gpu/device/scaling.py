"""The L2s of `reference.normalize`, which come down to one factor for each row and each branch."""

import triton
import triton.language as tl

from ..buffers import FACTOR_COUNT
from .tiles import as_operand, inverse_length, load_channels, load_rows, store_rows

# What `factors` holds for each sample. The first three are the inverse lengths of the descriptor's unscaled parts.
VLAD_FACTOR, DOT_FACTOR, COVARIANCE_FACTOR = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
JOINT_FACTOR = tl.constexpr(3)  # The last L2.
CORRELATION_FACTOR = tl.constexpr(4)  # 1 / ‖Z‖
FACTORS = tl.constexpr(FACTOR_COUNT)


@triton.jit
def _squared_lengths(block_squares, k, CLUSTERS: tl.constexpr, BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr):
    block = tl.arange(0, PADDED_BLOCKS)[:, None]
    return tl.sum(
        tl.load(block_squares + block * CLUSTERS + k[None, :], (block < BLOCKS) & (k < CLUSTERS)[None, :], 0), 0
    )


@triton.jit
def _outer_factors(
    block_squares, factors,
    CLUSTERS: tl.constexpr, EPS: tl.constexpr, DOT_WEIGHT: tl.constexpr, COVARIANCE_WEIGHT: tl.constexpr,
    BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The L2 of all rows together, and that of the whole descriptor."""
    row_squares = _squared_lengths(block_squares, tl.arange(0, BLOCK_K), CLUSTERS, BLOCKS, PADDED_BLOCKS)
    vlad = inverse_length(tl.sum(tl.minimum(row_squares / (EPS * EPS), 1.0)))
    # Each part has the length of its weight, unless it is zero.
    squares = tl.where(vlad == 0, 0.0, 1.0)
    if DOT_WEIGHT is not None:
        squares += tl.where(tl.load(factors + DOT_FACTOR) == 0, 0.0, DOT_WEIGHT * DOT_WEIGHT)
    if COVARIANCE_WEIGHT is not None:
        squares += tl.where(tl.load(factors + COVARIANCE_FACTOR) == 0, 0.0, COVARIANCE_WEIGHT * COVARIANCE_WEIGHT)
    return vlad, inverse_length(squares)


@triton.jit
def _scale_branch(unscaled, descriptors, factor, COUNT: tl.constexpr):
    for start in range(0, COUNT, 1024):
        index = start + tl.arange(0, 1024)
        tl.store(descriptors + index, load_channels(unscaled, 0, index, COUNT) * factor, index < COUNT)


@triton.jit
def scale_descriptors(
    residuals, block_squares, descriptors, lengths, factors,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr,
    DOT_START: tl.constexpr, DOT_WEIGHT: tl.constexpr, COVARIANCE_START: tl.constexpr, COVARIANCE_WEIGHT: tl.constexpr,
    BLOCKS: tl.constexpr, PADDED_BLOCKS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_D: tl.constexpr,
):  # fmt: skip
    """BLOCK_ROWS rows a program, and then a program for each branch. `descriptors` may be `residuals` itself."""
    sample, step = tl.program_id(0).to(tl.int64), tl.program_id(1)
    residuals += sample * SIZE
    descriptors += sample * SIZE
    block_squares += sample * BLOCKS * CLUSTERS
    if factors is not None:
        factors += sample * FACTORS
    vlad, joint = _outer_factors(
        block_squares, factors, CLUSTERS, EPS, DOT_WEIGHT, COVARIANCE_WEIGHT, BLOCKS, PADDED_BLOCKS, BLOCK_K
    )

    if SIZE == CLUSTERS * DIM or step * BLOCK_ROWS < CLUSTERS:
        k, d = step * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
        rows = load_rows(residuals, k, d, CLUSTERS, DIM)
        length = tl.sqrt(_squared_lengths(block_squares, k, CLUSTERS, BLOCKS, PADDED_BLOCKS))
        scaled = rows.to(tl.float32) * (joint * vlad / tl.maximum(length, EPS))[:, None]
        store_rows(descriptors, scaled, k, d, CLUSTERS, DIM)
        if lengths is not None:
            tl.store(lengths + sample * CLUSTERS + k, length, k < CLUSTERS)
            tl.store(factors + VLAD_FACTOR, vlad, step == 0)
            tl.store(factors + JOINT_FACTOR, joint, step == 0)
    elif DOT_START is not None and step == tl.cdiv(CLUSTERS, BLOCK_ROWS):
        factor = joint * DOT_WEIGHT * tl.load(factors + DOT_FACTOR)
        _scale_branch(residuals + DOT_START, descriptors + DOT_START, factor, CLUSTERS * CLUSTERS)
    elif COVARIANCE_START is not None:
        factor = joint * COVARIANCE_WEIGHT * tl.load(factors + COVARIANCE_FACTOR)
        _scale_branch(residuals + COVARIANCE_START, descriptors + COVARIANCE_START, factor, WIDTH * WIDTH)


@triton.jit
def _along_vlad(upstream, residuals, lengths, CLUSTERS: tl.constexpr, DIM: tl.constexpr, EPS: tl.constexpr):
    """The upstream gradient times all rows, each after its own L2."""
    total = tl.zeros([1024], tl.float32)
    for start in range(0, CLUSTERS * DIM, 1024):
        index = start + tl.arange(0, 1024)
        terms = load_channels(upstream, 0, index, CLUSTERS * DIM) * load_channels(residuals, 0, index, CLUSTERS * DIM)
        total += terms / tl.maximum(tl.load(lengths + index // DIM, index < CLUSTERS * DIM, 1), EPS)
    return tl.sum(total)


@triton.jit
def scale_backward(
    upstream, residuals, lengths, factors, centroids, channel_gate, d_sums_from_dot, d_sums, d_residuals, d_masses,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """BLOCK_ROWS rows a program. `d_sums` has the channel gate folded in, as the weights have.

    The last L2 counts as a constant: its gradient lies along each part, where the part's own L2 removes it.
    """
    sample = tl.program_id(0).to(tl.int64)
    k, d = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)
    upstream += sample * SIZE
    residuals += sample * SIZE
    lengths += sample * CLUSTERS
    length = tl.load(lengths + k, k < CLUSTERS, float("inf"))
    vlad = tl.load(factors + sample * FACTORS + VLAD_FACTOR)
    joint = tl.load(factors + sample * FACTORS + JOINT_FACTOR)
    intra = 1 / tl.maximum(length, EPS)
    directions = load_rows(residuals, k, d, CLUSTERS, DIM).to(tl.float32) * intra[:, None]
    d_rows = load_rows(upstream, k, d, CLUSTERS, DIM).to(tl.float32)

    # A full row loses the gradient along itself; a fading row only its share of that along the whole vector.
    along = tl.sum(d_rows * directions, 1)
    if tl.min(length) <= EPS:
        along_vlad = _along_vlad(upstream, residuals, lengths, CLUSTERS, DIM, EPS)
        along = tl.where(length > EPS, along, along_vlad * vlad * vlad)
    d_rows = (d_rows - directions * along[:, None]) * (intra * vlad * joint)[:, None]
    if d_residuals is not None:
        store_rows(d_residuals + sample * CLUSTERS * DIM, d_rows, k, d, CLUSTERS, DIM)

    exact = d_rows
    if d_sums_from_dot is not None:
        exact += load_rows(d_sums_from_dot + sample * CLUSTERS * DIM, k, d, CLUSTERS, DIM).to(tl.float32)
    if channel_gate is not None:
        gate = load_channels(channel_gate, sample, d, DIM)[None, :]
        exact *= gate
    rounded = as_operand(exact, PRECISION)
    store_rows(d_sums + sample * CLUSTERS * DIM, rounded, k, d, CLUSTERS, DIM)
    if centroids is not None:
        # The masses' gradient takes the same rounding error, which then cancels between x and its centroid.
        error = rounded.to(tl.float32) - exact
        if channel_gate is not None:
            error = tl.where(gate != 0, error / gate, 0.0)
        d_mass = -tl.sum((d_rows + error) * load_rows(centroids, k, d, CLUSTERS, DIM).to(tl.float32), 1)
        tl.store(d_masses + sample * CLUSTERS + k, d_mass, k < CLUSTERS)
