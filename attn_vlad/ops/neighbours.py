"""How many near copies each descriptor has in its own sample, without an [N,N] tensor.

Similarity is symmetric, so each strip of rows meets only the columns from its own onwards.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import reference
from .autograd import differentiate, full_precision, needs_reference
from .pieces import ACCELERATOR_PIECE, CPU_PIECE
from .products import product
from .registry import custom_op

# Rows of one strip. Narrow ones waste less on the diagonal; a GPU needs fewer, larger calls.
CPU_STRIP, ACCELERATOR_STRIP = 128, 1024


def count_neighbours(x: Tensor, mask: Tensor | None, slope: Tensor, offset: Tensor, backend: str) -> Tensor:
    """Σ_j sigmoid(slope·cos(x_i, x_j) + offset) [B,N] over the positions j of x [B,N,D] that `mask` [B,N] keeps.

    The scalars have the dtype `wide(x.dtype)`. Call it with autocast off, and with a backend from `choose_backend`.
    """
    return (_by_reference if backend == "reference" else _CountFunction.apply)(x, mask, slope, offset)


def _by_reference(x: Any, mask: Tensor | None, slope: Any, offset: Any) -> Tensor:
    units = reference.unit((x if mask is None else torch.where(mask[..., None], x, 0)).to(slope.dtype))
    likeness = (slope * (units @ units.transpose(1, 2)) + offset).sigmoid()
    return (likeness if mask is None else likeness * mask[:, None]).sum(2)


class _CountFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, slope: Tensor, offset: Tensor) -> Tensor:
        ctx.save_for_backward(x, mask, slope, offset)
        return (_count_op if torch.compiler.is_compiling() else count)(x, mask, slope, offset)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, slope, offset = tensors = ctx.saved_tensors
        with full_precision(upstream):
            if needs_reference(upstream):
                return tuple(differentiate(lambda *t: [_by_reference(*t)], tensors, [upstream]))
            step = _count_backward_op if torch.compiler.is_compiling() else count_backward
            d_x, d_slope, d_offset = step(x, mask, slope, offset, upstream)
        return d_x, None, d_slope, d_offset


def count(x: Tensor, mask: Tensor | None, slope: Tensor, offset: Tensor) -> Tensor:
    counts = slope.new_zeros(x.shape[:2])
    for samples, units, _, used in _pieces(x, mask, slope.dtype):
        for start, stop, likeness in _strips(units, slope, offset):
            counts[samples, start:stop] += (used[:, None, start:] @ likeness.mT)[:, 0]
            counts[samples, stop:] += (used[:, None, start:stop] @ likeness)[:, 0, stop - start :]
    return counts


def count_backward(x: Tensor, mask: Tensor | None, slope: Tensor, offset: Tensor, upstream: Tensor) -> list[Tensor]:
    """The gradients of x, `slope` and `offset`. The strips are computed again."""
    d_x, d_slope, d_offset = x.new_empty(x.shape), slope.new_zeros(()), slope.new_zeros(())
    for samples, units, inverse, used in _pieces(x, mask, slope.dtype):
        d_units = torch.zeros_like(units)
        # The pair (i,j) enters the count of i and that of j, so its gradient is the product of these two.
        own, other = torch.stack([upstream[samples], used], 2), torch.stack([used, upstream[samples]], 1)
        for start, stop, likeness in _strips(units, slope, offset):
            d_logits = torch.ops.aten.sigmoid_backward(own[:, start:stop] @ other[..., start:], likeness)
            beyond = d_logits[..., stop - start :]
            d_units[:, start:stop].baddbmm_(d_logits, units[:, start:])
            d_units[:, stop:].baddbmm_(beyond.mT, units[:, start:stop])
            d_offset += (d_logits.sum() + beyond.sum()) / 2
        radial = (d_units * units).sum(2, keepdim=True)
        d_slope += radial.sum() / 2
        torch.mul(d_units.addcmul_(units, radial, value=-1), slope * inverse, out=d_x[samples])
    return [d_x, d_slope, d_offset]


def _pieces(x: Tensor, mask: Tensor | None, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For a few samples at a time: their unit descriptors [b,N,D], 1/length [b,N,1], and the mask as numbers [b,N]."""
    budget = CPU_PIECE * torch.get_num_threads() // 2 if x.is_cpu else ACCELERATOR_PIECE
    step = max(1, budget // max(1, x.shape[1] * max(x.shape[2], _strip_rows(x))))
    for first in range(0, len(x), step):
        samples = slice(first, first + step)
        piece = x[samples].to(dtype).contiguous()
        used = piece.new_ones(piece.shape[:2])
        if mask is not None:
            piece, used = torch.where(mask[samples, :, None], piece, 0), mask[samples].to(dtype)
        inverse = reference.reciprocal(torch.linalg.vector_norm(piece, dim=2, keepdim=True))
        yield samples, piece * inverse, inverse, used


def _strips(units: Tensor, slope: Tensor, offset: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """The likeness [b, stop−start, N−start] of the rows from `start` to `stop` and all columns from `start`."""
    positions, rows = units.shape[1], _strip_rows(units)
    for start in range(0, positions, rows):
        stop = min(start + rows, positions)
        cosines = product(units[:, start:stop], units[:, start:].mT)
        yield start, stop, cosines.mul_(slope).add_(offset).sigmoid_()


def _strip_rows(x: Tensor) -> int:
    return CPU_STRIP if x.is_cpu else ACCELERATOR_STRIP


_OPERANDS = "Tensor x, Tensor? mask, Tensor slope, Tensor offset"
_count_op = custom_op("count_neighbours", f"({_OPERANDS}) -> Tensor")(count)
_count_op.register_fake(lambda x, mask, slope, offset: slope.new_empty(x.shape[:2]))
_count_backward_op = custom_op("count_neighbours_backward", f"({_OPERANDS}, Tensor upstream) -> Tensor[]")(
    count_backward
)
_count_backward_op.register_fake(
    lambda x, mask, slope, offset, upstream: [x.new_empty(x.shape), slope.new_empty(()), slope.new_empty(())]
)
