"""The backward pass of `assignment.py` and of the sums. It recomputes the scores from two numbers per position."""

import triton
import triton.language as tl

from .assignment import add_scores, load_assignments, own_rows, position_weights, softmax, spatial_gate
from .tiles import (
    GATE_WIDTH,
    add_product,
    as_operand,
    dense_offsets,
    inside,
    load_channels,
    load_rows,
    load_x,
    multiple_of,
    product,
    used_positions,
)


@triton.jit(do_not_specialize=["positions", "sample_stride", "stride", "tiles"])
def assign_backward(
    x, mask, weights, assignments, channel_gate, weight_high, weight_low, bias, gate_row, gate_bias, projection_rows,
    inverse_norms, gate_scores, d_sums, d_masses, d_covariances,
    d_x, d_weights, d_assignments, tile_d_channel_gate, tile_d_biases, d_scores, d_projected, d_gate_scores,
    positions, sample_stride: tl.int64, stride: tl.int64, tiles,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, CHOICES: tl.constexpr, WIDTH: tl.constexpr, NORMALIZE: tl.constexpr,
    GATE_DESCRIPTORS: tl.constexpr, PRECISION: tl.constexpr, FIRST: tl.constexpr, DENSE: tl.constexpr,
    ALIGN: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_CHOICES: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    """One tile of positions a program: its gradient of x, and the coefficients of x in the weights' gradients."""
    tile_id = tl.program_id(0).to(tl.int64)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    n = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    k, e = tl.arange(0, BLOCK_CHOICES), tl.arange(0, BLOCK_E)
    if FIRST:
        positions = multiple_of(positions, ALIGN)
    x += sample * multiple_of(sample_stride, ALIGN)
    stride = multiple_of(stride, ALIGN)
    d_sums += sample * CLUSTERS * DIM
    if weight_high is not None:
        weight_high = own_rows(weight_high, channel_gate, sample, CHOICES * DIM)
    if weight_low is not None:
        weight_low = own_rows(weight_low, channel_gate, sample, CHOICES * DIM)
    if projection_rows is not None:
        projection_rows = own_rows(projection_rows, channel_gate, sample, WIDTH * DIM)
    if gate_row is not None:
        gate_row = own_rows(gate_row, channel_gate, sample, DIM)

    scores = tl.zeros([BLOCK_N, BLOCK_CHOICES], tl.float32)
    d_shares = tl.zeros([BLOCK_N, BLOCK_CHOICES], tl.float32)
    projected = tl.zeros([BLOCK_N, BLOCK_E], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        d = start + tl.arange(0, BLOCK_D)
        tile = load_x(x, n, d, positions, stride, DIM, FIRST, DENSE)
        if weight_high is not None:
            scores = add_scores(scores, tile, weight_high, weight_low, k, d, CHOICES, DIM, PRECISION)
        d_shares = add_product(d_shares, tile, tl.trans(load_rows(d_sums, k, d, CLUSTERS, DIM)), PRECISION)
        if projection_rows is not None:
            projected = add_product(projected, tile, tl.trans(load_rows(projection_rows, e, d, WIDTH, DIM)), PRECISION)

    used = used_positions(mask, sample, n, positions)
    if mask is not None:
        scores = tl.where(used[:, None], scores, 0.0)
        d_shares = tl.where(used[:, None], d_shares, 0.0)
        projected = tl.where(used[:, None], projected, 0.0)
    inverse = tl.load(inverse_norms + sample * positions + n, n < positions, 0)
    weight = position_weights(weights, sample, n, used, positions)
    gate, scale, factor = tl.full([BLOCK_N], 1.0, tl.float32), inverse, weight
    if gate_row is not None:
        gate_score = tl.load(gate_scores + sample * positions + n, n < positions, 0)
        gate = spatial_gate(gate_score, gate_bias)
        if GATE_DESCRIPTORS:
            scale *= gate
        else:
            factor *= gate
    scores *= scale[:, None]
    if assignments is not None:
        probabilities = load_assignments(assignments, sample, n, k, used, positions, CHOICES)
    else:
        probabilities = softmax(scores, bias, k, CHOICES)

    # Through the sums and masses. `radial` gathers the gradient along the descriptor, which its L2 removes.
    d_assigned = d_shares * scale[:, None]
    d_log_assigned = probabilities * d_assigned
    radial = tl.sum(d_log_assigned, 1) * factor
    if d_masses is not None:
        d_mass = tl.load(d_masses + sample * CLUSTERS + k, k < CLUSTERS, 0)[None, :]
        d_assigned += d_mass
        d_log_assigned += probabilities * d_mass
    d_factor = tl.sum(d_log_assigned, 1)
    rows = (tile_id * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    if d_assignments is not None:
        offsets = (sample * positions + n)[:, None] * CHOICES + k[None, :]
        tl.store(d_assignments + offsets, d_assigned * factor[:, None], inside(n < positions, k, CHOICES))
    shares = as_operand(probabilities * (factor * scale)[:, None], PRECISION)

    # Through the softmax.
    if weight_high is not None:
        d_logits = (d_log_assigned - probabilities * d_factor[:, None]) * factor[:, None]
        radial += tl.sum(d_logits * scores, 1)
        to_weight = as_operand(d_logits * scale[:, None], PRECISION)
        if d_scores is not None:
            tl.store(d_scores + rows * BLOCK_CHOICES + k[None, :], to_weight)
        if tile_d_biases is not None:
            tl.store(tile_d_biases + tile_id * (CHOICES + 1) + k, tl.sum(d_logits, 0), k < CHOICES)

    # Through the covariance, whose terms are `gated_weight` times the projections.
    gated_weight = gate * weight
    d_gated_weight = tl.zeros([BLOCK_N], tl.float32)
    if projection_rows is not None:
        symmetric = load_rows(d_covariances + sample * BLOCK_E * BLOCK_E, e, e, BLOCK_E, BLOCK_E)
        d_terms = product(as_operand(projected, PRECISION), symmetric, PRECISION) * gated_weight[:, None]
        d_gated_weight = tl.sum(d_terms * projected, 1)
        to_projection = as_operand(d_terms * gated_weight[:, None], PRECISION)
        if d_projected is not None:
            tl.store(d_projected + rows * BLOCK_E + e[None, :], to_projection)
    if not GATE_DESCRIPTORS:
        d_gated_weight += d_factor
    if d_weights is not None:
        d_weight = d_gated_weight * gate
        if GATE_DESCRIPTORS:
            d_weight += d_factor
        tl.store(d_weights + sample * positions + n, tl.where(used, d_weight, 0.0), n < positions)

    # Through the spatial gate.
    if gate_row is not None:
        d_log_gate = d_gated_weight * gated_weight
        if GATE_DESCRIPTORS:
            d_log_gate += radial
        d_gate_score = d_log_gate * (1 - gate / 2)
        radial += d_gate_score * gate_score
        to_gate = d_gate_score * inverse
        if d_gate_scores is not None:
            column = tl.arange(0, GATE_WIDTH)[None, :]
            tl.store(d_gate_scores + rows * GATE_WIDTH + column, tl.where(column == 0, to_gate[:, None], 0.0))
            tl.store(tile_d_biases + tile_id * (CHOICES + 1) + CHOICES, tl.sum(d_gate_score))

    if d_x is not None or tile_d_channel_gate is not None:
        along_x = radial * inverse * inverse
        for start in range(0, DIM, BLOCK_D):
            d = start + tl.arange(0, BLOCK_D)
            total = product(shares, load_rows(d_sums, k, d, CLUSTERS, DIM), PRECISION)
            if weight_high is not None:
                total = add_product(total, to_weight, load_rows(weight_high, k, d, CHOICES, DIM), PRECISION)
            if projection_rows is not None:
                total = add_product(total, to_projection, load_rows(projection_rows, e, d, WIDTH, DIM), PRECISION)
            if gate_row is not None:
                total += to_gate[:, None] * load_channels(gate_row, 0, d, DIM)[None, :]
            values = load_x(x, n, d, positions, stride, DIM, FIRST, DENSE).to(tl.float32)
            if mask is not None:
                values = tl.where(used[:, None], values, 0.0)
            if NORMALIZE:
                removed = values * along_x[:, None]
                if channel_gate is not None:
                    channel = load_channels(channel_gate, sample, d, DIM)
                    removed *= (channel * channel)[None, :]
                total -= removed
            if d_x is not None:
                places = d_x + sample * positions * DIM + dense_offsets(n, d, positions, DIM, FIRST, DENSE)
                tl.store(places, total, inside(n < positions, d, DIM))
            if tile_d_channel_gate is not None:
                # The gate is folded into every row above, so it comes out again.
                channel = load_channels(channel_gate, sample, d, DIM)
                d_channel = tl.where(channel != 0, tl.sum(total * values, 0) / channel, 0.0)
                tl.store(tile_d_channel_gate + tile_id * DIM + d, d_channel, d < DIM)
