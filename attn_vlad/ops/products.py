"""Batched matrix products by the fastest route that PyTorch has on this machine."""

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from .private import onednn_linear

# On AMD CPUs, MKL (behind `bmm`) does not use AVX-512, and oneDNN does: its products are twice as fast there.
ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
)
# Multiply-adds per thread below which oneDNN's cost per call outweighs its speed.
ONEDNN_MIN_WORK = 2_500_000


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left` [B,M,K], or [M,K] for all samples, times `right` [B,K,N].

    `right` may be row-major or column-major and is never copied. Without `out`, the result has the same order.
    """
    flip = right.stride(2) != 1 and right.stride(1) == 1
    samples, inner, columns = right.shape
    if _suits_onednn(right):
        enough, work = ONEDNN_MIN_WORK * torch.get_num_threads(), left.shape[-2] * inner * columns
        dense = left.ndim == 2 and right.stride(0) == inner * columns and work * samples >= enough
        if dense and (flip or samples >= 4):
            result = _linear(right.mT, left).mT if flip else conv2d(right[..., None], left[..., None, None])[..., 0]
            return result if out is None else out.copy_(result)
        # oneDNN wants `left` row-major, and few columns do not repay turning it.
        if work >= enough and samples and (flip or left.stride(-1) == 1 or columns >= 96):
            return _each_sample(left, right, flip, out)
    left = left.expand(samples, -1, -1)
    if out is not None:
        return torch.bmm(left, right, out=out)
    return torch.bmm(right.mT, left.mT).mT if flip else torch.bmm(left, right)


def prepare_left(left: Tensor, right: Tensor) -> Tensor:
    """`left` [M,K] in the order that `product` reads fastest, where enough products with `right` [B,K,N] repay it."""
    repays = _suits_onednn(right) and right.stride(1) == 1 and right.shape[0] * right.shape[2] > 2048
    return left.T.contiguous().T if repays else left


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows` [B,M,K] times `weight` [N,K] transposed, with gradients. A 1×1 convolution is autograd's way to oneDNN."""
    if not torch.compiler.is_compiling() and _suits_onednn(rows) and rows.numel() * len(weight) >= 10 * ONEDNN_MIN_WORK:
        return conv2d(rows[:, :, None].permute(0, 3, 1, 2), weight[..., None, None])[..., 0].mT
    return rows @ weight.transpose(0, 1)


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16, instead of emulating it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def _suits_onednn(operand: Tensor) -> bool:
    return (
        ONEDNN_IS_FASTER and operand.is_cpu and operand.dtype == torch.float32 and bool(torch.backends.mkldnn.enabled)
    )


def _each_sample(left: Tensor, right: Tensor, flip: bool, out: Tensor | None) -> Tensor:
    """oneDNN has no batched product."""
    lefts = [left] * len(right) if left.ndim == 2 else (left if flip else left.contiguous()).unbind()
    results = [_linear(b, a) if flip else _linear(a, b) for a, b in zip(lefts, right.mT.unbind(), strict=True)]
    if out is not None and not flip:
        return torch.stack(results, out=out)
    stacked = results[0][None] if len(results) == 1 else torch.stack(results)
    if not flip:
        return stacked
    return stacked.mT if out is None else out.copy_(stacked.mT)


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows` [...,K] times `weight` [N,K] transposed. oneDNN wants the first row-major and the second dense."""
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return onednn_linear(rows.contiguous(), weight)
