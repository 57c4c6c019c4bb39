"""Reading images, videos and the folders that hold them."""

from .folders import list_photos
from .images import read_photo

__all__ = ["list_photos", "read_photo"]
