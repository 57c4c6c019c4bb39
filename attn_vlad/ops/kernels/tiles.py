"""Device functions that the kernels share. A tile is [channels or rows, positions] of one sample."""

import triton
import triton.language as tl

from ..operands import ZERO_NORM

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_NO_DIRECTION = tl.constexpr(2 * ZERO_NORM)


@triton.jit
def aligned(value, ALIGN: tl.constexpr):
    """`value`, a multiple of ALIGN, in a form that tells the compiler so: it then widens the loads."""
    return value.to(tl.int64) // ALIGN * ALIGN


@triton.jit
def offsets(rows, n, stride, FIRST: tl.constexpr):
    """Positions are adjacent in memory if FIRST, else rows are. `stride` is that of the other axis."""
    if FIRST:
        return rows.to(tl.int64)[:, None] * stride + n[None, :]
    else:
        return rows[:, None] + n.to(tl.int64)[None, :] * stride


@triton.jit
def dense_offsets(sample, rows, n, ROWS: tl.constexpr, positions, FIRST: tl.constexpr):
    """Into a dense [B,ROWS,N] tensor with the memory order of x."""
    return sample * ROWS * positions + offsets(rows, n, positions if FIRST else ROWS, FIRST)


@triton.jit
def used_positions(mask, sample, n, positions):
    used = n < positions
    if mask is not None:
        used = used & (tl.load(mask + sample * positions + n, used, 0) != 0)
    return used


@triton.jit
def load_x(x, d, n, used, positions, stride, DIM: tl.constexpr, FIRST: tl.constexpr, MASKED: tl.constexpr):
    tile = tl.load(x + offsets(d, n, stride, FIRST), (d < DIM)[:, None] & (n < positions)[None, :], 0)
    if MASKED:
        # Not part of the load's mask, which would narrow the load to one element.
        tile = tl.where(used[None, :], tile, 0)
    return tile


@triton.jit
def load_rows(matrix, rows, d, ROWS: tl.constexpr, DIM: tl.constexpr):
    """[rows, d] of a dense [ROWS,DIM] matrix, and zero outside it."""
    return tl.load(matrix + rows[:, None] * DIM + d[None, :], (rows < ROWS)[:, None] & (d < DIM)[None, :], 0)


@triton.jit
def times_gate(values, channel_gate, sample, d, DIM: tl.constexpr, AXIS: tl.constexpr):
    """`values`, whose axis AXIS is the channels `d`, times the sample's channel gate."""
    if channel_gate is not None:
        values = values * tl.expand_dims(tl.load(channel_gate + sample * DIM + d, d < DIM, 0), 1 - AXIS)
    return values


@triton.jit
def operand(values, PRECISION: tl.constexpr):
    """`values` as a product reads them. float16 would flush small assignments to zero, so it runs as TF32."""
    return values.to(tl.bfloat16 if PRECISION == "bf16" else tl.float32)


@triton.jit
def add_product(total, left, right, PRECISION: tl.constexpr):
    left, right = operand(left, PRECISION), operand(right, PRECISION)
    if INTERPRETED:
        # The interpreter has no bfloat16 product.
        return tl.dot(left.to(tl.float32), right.to(tl.float32), total)
    else:
        return tl.dot(left, right, total, input_precision="tf32x3" if PRECISION == "tf32x3" else "tf32")


@triton.jit
def reciprocal(norms):
    return tl.where(norms <= _NO_DIRECTION, 0.0, 1 / tl.maximum(norms, _NO_DIRECTION, tl.PropagateNan.ALL))


@triton.jit
def assign(
    scores, gate_scores, bias, gate_bias, weights, used, sample, k, n, positions,
    CHOICES: tl.constexpr, GATE_DESCRIPTORS: tl.constexpr,
):  # fmt: skip
    """The probabilities [k,n], and per position: the spatial gate, the given weight, and the gate's two roles."""
    gate = tl.full(n.shape, 1.0, tl.float32)
    stretch, share = gate, gate
    if gate_bias is not None:
        gate = 2 * tl.sigmoid(gate_scores + tl.load(gate_bias))
        if GATE_DESCRIPTORS:
            stretch = gate
            scores = scores * gate[None, :]
        else:
            share = gate
    if bias is not None:
        scores = scores + tl.load(bias + k, k < CHOICES, 0)[:, None]
    scores = tl.where((k < CHOICES)[:, None], scores, -float("inf"))
    powers = tl.exp(scores - tl.max(scores, 0)[None, :])
    given = used.to(tl.float32)
    if weights is not None:
        given = tl.load(weights + sample * positions + n, used, 0)
    return powers * (1 / tl.sum(powers, 0))[None, :], gate, given, stretch, share
