"""Backbone + pooling + head, and their saved form."""

from .factory import create_model, replace_pooling
from .model import Model
from .saving import load_model

__all__ = ["Model", "create_model", "load_model", "replace_pooling"]
