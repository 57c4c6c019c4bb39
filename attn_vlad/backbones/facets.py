"""Making a vision transformer give one block's queries, keys or values instead of its tokens."""

from typing import Any

import torch
from timm.models import beit, eva, vision_transformer
from torch import nn

from .base import UnsupportedModelError

FACETS = ("query", "key", "value")
# Blocks whose attention reads `norm1` of their input.
_PRE_NORM_BLOCKS = (vision_transformer.Block, eva.EvaBlock, beit.Block)


def cut_at_facet(network: Any, features: str) -> None:
    """End `network` at `features`, such as "value" (the last block's) or "key:9". Later layers are removed."""
    facet, _, position = features.partition(":")
    blocks = getattr(network, "blocks", None)
    if not blocks or not hasattr(network, "norm") or any(type(block) not in _PRE_NORM_BLOCKS for block in blocks):
        raise UnsupportedModelError(f"{type(network).__name__} is not a plain ViT, so it has no {facet!r} facet")
    if position and position not in map(str, range(-len(blocks), len(blocks))):
        raise ValueError(f"expected a block from {-len(blocks)} to {len(blocks) - 1} in features, got {features!r}")
    index = int(position or -1) % len(blocks)
    network.norm = nn.Sequential(blocks[index].norm1, _projection(blocks[index].attn, FACETS.index(facet)))
    network.blocks = blocks[:index]


@torch.no_grad()
def _projection(attention: Any, third: int) -> nn.Linear:
    letter = "qkv"[third]
    if attention.qkv is None:
        return getattr(attention, f"{letter}_proj")
    weight = attention.qkv.weight.chunk(3)[third]
    fused_bias = attention.qkv.bias
    bias = getattr(attention, f"{letter}_bias", None) if fused_bias is None else fused_bias.chunk(3)[third]
    linear = nn.Linear(weight.shape[1], len(weight), bias is not None, weight.device, weight.dtype)
    linear.weight.copy_(weight)
    if bias is not None:
        linear.bias.copy_(bias)
    return linear.requires_grad_(attention.qkv.weight.requires_grad)
