"""Reading images and the folders that hold them."""

from .folders import list_photos

__all__ = ["list_photos"]
