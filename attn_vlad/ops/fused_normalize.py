"""The normalisation in PyTorch ops, with a hand-written backward pass. All its L2s fold into one factor per row."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .operands import Residuals, empty_descriptor
from .pieces import ACCELERATOR_PIECE, CPU_PIECE
from .reference import reciprocal


class _Scales(NamedTuple):
    row_norms: Tensor  # [B,K,1]
    intra: Tensor  # [B,K,1]
    vlad: Tensor  # [B,1,1]: the L2 of the flattened rows
    joint: Tensor | None  # [B,1,1]: the L2 after the tail is appended


def normalize(residuals: Residuals, eps: float, dtype: torch.dtype) -> Tensor:
    """See `reference.normalize`."""
    sums, mass, centroids, tail = residuals
    descriptor = empty_descriptor(residuals, dtype)
    size = centroids.numel()
    head = (descriptor if tail is None else descriptor[:, :size]).view(sums.shape)
    rows = torch.addcmul(sums, mass.unsqueeze(2), centroids, value=-1, out=head if dtype == sums.dtype else None)
    _, intra, outer, joint = _scales(rows, tail, eps)
    if tail is not None and joint is not None:
        outer = outer * joint
        torch.mul(tail, joint[:, 0], out=descriptor[:, size:])
    torch.mul(rows, intra.mul_(outer), out=head)
    return descriptor


def normalize_backward(residuals: Residuals, eps: float, upstream: Tensor) -> list[Tensor | None]:
    """The gradient of each of `residuals` from that of the descriptor [B, K·D + E]."""
    sums, mass, centroids, tail = residuals
    upstream = upstream.to(sums.dtype)
    size = centroids.numel()
    d_head = upstream[:, :size].reshape(sums.shape)
    rows = torch.addcmul(sums, mass.unsqueeze(2), centroids, value=-1)
    row_norms, intra, outer, joint = _scales(rows, tail, eps)

    # A full row loses the gradient along itself; a fading row only its share of that along the whole vector.
    along_rows = _row_dots(d_head, rows).mul_(intra)
    along_vlad = along_rows.sum(1, keepdim=True).mul_(outer)
    along = torch.where(row_norms > eps, along_rows, along_vlad * outer).mul_(intra)
    d_tail = None
    if tail is not None and joint is not None:
        outer, joint, d_tail = outer * joint, joint[:, 0], upstream[:, size:]
        along_all = along_vlad[:, 0] + (d_tail * tail).sum(1, keepdim=True)
        d_tail = (d_tail - tail * (along_all * joint * joint)).mul_(joint).contiguous()
    d_sums = torch.addcmul(d_head, rows, along, value=-1, out=rows).mul_(intra * outer)

    d_mass = torch.bmm(centroids[:, None], d_sums.permute(1, 2, 0))[:, 0].T.neg().contiguous()
    return [d_sums, d_mass, centroid_gradient(mass, d_sums), d_tail]


def centroid_gradient(mass: Tensor, d_sums: Tensor) -> Tensor:
    return torch.bmm(mass.T.neg().contiguous()[:, None], d_sums.transpose(0, 1))[:, 0]


def _row_dots(first: Tensor, second: Tensor) -> Tensor:
    """[B,K,1] from two tensors [B,K,D], in steps whose products stay in cache."""
    step = max(1, (CPU_PIECE if first.is_cpu else ACCELERATOR_PIECE) // max(1, first.shape[1] * first.shape[2]))
    return torch.cat([(a * b).sum(2, keepdim=True) for a, b in zip(first.split(step), second.split(step), strict=True)])


def _scales(rows: Tensor, tail: Tensor | None, eps: float) -> _Scales:
    row_norms = vector_norm(rows, dim=2, keepdim=True)
    intra = row_norms.clamp_min(eps).reciprocal_()
    total = vector_norm(row_norms * intra, dim=1, keepdim=True)
    vlad = reciprocal(total)
    joint = None if tail is None else reciprocal(torch.hypot(total * vlad, vector_norm(tail, dim=1)[:, None, None]))
    return _Scales(row_norms, intra, vlad, joint)
