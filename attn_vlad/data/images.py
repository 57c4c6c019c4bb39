"""From a file or a frame in memory to upright RGB pixels of the size that a model takes."""

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError
from torch import Tensor
from torch.nn.functional import interpolate

from ..backbones import Preprocessing
from ..extras import MissingExtraError, require
from ..files import PathLike
from .decoders import HEIF_SUFFIXES, RAW_SUFFIXES, Decoded, Request, decoded, in_memory, turned

type Photo = PathLike | Image.Image | np.ndarray | Tensor
"""A file, a PIL image, a uint8 array [H,W,3] (RGB), [H,W,4] or [H,W], or a uint8 tensor [3,H,W]."""

SUFFIXES = frozenset([
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".jxl", ".bmp", ".gif", ".ppm", ".pgm",
    *HEIF_SUFFIXES, *RAW_SUFFIXES,
])  # fmt: skip
# An image of more pixels is first reduced to no less than `_MARGIN` times the size that is wanted.
_LARGE, _STRIP, _MARGIN = 1 << 24, 1 << 20, 3
# Bytes per pixel for two copies of an image, in RGB and turned, and then perhaps as floats.
_COPIES, _FLOAT_COPIES = 8, 32


class PhotoError(ValueError):
    """One file cannot be used. Others may be fine."""


class Pixels(NamedTuple):
    values: Tensor  # [C,H,W] from 0 to 255: uint8, or float32 after a resampling that keeps fractions.
    original_size: tuple[int, int]  # Width and height, upright.


def is_file(photo: object) -> bool:
    return isinstance(photo, str | os.PathLike)


def read_photo(photo: Photo, preprocessing: Preprocessing) -> Tensor:
    """A file or a frame as a model's input [1,C,H,W]: upright, resized and normalised as `preprocessing` says.

    Args:
        photo: a file, a PIL image, a uint8 array [H,W,3] in RGB, or a uint8 tensor [3,H,W].
        preprocessing: the model's.

    Raises:
        PhotoError: if the file cannot be read. It is a `ValueError`.

    Examples:
        >>> model = av.create_model("resnet18", "avg", pretrained=False)
        >>> av.read_photo(torch.zeros(3, 480, 640, dtype=torch.uint8), model.preprocessing).shape
        torch.Size([1, 3, 192, 256])
    """
    return preprocessing.normalize(load_pixels(photo, preprocessing).values[None])


def load_pixels(photo: Photo, preprocessing: Preprocessing) -> Pixels:
    """`photo`, resized as `preprocessing` says."""

    def resized(image: Image.Image, size: tuple[int, int]) -> Pixels:
        image = image.convert("L") if len(preprocessing.mean) == 1 else image
        return Pixels(_resized(image, preprocessing.size_for(size[1], size[0]), preprocessing.resampling), size)

    may_reduce = preprocessing.resampling == "fast"
    if isinstance(photo, str | os.PathLike):
        return _read(Path(photo).expanduser(), preprocessing, may_reduce, resized)
    return resized(*_upright_rgb(in_memory(frame_to_image(photo)), preprocessing, may_reduce))


def read_image(path: Path, preprocessing: Preprocessing) -> tuple[Image.Image, tuple[int, int]]:
    """The upright RGB image, which may be reduced to no less than `preprocessing` needs, and its full size."""
    return _read(path, preprocessing, True, lambda image, size: (image, size))


def _read[T](
    path: Path, preprocessing: Preprocessing, may_reduce: bool, finish: Callable[[Image.Image, tuple[int, int]], T]
) -> T:
    """`finish` gets the upright RGB image and its full size, while their memory is still accounted for."""
    request = Request(
        least=partial(_least_size, preprocessing) if preprocessing.resampling == "fast" else None,
        use_exif=preprocessing.use_exif,
        extra_bytes=lambda pixels: _COPIES * min(pixels, _LARGE) if may_reduce else _FLOAT_COPIES * pixels,
    )
    try:
        with decoded(path, request) as found:
            return finish(*_upright_rgb(found, preprocessing, may_reduce))
    except MissingExtraError:
        raise
    except UnidentifiedImageError:
        reason = "not an image in a supported format"
    except Exception as error:  # Decoders raise all kinds of errors on damaged files.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    # Outside the handler: callers keep this error, and the first one's traceback holds the pixels so far.
    raise PhotoError(f"{path}: {reason}")


def frame_to_image(frame: object) -> Image.Image:
    """A frame in memory as a PIL image, or an error that says what a frame must be."""
    if isinstance(frame, Image.Image):
        return frame
    if not isinstance(frame, np.ndarray | Tensor):
        raise TypeError(f"expected a file, a PIL image, an array or a tensor, got {type(frame).__name__}")
    valid = frame.dtype in (np.uint8, torch.uint8) and frame.ndim in (2, 3) and 0 not in frame.shape
    if valid:
        if isinstance(frame, np.ndarray):
            array = np.atleast_3d(frame)
        elif frame.ndim == 3:
            array = frame.cpu().permute(1, 2, 0).numpy()
        else:
            array = frame.cpu()[..., None].numpy()
        if array.shape[2] in (1, 3, 4):
            return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
    raise ValueError(
        f"expected a frame as a uint8 array [H,W,3] or a uint8 tensor [3,H,W], got {frame.dtype} {list(frame.shape)}"
    )


def _least_size(preprocessing: Preprocessing, width: int, height: int) -> tuple[int, int]:
    rows, columns = preprocessing.size_for(height, width)
    # A stretched photo may yet be turned, so both sides must suffice for either.
    return (max(rows, columns),) * 2 if preprocessing.resize == "stretch" else (columns, rows)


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
    if resampling.startswith("torch_"):
        mode = "bicubic" if resampling == "torch_bicubic" else "bilinear"
        return interpolate(pixels[None].float(), size, mode=mode, antialias=resampling != "torch_bilinear_aliased")[0]
    return pixels


def _upright_rgb(found: Decoded, preprocessing: Preprocessing, may_reduce: bool) -> tuple[Image.Image, tuple[int, int]]:
    image, (width, height) = found.image, found.size
    if may_reduce and image.width * image.height > _LARGE:
        columns, rows = _least_size(preprocessing, width, height)
        image = _reduced_rgb(image, max(1, min(image.width // columns, image.height // rows) // _MARGIN))
    elif image.mode != "RGB" or image.has_transparency_data:
        image = _reduced_rgb(image, 1)
    upright = turned(image, found.orientation) if preprocessing.use_exif else image
    return upright, (width, height) if upright.size == image.size else (height, width)


def _reduced_rgb(image: Image.Image, factor: int) -> Image.Image:
    """In strips, so that no conversion copies the whole image."""
    rows = factor * max(1, _STRIP // (factor * image.width))
    result = Image.new("RGB", (math.ceil(image.width / factor), math.ceil(image.height / factor)))
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        result.paste(_to_rgb(strip).reduce(factor), (0, top // factor))
    return result


def _to_rgb(image: Image.Image) -> Image.Image:
    """`convert` alone would show whatever colour lies under transparent pixels."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
