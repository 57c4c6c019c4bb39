"""Recognising the torchvision trunks that NetVLAD projects keep in an `nn.Sequential`."""

from dataclasses import replace
from importlib import import_module

import torch

from ...backbones import Backbone, Preprocessing, create_backbone
from .reading import Tensors

_RESNET_CHILDREN = {"0": "conv1", "1": "bn1", "4": "layer1", "5": "layer2", "6": "layer3", "7": "layer4"}
# By whether its blocks are bottlenecks, and their number in layer3.
_RESNETS = {(False, 2): "18", (False, 6): "34", (True, 6): "50", (True, 23): "101", (True, 36): "152"}


def empty_trunk(tensors: Tensors, preprocessing: Preprocessing) -> tuple[Backbone, dict[str, str]]:
    """The trunk that `tensors` come closest to, and for each of its keys the one that the other project uses."""
    kernel = tensors["0.weight"].shape[-1:] if "0.weight" in tensors else ()
    if "1.running_mean" in tensors and kernel != (3,):
        blocks = len({key.split(".")[1] for key in tensors if key.startswith("6.")})
        name = "resnet" + _RESNETS.get(("4.0.conv3.weight" in tensors, blocks), "18")
        # Without its last stage a ResNet would still fit, so the pooling layer's width has to confirm this.
        last, least = "layer4" if any(key.startswith("7.") for key in tensors) else "layer3", 16
    else:
        name, last, least = ("alexnet", "features.10", 32) if kernel == (11,) else ("vgg16", "features.28", 16)
    import_module("torchvision")  # Outside the next block, so that any tensors of its own are real.
    with torch.device("meta"):
        backbone = create_backbone(f"torchvision/{name}", False, last, 64)
    backbone.preprocessing = replace(preprocessing, multiple=least)
    places = {child: place for place, child in _RESNET_CHILDREN.items()}
    keys = {}
    for key in backbone.state_dict():
        _, child, rest = key.split(".", 2)
        keys[key] = rest if child == "features" else f"{places[child]}.{rest}"
    return backbone, keys
