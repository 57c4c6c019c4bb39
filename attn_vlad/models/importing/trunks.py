"""Other projects' backbones, with their weights: Meta's DINOv2, and torchvision's in an `nn.Sequential`."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from ...backbones import Backbone, Preprocessing, create_backbone
from .stock import Stock

_RESNET_CHILDREN = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# By whether its blocks are bottlenecks, and their number in layer3.
_RESNETS = {(False, 2): "18", (False, 6): "34", (True, 6): "50", (True, 23): "101", (True, 36): "152"}
_DINOV2 = {384: "small", 768: "base", 1024: "large"}


def dinov2_trunk(stock: Stock, prefix: str, preprocessing: Preprocessing, **options: Any) -> Backbone:
    """The DINOv2 without registers under `prefix`. `options` go to `create_backbone`."""
    size = _DINOV2.get(stock.size(prefix + "cls_token", 2), "base")
    import_module("timm")  # Outside the next block, so that any tensors of its own are real.
    with torch.device("meta"):
        backbone = create_backbone(f"vit_{size}_patch14_dinov2", False, options={"position_grid": "dinov2"} | options)
    backbone.preprocessing = preprocessing
    stock.discard(prefix + "mask_token")
    backbone.load_state_dict(stock.take_state(backbone, lambda key: prefix + key.removeprefix("network.")), assign=True)
    return backbone


def sequential_trunk(stock: Stock, prefix: str, preprocessing: Preprocessing) -> Backbone:
    """The torchvision trunk that the tensors under `prefix` come closest to."""
    tensors = {key.removeprefix(prefix): t for key, t in stock.tensors.items() if key.startswith(prefix)}
    kernel = tensors["0.weight"].shape[-1:] if "0.weight" in tensors else ()
    if "1.running_mean" in tensors and kernel != (3,):
        blocks = len({key.split(".")[1] for key in tensors if key.startswith("6.")})
        name = "resnet" + _RESNETS.get(("4.0.conv3.weight" in tensors, blocks), "18")
        # Without its last stage a ResNet would still fit, so the pooling layer's width has to confirm this.
        last_stage = "layer4" if any(key.startswith("7.") for key in tensors) else "layer3"
        least_side = 16
    elif kernel == (11,):
        name, last_stage, least_side = "alexnet", "features.10", 32
    else:
        name, last_stage, least_side = "vgg16", "features.28", 16
    import_module("torchvision")  # Outside the next block, so that any tensors of its own are real.
    with torch.device("meta"):
        backbone = create_backbone(f"torchvision/{name}", False, last_stage, 64)
    backbone.preprocessing = replace(preprocessing, multiple=least_side)
    places = {child: place for place, child in _RESNET_CHILDREN.items()}

    def their_key(key: str) -> str:
        _, child, rest = key.split(".", 2)
        return prefix + (rest if child == "features" else f"{places[child]}.{rest}")

    backbone.load_state_dict(stock.take_state(backbone, their_key), assign=True)
    return backbone
