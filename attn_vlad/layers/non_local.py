"""The non-local branch: how the regions of two clusters depend on each other."""

from typing import Literal, get_args

import torch
from einops import rearrange
from torch import Tensor, nn

from .. import ops
from ..ops import reference, stages
from .inputs import Layout, check_choice, check_count, check_layout, flatten
from .recorded import Resettable
from .weights import set_weight

Affinity = Literal["dot", "softmax", "covariance"]


class NonLocalCorrelation(Resettable):
    """One non-local branch of `AttnVLAD`: how the regions of every two clusters relate, as a matrix Z [B,K,K].

    Z = Aᵀ S A, where S [N,N] relates every two positions and A [N,K] assigns the positions to clusters. With the
    learnt projections θ = X̂ W_θ and φ = X̂ W_φ, S is θφᵀ for "dot" and its row softmax for "softmax". "covariance"
    ignores A and gives θᵀθ [B,d,d] of the unnormalised descriptors. No form builds S.

    Args:
        dim: D, the channels of one local descriptor.
        affinity: the form of S.
        non_local_dim: d, the width of the projections. By default 64, or D if that is less.
        normalize_input: as for `VLAD`.
        layout: as for `VLAD`.
        backend: as for `VLAD`.

    Examples:
        >>> branch = av.NonLocalCorrelation(32)
        >>> correlation = branch(torch.randn(2, 50, 32), assignments=torch.randn(2, 50, 8).softmax(2))
        >>> correlation.shape, branch.describe(correlation).shape
        (torch.Size([2, 8, 8]), torch.Size([2, 64]))
    """

    def __init__(
        self,
        dim: int,
        affinity: Affinity = "dot",
        *,
        non_local_dim: int | None = None,
        normalize_input: bool = True,
        layout: Layout = "auto",
        backend: ops.Backend = "auto",
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        width = min(dim, 64) if non_local_dim is None else non_local_dim
        check_count("non_local_dim", width)
        check_choice("the non-local form", affinity, get_args(Affinity))
        check_layout(layout)
        ops.check_backend(backend)
        self.dim, self.affinity, self.non_local_dim = dim, affinity, width
        self.normalize_input, self.layout, self.backend = normalize_input, layout, backend
        # W_θᵀ, then W_φᵀ. They start equal, so that S starts as a similarity.
        self.projection = nn.Parameter(torch.empty(width if affinity == "covariance" else 2 * width, dim))
        self.set_axes(nn.init.orthogonal_(torch.empty(width, dim, dtype=ops.wide(self.projection.dtype))))

    def forward(self, x: Tensor, assignments: Tensor, mask: Tensor | None = None) -> Tensor:
        """Z [B,K,K], or [B,d,d] for "covariance". `assignments` has the layout of x, with K in the place of D.

        Z grows with N², so it is returned in float32 or wider. `describe` turns it into a unit vector.
        """
        local = flatten(x, self.dim, self.layout, mask)
        axis = 1 if local.channels_first else x.ndim - 1
        if assignments.ndim != x.ndim or assignments.movedim(axis, -1).shape[:-1] != (x.shape[0], *local.grid):
            expected = [*x.shape[:axis], "K", *x.shape[axis + 1 :]]
            raise ValueError(f"expected assignments of shape {expected}, got {list(assignments.shape)}")
        with ops.full_precision(x):
            dtype = ops.wide(x.dtype)
            descriptors = local.zeroed().to(dtype)
            shares = flatten(assignments, assignments.shape[axis], self.layout, mask).zeroed().to(dtype)
            if self.normalize_input and self.affinity != "covariance":
                descriptors = reference.unit(descriptors)
            shares = shares.transpose(1, 2)
            if self.affinity == "dot":
                return stages.dot_correlation(shares @ descriptors, self.projection)
            projected = self.projection.to(dtype) @ descriptors.transpose(1, 2)
            if self.affinity == "covariance":
                return projected @ projected.transpose(1, 2)
            return stages.softmax_correlation(projected, shares, local.mask, ops.choose_backend(self.backend))

    def describe(self, correlation: Tensor) -> Tensor:
        """The unit vector [B, K²] or [B, d²] that stands for Z in a descriptor."""
        return stages.describe(self.affinity, correlation)

    @torch.no_grad()
    def set_axes(self, axes: Tensor) -> None:
        """Set the first rows of each projection to `axes` [≤d, D]."""
        projections = rearrange(self.projection.clone(), "(p e) d -> p e d", e=self.non_local_dim)
        projections[:, : len(axes)] = axes
        set_weight(self, "projection", projections.flatten(0, 1))

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.affinity!r}, non_local_dim={self.non_local_dim}"
