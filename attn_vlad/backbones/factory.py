"""Backbones by name, from a ready-made network, or from a saved config."""

import copy
import difflib
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..layers.inputs import check_choice
from ..layers.recorded import accepts
from .base import BACKBONES, Backbone, ImageSize
from .isa import StackedISA
from .multi_scale import MultiScale
from .timm_networks import is_timm_name, registered_name

_CLASSES = {"timm": "TimmBackbone", "torchvision": "TorchvisionBackbone"}


def _kind(name: str) -> Any:
    """timm and torchvision take as long to import as torch, and many commands build no network."""
    class_name = _CLASSES[name]
    return getattr(import_module(f".from_{name}", __package__), class_name)


# Each builder below leaves inference mode, since finding the unused parameters takes an autograd graph.
@torch.inference_mode(False)
def create_backbone(
    name: str | type[Backbone],
    pretrained: bool = True,
    features: str | int | None = None,
    image_size: ImageSize | None = None,
    options: dict[str, Any] | None = None,
) -> Backbone:
    """A registered backbone, else a timm model, else a torchvision one, which "torchvision/" before a name forces."""
    if not isinstance(name, str) or name in BACKBONES:
        if features is not None:
            raise ValueError("features goes with a timm or torchvision name; pass a backbone's own in backbone_options")
        backbone = _create_own(BACKBONES[name] if isinstance(name, str) else name, pretrained, options or {})
        return backbone if image_size is None else backbone.for_size(image_size)
    from torchvision.models import list_models

    bare = name.removeprefix("torchvision/")
    if bare == name and is_timm_name(name):
        kind = "timm"
    elif bare in list_models():
        kind = "torchvision"
    elif Path(name).is_file():
        raise ValueError(f"{name} is a file; `attn-vlad import` turns another project's checkpoint into a model")
    else:
        import timm

        similar = difflib.get_close_matches(bare, {*timm.list_models(), *list_models()})
        raise ValueError(
            f"{name!r} is neither a saved model's folder nor a name in timm or torchvision"
            + (f"; similar: {similar}" if similar else "")
        )
    try:
        return _kind(kind).create(bare, pretrained, features, image_size, options or {})
    except RuntimeError as error:
        if image_size is None or "input size" not in str(error):
            raise
        raise ValueError(f"image_size={image_size} is too small for {name}: {error}") from error


def _create_own(kind: type[Backbone], pretrained: bool, options: dict[str, Any]) -> Backbone:
    if accepts(kind, "pretrained"):
        options = options | {"pretrained": pretrained}
    backbone = kind(**options)
    backbone.find_shape()
    return backbone


@torch.inference_mode(False)
def wrap_network(
    network: nn.Module, features: str | int | None = None, image_size: ImageSize | None = None
) -> Backbone:
    """A backbone made from a copy of a timm or torchvision model."""
    is_timm = hasattr(network, "pretrained_cfg") and hasattr(network, "forward_features")
    return _kind("timm" if is_timm else "torchvision")(copy.deepcopy(network), features, image_size)


@torch.inference_mode(False)
def build_backbone(config: dict[str, Any], image_size: ImageSize) -> Backbone:
    """The network that a backbone's `config` describes, with random weights. Nothing is downloaded."""
    if ":" in config["name"]:
        raise ValueError(f"expected the name of an architecture, got {config['name']!r}")
    kind, name, features, options = (config[key] for key in ("kind", "name", "features", "options"))
    check_choice("the backbone's kind", kind, (*_CLASSES, "multi_scale", "isa", "registered"))
    if kind == "registered":
        return _create_own(BACKBONES[name], False, options)
    if kind == "isa":
        return StackedISA(image_size=image_size, **options)
    known = name if kind == "torchvision" else registered_name(name)
    if kind == "multi_scale":
        backbone = MultiScale(known, features, pretrained=False, image_size=image_size, **options)
    else:
        backbone = _kind(kind).create(known, False, features, image_size, options)
    if known != name:
        backbone.config["name"] = name
    return backbone
