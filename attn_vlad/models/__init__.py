"""Backbone + pooling + head; saving, importing and exporting."""

from .ensemble import combine_models
from .exporting import export_onnx
from .factory import create_model, replace_pooling
from .importing import import_checkpoint
from .loading import load_model
from .model import Model
from .upgrading import upgrade_model

__all__ = [
    "Model",
    "combine_models",
    "create_model",
    "export_onnx",
    "import_checkpoint",
    "load_model",
    "replace_pooling",
    "upgrade_model",
]
