"""Making a vision transformer give one block's queries, keys or values instead of its tokens."""

from typing import Any

from timm.models import beit, eva, vision_transformer
from torch import Tensor, nn

from .base import UnsupportedModelError

FACETS = ("query", "key", "value")
# Blocks whose attention reads `norm1` of their input.
_PRE_NORM_BLOCKS = (vision_transformer.Block, eva.EvaBlock, beit.Block)


def cut_at_facet(network: Any, features: str) -> None:
    """End `network` at `features`, such as "value" (the last block's) or "key:9". Later layers are removed.

    "value:-1:192" keeps only the first 192 channels, for weights that put what matters there.
    """
    facet, _, rest = features.partition(":")
    position, _, channels = rest.partition(":")
    blocks = getattr(network, "blocks", None)
    if not blocks or not hasattr(network, "norm") or any(type(block) not in _PRE_NORM_BLOCKS for block in blocks):
        raise UnsupportedModelError(f"{type(network).__name__} is not a plain ViT, so it has no {facet!r} facet")
    if position and position not in map(str, range(-len(blocks), len(blocks))):
        raise ValueError(f"expected a block from {-len(blocks)} to {len(blocks) - 1} in features, got {features!r}")
    index = int(position or -1) % len(blocks)
    projection = _projection(blocks[index].attn, FACETS.index(facet))
    if channels:
        if not channels.isdecimal() or not 0 < int(channels) <= projection.out_features:
            raise ValueError(f"expected 1 to {projection.out_features} channels in features, got {features!r}")
        projection = _linear(projection.weight, projection.bias, int(channels))
        network.num_features = int(channels)
    network.norm = nn.Sequential(blocks[index].norm1, projection)
    network.blocks = blocks[:index]


def _projection(attention: Any, third: int) -> nn.Linear:
    letter = "qkv"[third]
    if attention.qkv is None:
        return getattr(attention, f"{letter}_proj")
    weight = attention.qkv.weight.chunk(3)[third]
    fused_bias = attention.qkv.bias
    bias = getattr(attention, f"{letter}_bias", None) if fused_bias is None else fused_bias.chunk(3)[third]
    return _linear(weight, bias, len(weight))


def _linear(weight: Tensor, bias: Tensor | None, rows: int) -> nn.Linear:
    """A layer with a copy of the first `rows` of `weight` and `bias`."""
    linear = nn.Linear(weight.shape[1], rows, bias is not None, weight.device, weight.dtype)
    linear.weight.data.copy_(weight[:rows].detach())
    if bias is not None:
        linear.bias.data.copy_(bias[:rows].detach())
    return linear.requires_grad_(weight.requires_grad)
