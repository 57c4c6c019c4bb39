"""Other projects' NetVLAD checkpoints as this package's modules."""

from .convert import import_checkpoint
from .sources import SOURCES

__all__ = ["SOURCES", "import_checkpoint"]
