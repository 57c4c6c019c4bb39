"""Whether a backbone that is built again computes what the saved one did."""

import json
from typing import Any

import torch
from torch import Tensor

from ..backbones import Backbone, build_backbone, evaluating

_PROBE_VALUES = 256
# Another device, or TF32, changes a deep network's output by less than this share.
_ACROSS_DEVICES = 0.02


def can_rebuild(backbone: Backbone) -> bool:
    """Whether `backbone.config`, once stored, gives a network that with the same weights computes the same."""
    if backbone.config["name"] is None:
        kind = type(backbone).__name__
        raise TypeError(f'to save a model on the backbone {kind}, put @av.register_backbone("a_name") above its class')
    try:
        config = json.loads(json.dumps(backbone.config, default=json_number))
    except TypeError:  # An option is a class or a function.
        return False
    if not backbone.config_is_guessed:
        return True
    try:
        with torch.random.fork_rng(devices=[]):
            rebuilt = build_backbone(config, list(backbone.preprocessing.size)).to(backbone.example())
        rebuilt.load_state_dict(backbone.state_dict())
        found = _output(rebuilt)
    except (RuntimeError, ValueError, TypeError, AssertionError):
        return False
    return _agree(found, _output(backbone), max(1e-4, _rounding(backbone)))


def probe(backbone: Backbone) -> list[float]:
    """Some of the values that `backbone` gives for a fixed input."""
    values = _output(backbone).flatten()
    return values[:: max(1, len(values) // _PROBE_VALUES) | 1].tolist()


def matches_probe(backbone: Backbone, recorded: list[float]) -> bool:
    return _agree(torch.tensor(probe(backbone)), torch.tensor(recorded), max(_ACROSS_DEVICES, _rounding(backbone)))


def json_number(value: Any) -> Any:
    if not hasattr(value, "item"):
        raise TypeError(f"{value!r} has no form in JSON")
    return value.item()


@torch.no_grad()
def _output(backbone: Backbone) -> Tensor:
    with evaluating(backbone):
        return backbone(backbone.example()).float()


def _rounding(backbone: Backbone) -> float:
    return 8 * torch.finfo(backbone.like_weights().dtype).eps


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())
