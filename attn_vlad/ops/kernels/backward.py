"""The aggregation's backward kernel. `fused._backward_piece` has the same steps in PyTorch."""

import triton
import triton.language as tl

from .tiles import (
    add_product,
    aligned,
    assign,
    dense_offsets,
    load_rows,
    load_x,
    offsets,
    operand,
    reciprocal,
    times_gate,
    used_positions,
)


@triton.jit(do_not_specialize=["positions", "sample_stride", "stride", "tiles"])
def backward_kernel(
    x, weight, bias, gate_bias, channel_gate, weights, mask, scores, norms,
    d_sums, d_mass, d_scores, d_norms,
    d_x, coefficients, d_biases, d_channel_gate, d_weights,
    positions, sample_stride, stride, tiles, padded,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr,
    NORMALIZE: tl.constexpr, GATE_DESCRIPTORS: tl.constexpr,
    FIRST: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """The gradients for one tile of positions, which it reads twice in a row.

    It writes this tile's part of `d_biases` [K+G+1] (the gate's comes last) and `d_channel_gate` [D], and the
    `coefficients` [B,R,padded] from which `sum_kernel` makes the weight's gradient.
    """
    program = tl.program_id(0).to(tl.int64)
    sample = program // tiles
    n = program % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    stride = aligned(stride, ALIGN)
    positions = aligned(positions, ALIGN if FIRST else 1)
    x += sample * aligned(sample_stride, ALIGN)
    d_sums += sample * CLUSTERS * DIM
    coefficients += sample * ROWS * padded
    k, channels, gate_row = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_D), tl.full([1], CHOICES, tl.int32)
    inside, used = n < positions, used_positions(mask, sample, n, positions)
    PROJECTED: tl.constexpr = CHOICES + (gate_bias is not None)

    pull = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
    for start in range(0, DIM, BLOCK_D):
        d = start + channels
        rows = times_gate(load_rows(d_sums, k, d, CLUSTERS, DIM), channel_gate, sample, d, DIM, 1)
        pull = add_product(
            pull, rows, load_x(x, d, n, used, positions, stride, DIM, FIRST, mask is not None), PRECISION
        )

    length = tl.load(norms + sample * positions + n, inside, 0)
    inverse = reciprocal(length)
    logits = _load_scores(scores, sample, k, n, CHOICES, ROWS, positions, FIRST)
    gate_score = tl.sum(_load_scores(scores, sample, gate_row, n, PROJECTED, ROWS, positions, FIRST), 0)
    probabilities, gate, given, stretch, share = assign(
        logits, gate_score, bias, gate_bias, weights, used, sample, k, n, positions, CHOICES, GATE_DESCRIPTORS
    )
    factor = given * share

    # Through the sums and the softmax.
    pull *= probabilities * (inverse * stretch)[None, :]
    radial = tl.sum(pull, 0) * factor
    pull += probabilities * tl.load(d_mass + sample * CLUSTERS + k, k < CLUSTERS, 0)[:, None]
    d_factor = tl.sum(pull, 0)
    d_logits = (pull - probabilities * d_factor[None, :]) * factor[None, :]
    tl.store(d_biases + program * (CHOICES + 1) + k, tl.sum(d_logits, 1), k < CHOICES)

    # Through the per-position factors.
    if d_weights is not None:
        tl.store(d_weights + sample * positions + n, tl.where(used, d_factor * share, 0), inside)
    d_logits *= stretch[None, :]
    d_log_gate = radial + tl.sum(d_logits * logits, 0) if GATE_DESCRIPTORS else d_factor * factor
    d_gate_score = d_log_gate * (1 - gate / 2)
    tl.store(d_biases + program * (CHOICES + 1) + CHOICES, tl.sum(d_gate_score))
    if d_scores is not None:
        d_logits += _load_scores(d_scores, sample, k, n, CHOICES, ROWS, positions, FIRST)
        d_gate_score += tl.sum(_load_scores(d_scores, sample, gate_row, n, PROJECTED, ROWS, positions, FIRST), 0)
        radial -= tl.load(d_norms + sample * positions + n, inside, 0) * length

    # To the rows of the weight. `radial` collects the part of the gradient along the descriptor, which the L2 removes.
    radial += tl.sum(d_logits * logits, 0) + d_gate_score * gate_score
    to_weight = operand(d_logits * inverse[None, :], PRECISION)
    to_gate = d_gate_score * inverse
    tl.store(coefficients + offsets(k, n, padded, True), to_weight, (k < CHOICES)[:, None])
    if gate_bias is not None:
        tl.store(coefficients + CHOICES * padded + n, to_gate)
    if ROWS > PROJECTED:
        for row in range(PROJECTED, ROWS, 32):
            e = row + tl.arange(0, 32)
            d_projected = _load_scores(d_scores, sample, e, n, ROWS, ROWS, positions, FIRST)
            radial += tl.sum(d_projected * _load_scores(scores, sample, e, n, ROWS, ROWS, positions, FIRST), 0)
            tl.store(coefficients + offsets(e, n, padded, True), d_projected * inverse[None, :], (e < ROWS)[:, None])

    if d_x is not None or d_channel_gate is not None:
        to_sums = operand(probabilities * (factor * inverse * stretch)[None, :], PRECISION)
        along = radial * inverse * inverse
        for start in range(0, DIM, BLOCK_D):
            d = start + channels
            tile = load_x(x, d, n, used, positions, stride, DIM, FIRST, mask is not None).to(tl.float32)
            d_gated = tl.zeros([BLOCK_D, BLOCK_N], tl.float32)
            d_gated = add_product(d_gated, tl.trans(load_rows(weight, k, d, CHOICES, DIM)), to_weight, PRECISION)
            d_gated = add_product(d_gated, tl.trans(load_rows(d_sums, k, d, CLUSTERS, DIM)), to_sums, PRECISION)
            if gate_bias is not None:
                d_gated += tl.load(weight + CHOICES * DIM + d, d < DIM, 0)[:, None] * to_gate[None, :]
            if ROWS > PROJECTED:
                for row in range(PROJECTED, ROWS, 32):
                    e = row + tl.arange(0, 32)
                    to_axes = _load_scores(d_scores, sample, e, n, ROWS, ROWS, positions, FIRST) * inverse[None, :]
                    d_gated = add_product(d_gated, tl.trans(load_rows(weight, e, d, ROWS, DIM)), to_axes, PRECISION)
            if NORMALIZE:
                d_gated -= times_gate(tile, channel_gate, sample, d, DIM, 0) * along[None, :]
            if d_channel_gate is not None:
                tl.store(d_channel_gate + program * DIM + d, tl.sum(d_gated * tile, 1), d < DIM)
            if d_x is not None:
                d_tile = tl.where(used[None, :], times_gate(d_gated, channel_gate, sample, d, DIM, 0), 0)
                at = dense_offsets(sample, d, n, DIM, positions, FIRST)
                tl.store(d_x + at, d_tile, (d < DIM)[:, None] & inside[None, :])


@triton.jit
def _load_scores(scores, sample, rows, n, END: tl.constexpr, ROWS: tl.constexpr, positions, FIRST: tl.constexpr):
    """[rows, n] of a [B,ROWS,N] tensor, and zero from row END on."""
    at = dense_offsets(sample, rows, n, ROWS, positions, FIRST)
    return tl.load(scores + at, (rows < END)[:, None] & (n < positions)[None, :], 0)
