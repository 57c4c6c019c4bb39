"""Whatever turns images or clips into local descriptors."""

from .base import Backbone, ImageSize, Preprocessing, UnsupportedModelError, evaluating, register_backbone
from .factory import build_backbone, create_backbone, wrap_network
from .isa import StackedISA
from .multi_scale import MultiScale

__all__ = [
    "Backbone",
    "ImageSize",
    "MultiScale",
    "Preprocessing",
    "StackedISA",
    "UnsupportedModelError",
    "build_backbone",
    "create_backbone",
    "evaluating",
    "register_backbone",
    "wrap_network",
]
