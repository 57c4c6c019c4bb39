"""From x to each position's share in each cluster: `reference.aggregate` up to its sums, and `second_moment`."""

import triton
import triton.language as tl

from .tiles import (
    GATE_WIDTH,
    add_product,
    as_operand,
    load_channels,
    load_rows,
    load_x,
    multiple_of,
    product,
    reciprocal,
    used_positions,
)


@triton.jit
def own_rows(matrix, channel_gate, sample, SIZE: tl.constexpr):
    """With a channel gate folded into them, each sample has its own weights."""
    if channel_gate is not None:
        matrix += sample * SIZE
    return matrix


@triton.jit
def add_scores(scores, tile, weight_high, weight_low, k, d, CHOICES: tl.constexpr, DIM: tl.constexpr, PRECISION):
    scores = add_product(scores, tile, tl.trans(load_rows(weight_high, k, d, CHOICES, DIM)), PRECISION)
    if weight_low is not None:
        scores = add_product(scores, tile, tl.trans(load_rows(weight_low, k, d, CHOICES, DIM)), PRECISION)
    return scores


@triton.jit
def softmax(logits, bias, k, CHOICES: tl.constexpr):
    if bias is not None:
        logits += tl.load(bias + k, k < CHOICES, 0).to(tl.float32)[None, :]
    logits = tl.where((k < CHOICES)[None, :], logits, -float("inf"))
    powers = tl.exp(logits - tl.max(logits, 1)[:, None])
    return powers * (1 / tl.sum(powers, 1))[:, None]


@triton.jit
def load_assignments(assignments, sample, n, k, used, positions, CHOICES: tl.constexpr):
    offsets = (sample * positions + n)[:, None] * CHOICES + k[None, :]
    return tl.load(assignments + offsets, used[:, None] & (k < CHOICES)[None, :], 0).to(tl.float32)


@triton.jit
def position_weights(weights, sample, n, used, positions):
    """The caller's weights [n], or 1; and 0 wherever a position does not count."""
    if weights is not None:
        return tl.load(weights + sample * positions + n, used, 0).to(tl.float32)
    else:
        return tl.where(used, 1.0, 0.0)


@triton.jit
def spatial_gate(gate_score, gate_bias):
    return 2 * tl.sigmoid(gate_score + tl.load(gate_bias).to(tl.float32))


@triton.jit(do_not_specialize=["positions", "sample_stride", "stride", "tiles"])
def assign(
    x, mask, weights, assignments, channel_gate, weight_high, weight_low, bias, gate_row, gate_bias, projection_rows,
    shares, tile_masses, tile_covariances, inverse_norms, gate_scores,
    positions, sample_stride: tl.int64, stride: tl.int64, tiles,
    DIM: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, NORMALIZE: tl.constexpr,
    GATE_DESCRIPTORS: tl.constexpr, PRECISION: tl.constexpr, FIRST: tl.constexpr, DENSE: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_CHOICES: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    """One tile of positions a program. A share is an assignment over ‖x‖, so that the sums can read x as it is."""
    tile_id = tl.program_id(0).to(tl.int64)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    n = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    k, e = tl.arange(0, BLOCK_CHOICES), tl.arange(0, BLOCK_E)
    if FIRST:
        positions = multiple_of(positions, ALIGN)
    x += sample * multiple_of(sample_stride, ALIGN)
    stride = multiple_of(stride, ALIGN)
    if weight_high is not None:
        weight_high = own_rows(weight_high, channel_gate, sample, CHOICES * DIM)
    if weight_low is not None:
        weight_low = own_rows(weight_low, channel_gate, sample, CHOICES * DIM)
    if projection_rows is not None:
        projection_rows = own_rows(projection_rows, channel_gate, sample, WIDTH * DIM)
    if gate_row is not None:
        gate_row = own_rows(gate_row, channel_gate, sample, DIM)

    scores = tl.zeros([BLOCK_N, BLOCK_CHOICES], tl.float32)
    projected = tl.zeros([BLOCK_N, BLOCK_E], tl.float32)
    padded_gate_score = tl.zeros([BLOCK_N, GATE_WIDTH], tl.float32)
    squares = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        tile = load_x(x, n, d, positions, stride, DIM, FIRST, DENSE)
        if weight_high is not None:
            scores = add_scores(scores, tile, weight_high, weight_low, k, d, CHOICES, DIM, PRECISION)
        if projection_rows is not None:
            projected = add_product(projected, tile, tl.trans(load_rows(projection_rows, e, d, WIDTH, DIM)), PRECISION)
        if gate_row is not None:
            padded_row = load_rows(gate_row, tl.arange(0, GATE_WIDTH), d, 1, DIM)
            padded_gate_score = add_product(padded_gate_score, tile, tl.trans(padded_row), PRECISION)
        if NORMALIZE:
            values = tile.to(tl.float32)
            if channel_gate is not None:
                values *= load_channels(channel_gate, sample, d, DIM)[None, :]
            squares += values * values

    # NaN at a masked position has stayed in that position's row, so it is cleared once, here.
    used = used_positions(mask, sample, n, positions)
    inverse = tl.where(used, 1.0, 0.0)
    if NORMALIZE:
        inverse = tl.where(used, reciprocal(tl.sqrt(tl.sum(squares, 1))), 0.0)
    if mask is not None:
        scores = tl.where(used[:, None], scores, 0.0)
        projected = tl.where(used[:, None], projected, 0.0)
    if inverse_norms is not None:
        tl.store(inverse_norms + sample * positions + n, inverse, n < positions)

    # x counts as `scale`·x, and its assignments are `factor` times the softmax.
    scale, factor = inverse, position_weights(weights, sample, n, used, positions)
    gated_weight = factor
    if gate_row is not None:
        gate_score = tl.where(used, tl.sum(padded_gate_score, 1) * inverse, 0.0)
        if gate_scores is not None:
            tl.store(gate_scores + sample * positions + n, gate_score, n < positions)
        gate = spatial_gate(gate_score, gate_bias)
        gated_weight *= gate
        if GATE_DESCRIPTORS:
            scale *= gate
        else:
            factor = gated_weight

    if projection_rows is not None:
        terms = as_operand(projected * gated_weight[:, None], PRECISION)
        square = e[:, None] * BLOCK_E + e[None, :]
        tl.store(tile_covariances + tile_id * BLOCK_E * BLOCK_E + square, product(tl.trans(terms), terms, PRECISION))

    if assignments is not None:
        probabilities = load_assignments(assignments, sample, n, k, used, positions, CHOICES)
    else:
        probabilities = softmax(scores * scale[:, None], bias, k, CHOICES)
    # A descriptor without a direction adds nothing to the sums, but has mass all the same.
    has_direction = scale > 1e-30
    scale = tl.where(has_direction, scale, 1.0)
    rounded = as_operand(probabilities * (factor * scale)[:, None], PRECISION)
    rows = tile_id * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(shares + rows[:, None] * BLOCK_CHOICES + k[None, :], tl.where(has_direction[:, None], rounded, 0))
    # The mass is that of the rounded shares: their rounding then cancels between the sums and mass·centroids.
    tl.store(tile_masses + tile_id * BLOCK_CHOICES + k, tl.sum(rounded.to(tl.float32) * (1 / scale)[:, None], 0))
