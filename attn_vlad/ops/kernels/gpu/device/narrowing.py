"""The weights in the dtype of x, so that no other kernel converts them inside its loop."""

import triton
import triton.language as tl

from .tiles import load_channels


@triton.jit
def narrow_weights(
    weight, gate_weight, covariance_projection, channel_gate,
    weight_high, weight_low, gate_row, projection_rows,
    DIM: tl.constexpr, CHOICES: tl.constexpr, WEIGHT_ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    """One row a program: the assignment's, then the covariance's, then the gate's.

    A large α makes the assignment's rows so long that rounding them would move the output by up to 20%. So they become
    two halves: the rounded weight, and what rounding took from it. A channel gate is folded in, sample by sample.
    """
    sample, row = tl.program_id(0).to(tl.int64), tl.program_id(1)
    d = tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)
    gate = 1.0
    if channel_gate is not None:
        gate = load_channels(channel_gate, sample, d, DIM)

    if weight is not None:
        if row < WEIGHT_ROWS:
            exact = load_channels(weight, row, d, DIM) * gate
            high = exact.to(weight_high.dtype.element_ty)
            tl.store(weight_high + (sample * CHOICES + row) * DIM + d, high, d < DIM)
            if weight_low is not None:
                tl.store(weight_low + (sample * CHOICES + row) * DIM + d, exact - high.to(tl.float32), d < DIM)
    axis = row - WEIGHT_ROWS
    if covariance_projection is not None:
        if (axis >= 0) & (axis < WIDTH):
            projection = load_channels(covariance_projection, axis, d, DIM) * gate
            tl.store(projection_rows + (sample * WIDTH + axis) * DIM + d, projection, d < DIM)
    if gate_weight is not None:
        if row == tl.num_programs(1) - 1:
            tl.store(gate_row + sample * DIM + d, load_channels(gate_weight, 0, d, DIM) * gate, d < DIM)
