"""Reading images, videos and the folders that hold them."""

from .folders import list_photos
from .images import read_photo
from .videos import video_frames

__all__ = ["list_photos", "read_photo", "video_frames"]
