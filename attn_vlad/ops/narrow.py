"""Products with a 16-bit x on a GPU's tensor cores, summed in float32 and without a wider copy of x."""

import torch
from torch import Tensor

from .products import has_bfloat16


def can_multiply(x: Tensor) -> bool:
    """Whether `bmm` can give float32 from operands like x."""
    if not x.is_cuda:
        return False
    if x.dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return x.dtype == torch.bfloat16 and has_bfloat16(x.device)


def halves(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[2R,D] in `dtype`: the rounded `weight` [R,D], and then what rounding took from it."""
    both = weight.expand(2, -1, -1).to(dtype, memory_format=torch.contiguous_format)
    torch.sub(weight, both[0], out=both[1])
    return both.flatten(0, 1)


def scores(weight: Tensor, x: Tensor, rows: int) -> Tensor:
    """[B,rows,N] in float32 from x [B,N,D] and a weight in its dtype: `rows` rows, or their `halves`."""
    result = _wide_product(weight.expand(len(x), -1, -1), x.mT)
    return result if len(weight) == rows else result[:, :rows] + result[:, rows:]


def product(left: Tensor, right: Tensor, out: Tensor | None = None, factor: Tensor | None = None) -> Tensor:
    """The float32 `left` [B,M,K], times `factor` [B,1,K] if there is one, times the 16-bit `right` [B,K,N]."""
    rounded = torch.empty_like(left, dtype=right.dtype)
    if right.dtype == torch.bfloat16:
        return _wide_product(
            rounded.copy_(left) if factor is None else torch.mul(left, factor, out=rounded), right, out
        )
    left = left if factor is None else left * factor
    scale = _row_scales(left)
    return _wide_product(torch.div(left, scale, out=rounded), right, out).mul_(scale)


def combine(mix: Tensor, directions: Tensor, like: Tensor) -> Tensor:
    """`mix`ᵀ [B,N,R] times `directions` [B,R,D], both float32, in the dtype and memory order of `like` [B,N,D]."""
    if like.dtype == torch.float16:
        scale = _row_scales(directions)
        mix, directions = mix * scale, directions / scale
    mix, directions = mix.to(like.dtype), directions.to(like.dtype)
    return torch.bmm(directions.mT, mix).mT if like.stride(1) == 1 else torch.bmm(mix.mT, directions)


def _row_scales(rows: Tensor) -> Tensor:
    """Divided by these, even the rows of a nearly empty cluster fit float16's range."""
    return torch.linalg.vector_norm(rows, torch.inf, dim=2, keepdim=True).clamp_min_(1e-30)


def _wide_product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    if right.stride(2) != 1 and out is None:
        # In the order of `right`, as `products.product` gives it.
        return torch.bmm(right.mT, left.mT, out_dtype=torch.float32).mT
    return torch.bmm(left, right, out_dtype=torch.float32, out=out)
