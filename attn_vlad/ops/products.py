"""Batched matrix products by the fastest route that PyTorch has on this machine."""

import torch
from torch import Tensor

# On AMD CPUs, MKL (behind `bmm`) does not use AVX-512, and oneDNN does: its products are twice as fast there.
ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
)
# Multiply-adds below which oneDNN's cost per call outweighs its speed.
ONEDNN_MIN_WORK = 3_000_000


def product(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """`left` [B,M,K], or [M,K] for all samples, times `right` [B,K,N].

    `right` may have either matrix order and is never copied. The result is contiguous unless `out` says otherwise.
    """
    samples, inner, columns = right.shape
    work = left.shape[-2] * inner * columns
    if _suits_onednn(right):
        if left.ndim == 2 and work * samples >= ONEDNN_MIN_WORK and right.mT.is_contiguous():
            result = _linear(right.mT, left).mT
            return result.contiguous() if out is None else out.copy_(result)
        if work >= ONEDNN_MIN_WORK:
            out = right.new_empty(samples, left.shape[-2], columns) if out is None else out
            for sample in range(samples):
                out[sample] = _onednn_product(left if left.ndim == 2 else left[sample], right[sample])
            return out
    return torch.bmm(left.expand(samples, -1, -1), right, out=out)


def _suits_onednn(operand: Tensor) -> bool:
    return ONEDNN_IS_FASTER and operand.is_cpu and operand.dtype == torch.float32 and torch.backends.mkldnn.enabled


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    if right.is_contiguous():
        return _linear(left, right.T)
    return _linear(right.T, left).T


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows` [...,K] times `weight` [N,K] transposed. oneDNN wants the first row-major and the second dense."""
    if not weight.T.is_contiguous():
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(rows.contiguous(), weight, None, "none", [], "")
