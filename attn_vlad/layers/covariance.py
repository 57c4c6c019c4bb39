"""Second-order pooling: the square root of the descriptors' covariance."""

import torch
from torch import Tensor, nn

from .. import ops
from .inputs import Layout, check_count, check_layout, flatten
from .pooling import Pooling, register_pool
from .positionwise import Linear, batch_norm


@register_pool("covariance")
class CovariancePool(Pooling):
    """iSQRT-COV (Li, Xie, Wang and Gao, 2018): [B,D,H,W], [B,D,T,H,W] or [B,N,D] to [B, d(d+1)/2].

    The output is the upper triangle of the square root of the descriptors' covariance. d is min(D, `max_dim`).

    Args:
        dim: D, the channels of one local descriptor.
        max_dim: wider descriptors are first reduced to this width, by a linear layer, a batch norm and a ReLU.
        iterations: Newton-Schulz steps towards the square root.
        layout: as for `VLAD`.

    Examples:
        >>> av.CovariancePool(32)(torch.randn(2, 32, 7, 7)).shape
        torch.Size([2, 528])
    """

    def __init__(self, dim: int, *, max_dim: int = 256, iterations: int = 3, layout: Layout = "auto") -> None:
        super().__init__(dim)
        check_count("max_dim", max_dim)
        check_count("iterations", iterations)
        check_layout(layout)
        self.side, self.iterations, self.layout = min(dim, max_dim), iterations, layout
        self.out_features = self.side * (self.side + 1) // 2
        self.reduce = Linear(dim, max_dim, bias=False) if dim > max_dim else None
        self.norm = nn.BatchNorm1d(max_dim) if dim > max_dim else None

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, out_features] in the dtype of x. It is zero for a sample whose descriptors are all alike."""
        local = flatten(x, self.dim, self.layout, mask)
        rows = local.zeroed()
        if self.reduce is not None and self.norm is not None:
            rows = batch_norm(self.norm, self.reduce(rows), local.mask).relu()
        with ops.full_precision(x):
            rows = rows.to(ops.wide(x.dtype))
            used = torch.ones_like(rows[..., :1]) if local.mask is None else local.mask[..., None].to(rows.dtype)
            shares = used / used.sum(1, keepdim=True).clamp_min(1)
            centred = (rows - shares.transpose(1, 2) @ rows) * shares.sqrt()
            trace = centred.square().sum((1, 2)).clamp_min(1e-24)[:, None]
            root = _root_of_moment(centred * trace.rsqrt()[..., None], self.iterations)
            return (_upper_triangle(root) * trace.sqrt()).to(x.dtype)


def _root_of_moment(rows: Tensor, iterations: int) -> Tensor:
    """Newton-Schulz's square root [B,d,d] of XᵀX, for `rows` X [B,N,d] whose squares sum to at most 1."""
    columns = rows.transpose(1, 2)
    if torch.compiler.is_exporting() or rows.shape[1] >= rows.shape[2]:
        return _newton_schulz(columns @ rows, iterations, inverse=False)
    # The root of A is A·p(A) for a polynomial p, and XᵀX·p(XᵀX) = Xᵀ·p(XXᵀ)·X has the smaller matrices.
    return columns @ (_newton_schulz(rows @ columns, iterations, inverse=True) @ rows)


def _newton_schulz(matrix: Tensor, iterations: int, inverse: bool) -> Tensor:
    """Y or, if `inverse`, Z of the coupled iteration, without the products that it would not use."""
    diagonal = 1.5 * torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    step = torch.sub(diagonal, matrix, alpha=0.5)
    if iterations == 1:
        return step if inverse else matrix @ step
    root, inverse_root = matrix @ step, step
    for _ in range(iterations - 2):
        step = torch.baddbmm(diagonal, inverse_root, root, alpha=-0.5)
        root, inverse_root = root @ step, step @ inverse_root
    step = torch.baddbmm(diagonal, inverse_root, root, alpha=-0.5)
    return step @ inverse_root if inverse else root @ step


def _upper_triangle(matrix: Tensor) -> Tensor:
    side = matrix.shape[1]
    row, column = torch.triu_indices(side, side, device=matrix.device)
    return matrix.flatten(1).gather(1, (row * side + column).expand(matrix.shape[0], -1))
