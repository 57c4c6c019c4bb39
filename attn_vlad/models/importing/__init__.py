"""Other projects' NetVLAD checkpoints as this package's modules."""

from .convert import import_checkpoint

__all__ = ["import_checkpoint"]
