"""Other projects' checkpoints as this package's modules."""

from .convert import import_checkpoint, is_importable

__all__ = ["import_checkpoint", "is_importable"]
