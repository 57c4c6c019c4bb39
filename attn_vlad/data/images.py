"""From a file or a frame in memory to upright RGB pixels of the size that a model takes."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor
from torch.nn.functional import interpolate

from ..backbones import Preprocessing
from ..extras import require
from ..files import PathLike

Photo = PathLike | Image.Image | np.ndarray | Tensor
"""A file, a PIL image, a uint8 array [H,W,3] (RGB), [H,W,4] or [H,W], or a uint8 tensor [3,H,W]."""

SUFFIXES = frozenset([
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".heic", ".heif", ".hif", ".avif", ".bmp",
    ".gif", ".ppm", ".pgm",
])  # fmt: skip
# Pillow goes by content, and among its other formats is EPS, which it hands to an interpreter.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "GIF", "PPM")
_TURNS = dict(enumerate([
    "FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90",
], start=2))  # fmt: skip


class PhotoError(ValueError):
    """One file cannot be used. Others may be fine."""


class Pixels(NamedTuple):
    values: Tensor  # [C,H,W] from 0 to 255: uint8, or float32 after a resampling that keeps fractions.
    original_size: tuple[int, int]  # Width and height, upright.


def is_file(photo: object) -> bool:
    return isinstance(photo, str | os.PathLike)


def read_photo(photo: Photo, preprocessing: Preprocessing) -> Tensor:
    """A file or a frame as a model's input [1,C,H,W]: upright, resized and normalised as `preprocessing` says."""
    return preprocessing.normalize(load_pixels(photo, preprocessing).values[None])


def load_pixels(photo: Photo, preprocessing: Preprocessing) -> Pixels:
    """`photo`, resized as `preprocessing` says."""
    if isinstance(photo, str | os.PathLike):
        image, (width, height) = read_image(Path(photo).expanduser(), preprocessing)
    else:
        image = _to_rgb(frame_to_image(photo, preprocessing.use_exif))
        width, height = image.size
    image = image.convert("L") if len(preprocessing.mean) == 1 else image
    return Pixels(_resized(image, preprocessing.size_for(height, width), preprocessing.resampling), (width, height))


def read_image(path: Path, preprocessing: Preprocessing) -> tuple[Image.Image, tuple[int, int]]:
    """The RGB image, which for a JPEG is decoded only as finely as `preprocessing` needs, and its full size."""
    formats = _formats(needs_heif=path.suffix.lower() in (".heic", ".heif", ".hif"))
    try:
        with Image.open(path, formats=formats) as image:
            full = image.size
            rows, columns = preprocessing.size_for(full[1], full[0])
            if preprocessing.resampling == "fast":
                # A stretched photo may yet be turned, so both sides must suffice for either.
                image.draft(None, (max(rows, columns),) * 2 if preprocessing.resize == "stretch" else (columns, rows))
            image.load()
            upright = _upright(image) if preprocessing.use_exif else image
            return _to_rgb(upright), full if upright.size == image.size else (full[1], full[0])
    except UnidentifiedImageError as error:
        raise PhotoError(f"{path}: not an image in a supported format") from error
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        raise PhotoError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def frame_to_image(frame: object, use_exif: bool = True) -> Image.Image:
    """A frame in memory as a PIL image, or an error that says what a frame must be."""
    if isinstance(frame, Image.Image):
        return _upright(frame) if use_exif else frame
    if not isinstance(frame, np.ndarray | Tensor):
        raise TypeError(f"expected a file, a PIL image, an array or a tensor, got {type(frame).__name__}")
    valid = frame.dtype in (np.uint8, torch.uint8) and frame.ndim in (2, 3) and 0 not in frame.shape
    if valid:
        array = frame if isinstance(frame, np.ndarray) else frame.cpu().movedim(0, -1 if frame.ndim == 3 else 0).numpy()
        array = np.atleast_3d(array)
        if array.shape[2] in (1, 3, 4):
            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    raise ValueError(
        f"expected a frame as a uint8 array [H,W,3] or a uint8 tensor [3,H,W], got {frame.dtype} {list(frame.shape)}"
    )


@cache
def _formats(needs_heif: bool) -> tuple[str, ...]:
    if not needs_heif and find_spec("pillow_heif") is None:
        return _FORMATS
    require("pillow_heif", "retrieval").register_heif_opener()
    return (*_FORMATS, "HEIF")


def _resized(image: Image.Image, size: tuple[int, int], resampling: str) -> Tensor:
    if resampling == "fast":
        image = image.resize(size[::-1], Image.Resampling.BICUBIC, reducing_gap=3)
    elif resampling == "pillow_bilinear":
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    array = np.array(image)
    if resampling == "opencv_area":
        array = array.astype(np.float32)
        if array.shape[:2] != size:
            cv2 = require("cv2", "export")
            array = cv2.resize(array, size[::-1], interpolation=cv2.INTER_AREA)
    pixels = torch.from_numpy(np.atleast_3d(array)).permute(2, 0, 1)
    if resampling == "torch_bilinear":
        return interpolate(pixels[None].float(), size, mode="bilinear", antialias=True)[0]
    return pixels


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` rewrites all other tags too, and fails on any that is malformed."""
    image.load()  # For some formats this applies the tag and clears it.
    turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _to_rgb(image: Image.Image) -> Image.Image:
    """`convert` alone would clip 16-bit values, and show whatever colour lies under transparent pixels."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        peak = float(np.nanmax(values))
        white = 65535 if image.mode != "F" and peak <= 65535 else 1 if peak <= 1 else max(255, peak)
        grey = np.nan_to_num(values * np.float32(255 / white)).clip(0, 255).round()
        grey[values == image.info.get("transparency")] = 255
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
