"""Loading and multiplying tiles."""

import triton
import triton.language as tl

from ....operands import ZERO_NORM

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# A product's least width. The spatial gate's single row is padded to it.
GATE_WIDTH = tl.constexpr(16)
_NO_DIRECTION = tl.constexpr(2 * ZERO_NORM)


@triton.jit
def multiple_of(value, ALIGN: tl.constexpr):
    """`value`, a multiple of ALIGN, in a form that tells the compiler so: it then widens the loads."""
    return value // ALIGN * ALIGN


@triton.jit
def dense_offsets(n, d, positions, DIM: tl.constexpr, FIRST: tl.constexpr, DENSE: tl.constexpr):
    """[n,d] into a sample without gaps. Positions are adjacent in memory if FIRST, else channels are."""
    if not DENSE:
        n, d = n.to(tl.int64), d.to(tl.int64)
    if FIRST:
        return n[:, None] + d[None, :] * positions
    else:
        return n[:, None] * DIM + d[None, :]


@triton.jit
def inside(rows, d, DIM: tl.constexpr):
    """The mask [rows,d] from that of the rows. Where the tiles divide DIM, channels need none."""
    if tl.constexpr(DIM) % d.shape[0] == 0:
        return rows[:, None]
    else:
        return rows[:, None] & (d < DIM)[None, :]


@triton.jit
def load_x(x, n, d, positions, stride, DIM: tl.constexpr, FIRST: tl.constexpr, DENSE: tl.constexpr):
    """[n,d] of one sample, and zero outside it. `stride` is that of the axis that is not adjacent in memory."""
    if DENSE:
        offsets = dense_offsets(n, d, positions, DIM, FIRST, DENSE)
    elif FIRST:
        offsets = n[:, None] + d[None, :] * stride.to(tl.int64)
    else:
        offsets = n[:, None] * stride.to(tl.int64) + d[None, :]
    return tl.load(x + offsets, inside(n < positions, d, DIM), 0)


@triton.jit
def load_rows(matrix, rows, d, ROWS: tl.constexpr, DIM: tl.constexpr):
    """[rows,d] of a dense [ROWS,DIM] matrix, and zero outside it."""
    return tl.load(matrix + rows[:, None] * DIM + d[None, :], inside(rows < ROWS, d, DIM), 0)


@triton.jit
def store_rows(matrix, values, rows, d, ROWS: tl.constexpr, DIM: tl.constexpr):
    tl.store(matrix + rows[:, None] * DIM + d[None, :], values, inside(rows < ROWS, d, DIM))


@triton.jit
def load_channels(matrix, row, d, DIM: tl.constexpr):
    """[d] of one row of a dense [·,DIM] matrix, in float32."""
    if tl.constexpr(DIM) % d.shape[0] == 0:
        return tl.load(matrix + row * DIM + d).to(tl.float32)
    else:
        return tl.load(matrix + row * DIM + d, d < DIM, 0).to(tl.float32)


@triton.jit
def used_positions(mask, sample, n, positions):
    used = n < positions
    if mask is not None:
        used &= tl.load(mask + sample * positions + n, used, 0) != 0
    return used


@triton.jit
def as_operand(values, PRECISION: tl.constexpr):
    """float32 `values`, exactly as a product will read them."""
    if PRECISION == "bf16":
        return values.to(tl.bfloat16)
    elif PRECISION == "tf32":
        # Tensor cores ignore the last 13 bits.
        return (values.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    else:
        return values


@triton.jit
def add_product(total, left, right, PRECISION: tl.constexpr):
    """`total` + `left`·`right`. Two operands of one 16-bit dtype go to the tensor cores as they were loaded."""
    # The interpreter has no bfloat16 product.
    if INTERPRETED or left.dtype != right.dtype:
        left, right = left.to(tl.float32), right.to(tl.float32)
    if PRECISION == "tf32x3":
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:
        return tl.dot(left, right, total, input_precision="tf32")


@triton.jit
def product(left, right, PRECISION: tl.constexpr):
    return add_product(tl.zeros([left.shape[0], right.shape[1]], tl.float32), left, right, PRECISION)


@triton.jit
def reciprocal(length):
    """`reference.reciprocal`."""
    return tl.where(length <= _NO_DIRECTION, 0.0, 1 / length)


@triton.jit
def inverse_length(squares):
    """`reciprocal` of the root of `squares`."""
    return tl.where(squares <= _NO_DIRECTION * _NO_DIRECTION, 0.0, tl.rsqrt(squares))
