"""All that decides which kernels a call compiles. The numbers of samples and positions are not part of it."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..operands import Inputs, Settings, as_positions, empty_gradient, is_channels_first
from .support import branch_width

Buffers = dict[str, tuple[tuple[Any, ...], torch.dtype]]
"""The shape and dtype of tensors, by their names."""


class Formula(NamedTuple):
    """A layer's sizes, options and dtypes, and the gradients that are wanted of it."""

    dim: int
    clusters: int
    choices: int
    """K+G"""
    width: int
    """d, or 0 without branches."""
    normalize: bool
    gate_descriptors: bool
    eps: float
    branches: tuple[tuple[str, float], ...]
    dtypes: tuple[tuple[str, torch.dtype], ...]
    """Of the inputs that are present, by name."""
    wanted: frozenset[str]

    @classmethod
    def of(cls, inputs: Inputs, settings: Settings, wanted: tuple[bool, ...]) -> Self:
        return cls(
            dim=int(inputs.x.shape[1 if settings.channels_first else -1]),
            clusters=settings.clusters,
            choices=settings.clusters if inputs.weight is None else int(inputs.weight.shape[0]),
            width=int(branch_width(inputs)),
            normalize=settings.normalize,
            gate_descriptors=settings.gate_descriptors and inputs.gate_weight is not None,
            eps=settings.eps,
            branches=settings.branches,
            dtypes=tuple((name, tensor.dtype) for name, tensor in inputs._asdict().items() if tensor is not None),
            wanted=frozenset(name for name, is_wanted in zip(Inputs._fields, wanted, strict=False) if is_wanted),
        )

    def has(self, name: str) -> bool:
        return name in dict(self.dtypes)

    def dtype(self, name: str = "x") -> torch.dtype:
        return dict(self.dtypes)[name]

    @property
    def operand_dtype(self) -> torch.dtype:
        """Of what one kernel hands to another's product. float16 would flush small assignments to zero."""
        return torch.bfloat16 if self.dtype() == torch.bfloat16 else torch.float32

    @property
    def narrows_weights(self) -> bool:
        """Whether the weights must be rewritten before they can be multiplied with x."""
        weights = [name for name in ("weight", "gate_weight", "covariance_projection") if self.has(name)]
        return self.has("channel_gate") or any(self.dtype(name) != self.dtype() for name in weights)

    @property
    def sums_weight_gradients(self) -> bool:
        """Whether a gradient is wanted that sums over all positions."""
        return not self.wanted.isdisjoint({"weight", "bias", "gate_weight", "gate_bias", "covariance_projection"})

    @property
    def weight_rows(self) -> int:
        return self.choices if self.has("weight") else 0

    @property
    def position_rows(self) -> int:
        """The rows that multiply each position: the assignment's, the covariance's, and then the spatial gate's."""
        rows = self.weight_rows
        if self.has("covariance_projection"):
            rows += self.width
        if self.has("gate_weight"):
            rows += 1
        return rows

    def start_of(self, branch: str | None) -> int:
        """Where a branch begins in the descriptor. For None, the descriptor's size."""
        start = self.clusters * self.dim
        for form, _ in self.branches:
            if form == branch:
                break
            start += self.clusters**2 if form == "dot" else self.width**2
        return start

    @property
    def size(self) -> int:
        return self.start_of(None)


class Layout(NamedTuple):
    """What the kernels may assume about the memory of x [B,N,D]."""

    first: bool
    """Positions are adjacent in memory, and not channels."""
    dense: bool
    """A sample has no gaps, and 32 bits suffice to index it."""
    align: int
    """The strides, and the length of the adjacent axis, are multiples of this many elements."""
    aligned_start: bool
    """x starts at a multiple of 16 bytes."""


class Sizes(NamedTuple):
    """What the kernels learn about x [B,N,D] at run time."""

    samples: int
    positions: int
    sample_stride: int
    stride: int
    """Of the axis that is not adjacent in memory."""


class Variant(NamedTuple):
    """One set of compiled kernels."""

    formula: Formula
    layout: Layout
    precision: str
    """How float32 values enter a product: as "bf16", as "tf32", or as "tf32x3", three products that lose no bits."""
    split: bool
    """The batch is too small to fill the chip, so several programs share each sample's sums."""
    device: torch.device


def input_shapes(formula: Formula, samples: int, positions: int) -> dict[str, tuple[int, ...]]:
    """The shape of each input but x that the formula has."""
    dim = formula.dim
    shapes = {
        "mask": (samples, positions),
        "weights": (samples, positions),
        "centroids": (formula.clusters, dim),
        "weight": (formula.choices, dim),
        "bias": (formula.choices,),
        "assignments": (samples, positions, formula.clusters),
        "channel_gate": (samples, dim),
        "gate_weight": (1, dim),
        "gate_bias": (1,),
        "dot_projection": (2 * formula.width, dim),
        "covariance_projection": (formula.width, dim),
    }
    return {name: shape for name, shape in shapes.items() if formula.has(name)}


def choose_precision(dtype: torch.dtype, allow_tf32: bool) -> str:
    if dtype == torch.bfloat16:
        return "bf16"
    return "tf32" if dtype == torch.float16 or allow_tf32 else "tf32x3"


def dense_like(x: Tensor, channels_first: bool) -> Tensor:
    """Storage without gaps in the shape of x, and as far as possible in its memory order."""
    grid = x.shape[2:] if channels_first else x.shape[1:-1]
    dense = empty_gradient(as_positions(x, channels_first)).unflatten(1, grid)
    return dense.movedim(-1, 1) if channels_first else dense


def is_readable(x: Tensor, channels_first: bool) -> bool:
    """Whether x can be seen as [B,N,D] with one of the last two axes adjacent in memory."""
    rows = as_positions(x, channels_first)
    return rows.untyped_storage() is x.untyped_storage() and 1 in rows.stride()[1:]


def measure(x: Tensor, channels_first: bool, aligned_start: bool) -> tuple[Layout, Sizes]:
    """Of an x that `is_readable`."""
    rows = as_positions(x, channels_first)
    samples, positions, dim = rows.shape
    first = is_channels_first(rows)
    adjacent, stride = (positions, rows.stride(2)) if first else (dim, rows.stride(1))
    sample_stride = rows.stride(0) if samples > 1 else 0
    dense = stride == adjacent and positions * dim < 2**30
    align = math.gcd(16 // x.element_size(), sample_stride, stride, adjacent)
    return Layout(first, dense, align, aligned_start), Sizes(samples, positions, sample_stride, stride)
