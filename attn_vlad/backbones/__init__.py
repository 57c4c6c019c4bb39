"""Whatever turns images or clips into local descriptors."""

from .base import Backbone, ImageSize, Preprocessing, UnsupportedModelError, evaluating
from .factory import build_backbone, create_backbone, wrap_network

__all__ = [
    "Backbone",
    "ImageSize",
    "Preprocessing",
    "UnsupportedModelError",
    "build_backbone",
    "create_backbone",
    "evaluating",
    "wrap_network",
]
