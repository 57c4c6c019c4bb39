"""The non-local branch: how the regions of two clusters depend on each other."""

from typing import Literal, get_args

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import reference
from ..ops.products import project
from .inputs import Layout, check_choice, check_count, check_layout, flatten

Affinity = Literal["dot", "softmax", "covariance"]

# Unit descriptors give affinities within ±1, too flat for a softmax.
SOFTMAX_SCALE = 10.0
# The signed square root turns linear below this entry of a unit-length Z, which caps its slope at 100.
_ROOT_KNEE = 1e-4


class NonLocalCorrelation(nn.Module):
    """Z = Aᵀ S A, where S [N,N] relates every two positions and A [N,K] assigns them to clusters.

    With θ = X̂ W_θ and φ = X̂ W_φ, S is θφᵀ for "dot" and its row softmax for "softmax". "covariance" ignores A and
    gives θᵀθ of the unnormalised descriptors, which has the spectrum of S = θθᵀ. No form builds S.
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
        given = flatten(x, self.dim, self.layout, mask)
        axis = 1 if given.channels_first else x.ndim - 1
        if assignments.ndim != x.ndim or assignments.movedim(axis, -1).shape[:-1] != (x.shape[0], *given.grid):
            expected = [*x.shape[:axis], "K", *x.shape[axis + 1 :]]
            raise ValueError(f"expected assignments of shape {expected}, got {list(assignments.shape)}")
        with ops.full_precision(x):
            dtype = ops.wide(x.dtype)
            descriptors = given.zeroed().to(dtype)
            shares = flatten(assignments, assignments.shape[axis], self.layout, mask).zeroed().to(dtype)
            if self.normalize_input and self.affinity != "covariance":
                descriptors = reference.unit(descriptors)
            shares = shares.transpose(1, 2)
            if self.affinity == "dot":
                return self.from_sums(shares @ descriptors)
            projected = self.projection.to(dtype) @ descriptors.transpose(1, 2)
            return self.from_positions(projected, None, shares, given.mask, ops.choose_backend(self.backend))

    def from_sums(self, sums: Tensor) -> Tensor:
        """Z for "dot" from M = AᵀX̂ [B,K,D], at a cost that does not depend on N."""
        theta, phi = project(sums, self.projection.to(sums.dtype)).chunk(2, dim=2)
        return theta @ phi.transpose(1, 2)

    def from_positions(
        self, projected: Tensor, factor: Tensor | None, assignments: Tensor | None, mask: Tensor | None, backend: str
    ) -> Tensor:
        """Z for the other forms, from `projection` times each descriptor [B,·,N], a further `factor` [B,N] on that,
        and the assignments [B,K,N]."""
        if self.affinity == "covariance":
            weights = torch.ones_like(projected[:, 0]) if factor is None else factor.square()
            return ops.second_moment(projected, weights, backend)
        projected = projected if factor is None else projected * factor[:, None]
        assert assignments is not None
        theta, phi = projected.transpose(1, 2).chunk(2, dim=2)
        return assignments @ ops.attend(SOFTMAX_SCALE * theta, phi, assignments.transpose(1, 2), mask, backend)

    def describe(self, correlation: Tensor) -> Tensor:
        """The unit vector [B, K²] or [B, d²] that stands for Z in a descriptor."""
        flat = reference.unit(correlation.flatten(1))
        if self.affinity != "covariance":
            # In units of the knee: ONNX's optimiser takes an added 1e-8 for zero, and drops it.
            flat = flat / _ROOT_KNEE
            return reference.unit(flat * (flat.square() + 1).rsqrt().sqrt())
        # Two Newton-Schulz steps towards the matrix square root.
        matrix = flat.view_as(correlation)
        identity = torch.eye(self.non_local_dim, dtype=matrix.dtype, device=matrix.device)
        step = 1.5 * identity - 0.5 * matrix
        root = matrix @ step
        return reference.unit((root @ (1.5 * identity - 0.5 * step @ root)).flatten(1))

    @torch.no_grad()
    def set_axes(self, axes: Tensor) -> None:
        """Set the first rows of each projection to `axes` [≤d, D]."""
        self.projection.view(-1, self.non_local_dim, self.dim)[:, : len(axes)] = axes

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.affinity!r}, non_local_dim={self.non_local_dim}"
