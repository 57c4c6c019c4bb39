"""Checking a layer's input and viewing it as [B,N,D]."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..ops import as_positions, wide

Layout = Literal["auto", "channels_first", "channels_last"]
type Batches = Tensor | Iterable[Tensor | Sequence[Tensor | None]]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Descriptors(NamedTuple):
    """An input that has been checked."""

    source: Tensor  # As it came.
    mask: Tensor | None  # [B,N]
    weights: Tensor | None  # [B,N], zero where masked
    grid: tuple[int, ...]
    channels_first: bool

    @property
    def x(self) -> Tensor:
        """[B,N,D]"""
        return as_positions(self.source, self.channels_first)

    def zeroed(self) -> Tensor:
        """x with zeros at masked positions, whose NaN would otherwise reach the gradients."""
        return self.x if self.mask is None else torch.where(self.mask[..., None], self.x, 0)

    def rows(self) -> Tensor:
        """The unmasked descriptors [n,D] of all samples."""
        return self.x.flatten(0, 1) if self.mask is None else self.x[self.mask]

    def unflatten(self, values: Tensor) -> Tensor:
        """Values [B,N] in the shape of the input's positions, or [B,N,C] in its layout with C in the place of D."""
        shaped = values.unflatten(1, self.grid)
        return shaped.movedim(-1, 1) if values.ndim == 3 and self.channels_first else shaped


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in (choices := tuple(choices)):
        raise ValueError(f"expected {name} to be one of {choices}, got {value!r}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"expected {name} to be an integer of at least {least}, got {value!r}")


def check_layout(layout: str) -> None:
    check_choice("layout", layout, get_args(Layout))


def reads_channels_first(layout: str, rank: int) -> bool:
    return rank > 3 if layout == "auto" else layout == "channels_first"


def as_bool(mask: Tensor) -> Tensor:
    """A mask of booleans, or of 0 and 1 as tokenizers give it, as booleans."""
    if mask.dtype == torch.bool:
        return mask
    # In floats, 0 often marks the positions to keep, beside minus infinity.
    if mask.is_floating_point():
        raise TypeError(
            f"expected a mask of dtype torch.bool or of integers (1 = use), got {mask.dtype}; see also `weights=`"
        )
    return mask != 0


def flatten(x: Tensor, dim: int, layout: str, mask: Tensor | None = None, weights: Tensor | None = None) -> Descriptors:
    """Check x, `mask` and `weights` against `dim` and `layout`, and flatten their positions."""
    if not isinstance(x, Tensor):
        raise TypeError(f"expected a tensor of local descriptors, got {type(x).__name__}")
    if x.dtype not in _FLOATS:
        raise TypeError(f"expected x in float16, bfloat16, float32 or float64, got {x.dtype}")
    rank = x.ndim
    if rank < 3 or (rank > 5 and layout == "auto"):
        expected = {"channels_first": "[B,D,...]", "channels_last": "[B,...,D]"}.get(layout)
        raise ValueError(
            f"expected x as {expected or '[B,N,D], [B,D,H,W] or [B,D,T,H,W]'} with D={dim} and at least one axis of "
            f"positions, got shape {list(x.shape)}"
        )
    first = reads_channels_first(layout, rank)
    channels = x.shape[1 if first else -1]
    if channels != dim:
        hint = f'; pass layout="channels_{"last" if first else "first"}"' if x.shape[-1 if first else 1] == dim else ""
        raise ValueError(
            f"expected {dim} channels on {'axis 1' if first else 'the last axis'}, "
            f"got {channels} in shape {list(x.shape)}{hint}"
        )
    grid = tuple(x.shape[2:] if first else x.shape[1:-1])

    if mask is not None:
        mask = as_bool(_per_position("mask", mask, x, grid))
    if weights is not None:
        weights = _per_position("weights", weights, x, grid)
        if not weights.is_floating_point():
            raise TypeError(f"expected floating-point weights, got {weights.dtype}")
        weights = (weights if mask is None else torch.where(mask, weights, 0)).to(wide(x.dtype))
    return Descriptors(x, mask, weights, grid, first)


def each_batch(batches: Batches) -> Iterator[tuple[Tensor, Tensor | None]]:
    """(x, mask) pairs from a tensor, or from tensors or tuples such as (x, labels), (x, mask) and (x, mask, labels)."""
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        x, *rest = batch if isinstance(batch, Sequence) else [batch]
        if not isinstance(x, Tensor):
            raise TypeError(f"expected each batch to be a tensor or to begin with one, got {type(x).__name__}")
        yield x, next((as_bool(item) for item in rest if _is_mask(item, x)), None)  # type: ignore[arg-type]


def _is_mask(item: object, x: Tensor) -> bool:
    """Integers are a mask, and not labels, if they are all 0 or 1 and have a leading part of the positions' shape."""
    if not isinstance(item, Tensor) or item.ndim < 2 or item.is_floating_point():
        return False
    if item.dtype == torch.bool:
        return True
    axes = item.ndim - 1
    return item.shape[1:] in (x.shape[1 : 1 + axes], x.shape[2 : 2 + axes]) and bool(((item == 0) | (item == 1)).all())


def _per_position(name: str, values: Tensor, x: Tensor, grid: tuple[int, ...]) -> Tensor:
    if not isinstance(values, Tensor):
        raise TypeError(f"expected {name} as a tensor, got {type(values).__name__}")
    full = (x.shape[0], *grid)
    if values.ndim == 0 or tuple(values.shape) != full[: values.ndim]:
        raise ValueError(f"expected {name} of shape {list(full)} or a leading part of it, got {list(values.shape)}")
    if values.device != x.device:
        raise ValueError(f"expected {name} on {x.device}, where x is, got it on {values.device}")
    return values[(..., *[None] * (len(full) - values.ndim))].expand(full).flatten(1)
