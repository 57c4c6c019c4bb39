"""Which parameters train, at which learning rate and with which weight decay."""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from timm.models import group_parameters
from torch import nn

from ..backbones import Backbone
from ..backbones.from_torchvision import TorchvisionBackbone
from ..models import Model
from .recipe import Recipe

type Rates = dict[str, tuple[float, float]]
"""The peak learning rate and the weight decay of each parameter that trains, by its name in the model."""

_WARM_UP = 0.05
_RATE_BY_ROLE = {
    "backbone": "backbone_lr",
    "whitening": "backbone_lr",
    "vocabulary": "pool_lr",
    "weights": "pool_lr",
    "gate": "gate_lr",
    "head": "head_lr",
}


def with_default_rates(recipe: Recipe, model: Model, stored: dict[str, Any]) -> Recipe:
    """`recipe` with a number for each rate that it leaves open: that of the `stored` run, or one to suit `model`."""
    if recipe.pretrained:
        # Transformers and ConvNeXts lose what they know at the rate that suits a ResNet.
        is_delicate = any(isinstance(part, nn.LayerNorm) for part in model.backbone.modules())
        rates = {"backbone_lr": 1e-5 if is_delicate else 1e-4, "pool_lr": 1e-2, "head_lr": 1e-2}
    else:
        # The values of a long unit vector are small, so its head needs larger weights.
        rates = {"backbone_lr": 2e-3, "pool_lr": 1e-3, "head_lr": 5e-2 if model.pool.gives_unit_vectors else 1e-2}
    if model.pool.ends_in_batch_norm:
        # Thousands of values of size 1 add up to large steps in the logits.
        rates["head_lr"] = 1e-3
    left_open = {name: stored.get(name, rate) for name, rate in rates.items() if getattr(recipe, name) is None}
    return replace(recipe, **left_open)


def parameter_rates(model: Model, recipe: Recipe) -> Rates:
    """For a recipe from `with_default_rates`."""
    fixed = _before_last_blocks(model.backbone, recipe.last_blocks) if recipe.last_blocks else set()
    roles, exempt = model.parameter_roles(), model.no_weight_decay()
    rates: Rates = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in fixed:
            decays = parameter.ndim > 1 and name not in exempt
            rates[name] = getattr(recipe, _RATE_BY_ROLE[roles[name]]), recipe.weight_decay if decays else 0.0
    return rates


def set_rates(optimizer: torch.optim.Optimizer, step: int, steps: int) -> None:
    """The schedule is a function of the step alone, so a checkpoint need not hold it."""
    warm_up = min(1, (step + 1) / (_WARM_UP * steps))
    decay = (1 + math.cos(math.pi * step / steps)) / 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * (warm_up * decay)


def _before_last_blocks(backbone: Backbone, count: int) -> set[nn.Parameter]:
    blocks = backbone.blocks() if isinstance(backbone, TorchvisionBackbone) else _timm_blocks(backbone)
    return {parameter for block in blocks[:-count] for parameter in block}


def _timm_blocks(backbone: Backbone) -> list[list[nn.Parameter]]:
    network: Any = getattr(backbone, "network", None)
    if not hasattr(network, "group_matcher"):
        raise ValueError("last_blocks needs a timm or torchvision backbone, since only their blocks are known")
    # timm's last group is of the names that fit no block, such as a neck's. The empty name makes sure that it exists.
    named: Any = SimpleNamespace(named_parameters=lambda: [*network.named_parameters(), ("", None)])
    *blocks, _ = group_parameters(named, network.group_matcher(coarse=False), return_values=True).values()
    return blocks
