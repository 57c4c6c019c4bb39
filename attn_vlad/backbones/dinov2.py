"""Making timm's DINOv2 compute what models that were trained on Meta's code expect."""

from typing import Any

import torch
from einops import einsum, rearrange
from timm.models import VisionTransformer
from torch import Tensor

from .. import ops
from ..layers.inputs import check_choice
from ..ops.reference import unit
from .base import UnsupportedModelError

# Meta's code asks for this much more than the patches of a side, and interpolates at the scale that this gives.
_OFFSET = 0.1
# Of the cubic convolution in torch's `interpolate` without antialiasing.
_CUBIC = -0.75


def adapt(network: Any, position_grid: str = "timm", unit_tokens: bool = False) -> None:
    """With `position_grid="dinov2"`, resample that as Meta does. With `unit_tokens`, L2-normalise the output."""
    check_choice("position_grid", position_grid, ("timm", "dinov2"))
    is_plain = type(network) is VisionTransformer and network.dynamic_img_size and not network.no_embed_class
    if not is_plain or network.cls_token is None or network.reg_token is not None or network.pos_embed is None:
        raise UnsupportedModelError("position_grid and unit_tokens need a plain ViT with a class token, no registers")
    if position_grid == "dinov2":
        network.__class__ = _MetaTransformer
    if unit_tokens:
        network.norm.register_forward_hook(_unit_output)


class _MetaTransformer(VisionTransformer):
    def _pos_embed(self, x: Tensor) -> Tensor:
        """The class token and the patches [B,h,w,D], plus their positions, as [B, 1+h·w, D]."""
        assert self.pos_embed is not None
        assert self.cls_token is not None
        grid = self.pos_embed[0, 1:].unflatten(0, self.patch_embed.grid_size)
        with ops.full_precision(x):
            positions = resample(grid.to(ops.wide(grid.dtype)), x.shape[1], x.shape[2]).to(grid.dtype)
        token = (self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1)
        return self.pos_drop(torch.cat([token, rearrange(x + positions, "b h w d -> b (h w) d")], 1))


def resample(grid: Tensor, rows: int, columns: int) -> Tensor:
    """`grid` [H,W,D] as [rows,columns,D]. As two matrix products, since `interpolate`'s scale factors do not export."""
    height, width = (grid.new_ones(size).sum() for size in (rows, columns))
    offset = torch.where((height == grid.shape[0]) & (width == grid.shape[1]), 0, grid.new_full((), _OFFSET))
    down, across = _weights(rows, height + offset, grid.shape[0]), _weights(columns, width + offset, grid.shape[1])
    return einsum(across, einsum(down, grid, "h y, y x d -> h x d"), "w x, h x d -> h w d")


def _weights(count: int, scaled_side: Tensor, side: int) -> Tensor:
    """The bicubic weights [count, side] of the first `count` cells of `side` cells stretched to `scaled_side`."""
    like: dict[str, Any] = {"dtype": scaled_side.dtype, "device": scaled_side.device}
    centres = (torch.arange(count, **like) + 0.5) * (side / scaled_side) - 0.5
    taps = torch.arange(-2, side + 2, **like)
    distance = (centres[:, None] - taps).abs().clamp_max(2)
    near = ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1
    far = _CUBIC * (distance - 1) * (distance - 2) ** 2
    # A tap beyond the edge reads the edge.
    cells = taps.clamp(0, side - 1)[:, None] == torch.arange(side, **like)
    return torch.where(distance <= 1, near, far) @ cells.to(scaled_side.dtype)


def _unit_output(module: Any, inputs: Any, tokens: Tensor) -> Tensor:
    return unit(tokens.to(ops.wide(tokens.dtype))).to(tokens.dtype)
