"""The aggregation's forward kernels."""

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

# Left to Triton, each of these would get its own compiled variants. ALIGN carries what matters about them.
SIZES = ["positions", "sample_stride", "stride", "span", "spans"]


@triton.jit(do_not_specialize=SIZES)
def assign_kernel(
    x, weight, bias, gate_bias, channel_gate, weights, mask,
    sums, mass, shares, scores, norms,
    positions, sample_stride, stride, span, spans, padded,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, CHOICES: tl.constexpr, ROWS: tl.constexpr,
    NORMALIZE: tl.constexpr, GATE_DESCRIPTORS: tl.constexpr,
    FIRST: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """Norms, gates, mask and softmax for one span of one sample's positions. Writes that span's `mass` [K].

    With `sums`, BLOCK_D covers all channels and the span's sums [K,D] are made in the same read of x. Without, it
    writes `shares` [B,K,padded], the assignments over the norms, for `sum_kernel`.
    """
    program = tl.program_id(0).to(tl.int64)
    sample, first = program // spans, program % spans * span * BLOCK_N
    stride = aligned(stride, ALIGN)
    positions = aligned(positions, ALIGN if FIRST else 1)
    x += sample * aligned(sample_stride, ALIGN)
    k, channels = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_D)
    PROJECTED: tl.constexpr = CHOICES + (gate_bias is not None)

    span_mass = tl.zeros([BLOCK_K], tl.float32)
    if sums is not None:
        span_sums = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
        resident = load_rows(weight, k, channels, CHOICES, DIM)
        resident = operand(times_gate(resident, channel_gate, sample, channels, DIM, 1), PRECISION)

    for step in range(span):
        n = first + step * BLOCK_N + tl.arange(0, BLOCK_N)
        inside, used = n < positions, used_positions(mask, sample, n, positions)
        logits = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
        if sums is not None:
            tile = load_x(x, channels, n, used, positions, stride, DIM, FIRST, mask is not None)
            logits = add_product(logits, resident, tile, PRECISION)
            squares, gate_scores = _terms(tile, weight, gate_bias, channel_gate, sample, channels, CHOICES, DIM)
        else:
            squares = tl.zeros([BLOCK_D, BLOCK_N], tl.float32)
            gate_scores = tl.zeros([BLOCK_D, BLOCK_N], tl.float32)
            for start in range(0, DIM, BLOCK_D):
                d = start + channels
                part = load_x(x, d, n, used, positions, stride, DIM, FIRST, mask is not None)
                rows = times_gate(load_rows(weight, k, d, CHOICES, DIM), channel_gate, sample, d, DIM, 1)
                logits = add_product(logits, rows, part, PRECISION)
                more_squares, more_scores = _terms(part, weight, gate_bias, channel_gate, sample, d, CHOICES, DIM)
                squares += more_squares
                gate_scores += more_scores

        length = tl.sqrt(tl.sum(squares, 0)) if NORMALIZE else tl.full([BLOCK_N], 1.0, tl.float32)
        inverse = reciprocal(length)
        logits *= inverse[None, :]
        gate_score = tl.sum(gate_scores, 0) * inverse
        if scores is not None:
            tl.store(norms + sample * positions + n, length, inside)
            at = dense_offsets(sample, k, n, ROWS, positions, FIRST)
            tl.store(scores + at, logits, (k < CHOICES)[:, None] & inside[None, :])
            if gate_bias is not None:
                at_gate = dense_offsets(sample, tl.full([1], CHOICES, tl.int32), n, ROWS, positions, FIRST)
                tl.store(scores + at_gate, gate_score[None, :], inside[None, :])
            # Further rows of the weight are plain projections. x is in cache by now.
            for row in range(PROJECTED, ROWS, BLOCK_K):
                projected = tl.zeros([BLOCK_K, BLOCK_N], tl.float32)
                for start in range(0, DIM, 32):
                    e = start + tl.arange(0, 32)
                    axes = times_gate(load_rows(weight, row + k, e, ROWS, DIM), channel_gate, sample, e, DIM, 1)
                    again = load_x(x, e, n, used, positions, stride, DIM, FIRST, mask is not None)
                    projected = add_product(projected, axes, again, PRECISION)
                at_rows = dense_offsets(sample, row + k, n, ROWS, positions, FIRST)
                tl.store(scores + at_rows, projected * inverse[None, :], (row + k < ROWS)[:, None] & inside[None, :])

        probabilities, _, given, stretch, share = assign(
            logits, gate_score, bias, gate_bias, weights, used, sample, k, n, positions, CHOICES, GATE_DESCRIPTORS
        )
        assignments, scale = probabilities * (given * share)[None, :], inverse * stretch
        rounded = operand(assignments * scale[None, :], PRECISION)
        if PRECISION == "tf32":
            rounded = (rounded.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
        # The mass of the rounded assignments, so that their error cancels in sums − mass·centroids.
        unscaled = rounded.to(tl.float32) * (1 / tl.maximum(scale, 1e-30))[None, :]
        span_mass += tl.sum(tl.where((scale > 1e-30)[None, :], unscaled, assignments), 1)
        if sums is not None:
            span_sums = add_product(span_sums, rounded, tl.trans(tile), PRECISION)
        else:
            tl.store(
                shares + sample * CLUSTERS * padded + offsets(k, n, padded, True), rounded, (k < CLUSTERS)[:, None]
            )

    tl.store(mass + program * CLUSTERS + k, span_mass, k < CLUSTERS)
    if sums is not None:
        span_sums = times_gate(span_sums, channel_gate, sample, channels, DIM, 1)
        _store_rows(sums + program * CLUSTERS * DIM, span_sums, k, channels, CLUSTERS, DIM)


@triton.jit(do_not_specialize=[*SIZES, "samples", "group"])
def sum_kernel(
    x, channel_gate, mask, coefficients, sums,
    positions, sample_stride, stride, span, spans, padded, samples, group,
    DIM: tl.constexpr, ROWS: tl.constexpr, FIRST: tl.constexpr, ALIGN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """`coefficients` [B,ROWS,padded] times the gated x, summed over one span of positions in one group of samples."""
    ROW_BLOCKS: tl.constexpr = (ROWS + BLOCK_K - 1) // BLOCK_K
    DIM_BLOCKS: tl.constexpr = (DIM + BLOCK_D - 1) // BLOCK_D
    # Backwards, since the previous kernel left the last samples of x in cache.
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    k = (program % ROW_BLOCKS).to(tl.int32) * BLOCK_K + tl.arange(0, BLOCK_K)
    d = (program // ROW_BLOCKS % DIM_BLOCKS).to(tl.int32) * BLOCK_D + tl.arange(0, BLOCK_D)
    part = program // (ROW_BLOCKS * DIM_BLOCKS)
    first_sample, first = part // spans * group, part % spans * span * BLOCK_N
    stride, sample_stride = aligned(stride, ALIGN), aligned(sample_stride, ALIGN)
    positions = aligned(positions, ALIGN if FIRST else 1)

    total = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    for sample in range(first_sample, tl.minimum(first_sample + group, samples)):
        own = total if channel_gate is None else tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
        for step in range(span):
            n = first + step * BLOCK_N + tl.arange(0, BLOCK_N)
            used = used_positions(mask, sample, n, positions)
            tile = load_x(x + sample * sample_stride, d, n, used, positions, stride, DIM, FIRST, mask is not None)
            at = sample * ROWS * padded + offsets(k, n, padded, True)
            rows = tl.load(coefficients + at, (k < ROWS)[:, None] & (n < padded)[None, :], 0)
            own = add_product(own, rows, tl.trans(tile), PRECISION)
        total = own if channel_gate is None else total + times_gate(own, channel_gate, sample, d, DIM, 1)
    _store_rows(sums + part * ROWS * DIM, total, k, d, ROWS, DIM)


@triton.jit
def _terms(tile, weight, gate_bias, channel_gate, sample, d, CHOICES: tl.constexpr, DIM: tl.constexpr):
    """The terms [d,n] of each position's squared norm and of its spatial gate's score."""
    gated = times_gate(tile.to(tl.float32), channel_gate, sample, d, DIM, 0)
    gate_terms = tl.zeros(gated.shape, tl.float32)
    if gate_bias is not None:
        gate_terms = gated * tl.load(weight + CHOICES * DIM + d, d < DIM, 0)[:, None]
    return gated * gated, gate_terms


@triton.jit
def _store_rows(matrix, values, rows, d, ROWS: tl.constexpr, DIM: tl.constexpr):
    tl.store(matrix + rows[:, None] * DIM + d[None, :], values, (rows < ROWS)[:, None] & (d < DIM)[None, :])
