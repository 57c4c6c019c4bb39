"""What the ops take and return. Every backend shares these definitions.

Letters: B samples, N positions, D channels, K clusters, G ghost clusters, R rows of the weight.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Backend = Literal["auto", "reference", "torch", "triton"]

# A vector this short has no direction: it normalises to zero, with a zero gradient.
ZERO_NORM = 1e-12


class Inputs(NamedTuple):
    """The tensors of a whole layer, each in the dtype that it came in. Parts that the layer lacks are None."""

    x: Tensor
    """[B,D,...] or [B,...,D], with any strides."""
    mask: Tensor | None = None
    """[B,N], True where the position counts."""
    weights: Tensor | None = None
    """[B,N]: a factor on each position's assignments. It must be finite at masked positions too."""
    centroids: Tensor | None = None
    """[K,D]. Without them, the descriptors themselves are summed."""
    weight: Tensor | None = None
    """[K+G,D], of the assignment."""
    bias: Tensor | None = None
    """[K+G]"""
    assignments: Tensor | None = None
    """[B,N,K], computed by the caller. They take the place of `weight` and `bias`, and go with no gate or branch."""
    channel_gate: Tensor | None = None
    """[B,D]"""
    gate_weight: Tensor | None = None
    """[1,D], of the spatial gate."""
    gate_bias: Tensor | None = None
    """[1]"""
    dot_projection: Tensor | None = None
    """[2d,D]"""
    softmax_projection: Tensor | None = None
    """[2d,D]"""
    covariance_projection: Tensor | None = None
    """[d,D]"""

    def projection(self, branch: str) -> Tensor:
        return getattr(self, f"{branch}_projection")


class Settings(NamedTuple):
    """The constants of a whole layer."""

    clusters: int
    channels_first: bool
    normalize: bool = True
    gate_descriptors: bool = False
    """The spatial gate scales the descriptor instead of its assignments."""
    eps: float = 1e-6
    branches: tuple[tuple[str, float], ...] = ()
    """The form and weight of each non-local branch, in the descriptor's order."""


class Operands(NamedTuple):
    """The tensors of one aggregation. All but `x` and `mask` have the dtype `wide(x.dtype)`."""

    x: Tensor
    """[B,N,D], with any strides."""
    weight: Tensor
    """[R,D]: K+G assignment rows, then the spatial gate's row if `gate_bias` is given, then any projections."""
    bias: Tensor | None = None
    """[K+G]"""
    gate_bias: Tensor | None = None
    """[1]"""
    channel_gate: Tensor | None = None
    """[B,D]"""
    weights: Tensor | None = None
    """[B,N]: a factor on each position's assignments. It must be finite at masked positions too."""
    mask: Tensor | None = None
    """[B,N], True where the position counts."""


class Options(NamedTuple):
    """The constants of one aggregation."""

    clusters: int
    ghosts: int = 0
    normalize: bool = True
    gate_descriptors: bool = False
    """The spatial gate scales the descriptor instead of its assignments."""
    keep_positions: bool = False
    """Fill in `scores` and `norms` of the result."""
    weight_fits_x: bool = False
    """The weight came in the dtype of x, so rounding it to that loses nothing."""

    @property
    def choices(self) -> int:
        """K+G, the width of the softmax."""
        return self.clusters + self.ghosts


class Aggregate(NamedTuple):
    """The result of one aggregation. Without `keep_positions`, the last two may be empty."""

    sums: Tensor
    """[B,K,D]: the descriptors, summed by assignment."""
    mass: Tensor
    """[B,K]: the assignments, summed."""
    scores: Tensor
    """[B,R,N]: each row of the weight times each descriptor, before the spatial gate."""
    norms: Tensor
    """[B,N]: what each descriptor was divided by (1 without normalisation)."""


class Residuals(NamedTuple):
    """The tensors of one normalisation."""

    sums: Tensor
    """[B,K,D]"""
    mass: Tensor
    """[B,K]"""
    centroids: Tensor
    """[K,D]"""
    tail: Tensor | None = None
    """[B,E]: values appended to the unit-length VLAD vector before the last L2."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums, softmax and norms run in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_positions(x: Tensor, channels_first: bool) -> Tensor:
    """x [B,D,...] or [B,...,D] as [B,N,D], which copies no dense tensor."""
    return x.flatten(2).transpose(1, 2) if channels_first else x.flatten(1, -2)


def is_channels_first(x: Tensor) -> bool:
    """Whether positions, not channels, are neighbours in the memory of x [B,N,D]."""
    return x.stride(1) == 1 and x.stride(2) != 1


def empty_per_position(x: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Dense storage [B,N,width] whose innermost axis is that of x [B,N,D]."""
    samples, positions, _ = x.shape
    if is_channels_first(x):
        return x.new_empty(samples, width, positions, dtype=dtype).mT
    return x.new_empty(samples, positions, width, dtype=dtype)


def empty_gradient(x: Tensor) -> Tensor:
    return empty_per_position(x, x.shape[2], x.dtype)


def empty_aggregate(operands: Operands, options: Options) -> Aggregate:
    """Storage for an aggregation's result."""
    x, weight = operands.x, operands.weight
    samples, positions, dim = x.shape
    sums, mass = weight.new_empty(samples, options.clusters, dim), weight.new_empty(samples, options.clusters)
    if not options.keep_positions:
        return Aggregate(sums, mass, weight.new_empty(0), weight.new_empty(0))
    scores = empty_per_position(x, weight.shape[0], weight.dtype).mT
    return Aggregate(sums, mass, scores, weight.new_empty(samples, positions))


def empty_descriptor(residuals: Residuals, dtype: torch.dtype) -> Tensor:
    """Storage [B, K·D + E] for a normalisation's result."""
    samples, clusters, dim = residuals.sums.shape
    tail = 0 if residuals.tail is None else residuals.tail.shape[1]
    return residuals.sums.new_empty(samples, clusters * dim + tail, dtype=dtype)
