"""From a file to an 8-bit image, through the library that reads all of its pixels."""

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image

from ..extras import require
from . import jpeg_xl
from .memory import reserved
from .mending import mend
from .tones import to_image

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
RAW_SUFFIXES = (
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".iiq", ".kdc", ".mef", ".mos", ".mrw", ".nef",
    ".nrw", ".orf", ".pef", ".raf", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
)  # fmt: skip
# Pillow goes by content, and among its other formats is EPS, which it hands to an interpreter.
_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "AVIF", "BMP", "GIF", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
# Each decoder's peak in bytes per pixel, rounded up. Pillow's own image has 4.
_PEAKS = {"WEBP": 13, "AVIF": 11, "HEIF": 9, "TIFF": 8, "progressive JPEG": 8, "RAW": 8, "JPEG XL": 32}
# glibc returns blocks of this size to the system. Pillow's usual 16 MiB would stay with each thread that used them.
_BLOCK = 64 << 20


class Decoded(NamedTuple):
    image: Image.Image
    size: tuple[int, int]
    """Width and height in the file. `image` may be a reduced copy."""
    orientation: object = 1
    """The EXIF value that is still to be applied."""


class Request(NamedTuple):
    least: Callable[[int, int], tuple[int, int]] | None
    """From a width and a height to those that suffice; None for every pixel."""
    use_exif: bool
    extra_bytes: Callable[[int], int]
    """What the caller needs beside an image of so many pixels."""


@contextmanager
def decoded(path: Path, request: Request) -> Iterator[Decoded]:
    """The image, whose memory counts against the budget until the block ends. Raises all kinds of errors."""
    with ExitStack() as stack:
        with path.open("rb") as file:
            head = file.read(32)
        if path.suffix.lower() in RAW_SUFFIXES:
            yield _raw(path, request, stack)
        elif head.startswith(jpeg_xl.SIGNATURES):
            yield _jpeg_xl(path.read_bytes(), request, stack)
        else:
            yield _common(path, head, request, stack)


def in_memory(image: Image.Image) -> Decoded:
    """An image that Pillow has opened, in 8 bits."""
    image.load()  # For some formats this applies the orientation and clears it.
    if not image.mode.startswith(("I", "F")):
        return Decoded(image, image.size, _orientation(image))
    values = np.asarray(image)
    photometric = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation)
    grey = to_image(values, photometric == _MIN_IS_WHITE)
    if "transparency" in image.info:
        grey.paste(255, mask=Image.fromarray(values == image.info["transparency"]))
    return Decoded(grey, image.size, _orientation(image))


def _common(path: Path, head: bytes, request: Request, stack: ExitStack) -> Decoded:
    """Pillow's formats. A file that it fails on gets a second reading, of the pixels alone."""
    formats = _formats(needs_heif=path.suffix.lower() in HEIF_SUFFIXES)
    is_tiff = head.startswith(_TIFF_SIGNATURES)
    try:
        with ExitStack() as attempt:
            image = attempt.enter_context(Image.open(path, formats=formats))
            if is_tiff and _is_deep_tiff(image):
                found = _tiff(path, request, attempt)
            elif image.format == "PPM" and image.mode == "RGB" and _is_deep_ppm(image):
                found = _deep_ppm(path, image, request, attempt)
            elif _is_deep_png(head):
                found = _mended(path, request, attempt)
            else:
                found = _pillow(image, request, attempt)
            stack.push(attempt.pop_all())
            return found
    except Image.DecompressionBombError:
        raise
    except Exception as error:
        first_error = error.with_traceback(None)  # Its frames hold the pixels so far.
    image = None  # type: ignore[assignment]
    try:
        return _tiff(path, request, stack) if is_tiff else _mended(path, request, stack)
    except Image.DecompressionBombError:
        raise
    except Exception:
        raise first_error from None


def _pillow(image: Image.Image, request: Request, stack: ExitStack, copies: int = 1) -> Decoded:
    width, height = image.size
    if request.least is not None:
        image.draft(None, request.least(width, height))
    peak = 12 if image.mode.startswith(("I", "F")) else _PEAKS.get(str(image.format), 4)
    pixels = image.width * image.height
    size = pixels * peak * copies + request.extra_bytes(pixels)
    if image.info.get("progressive"):  # It keeps every coefficient, at any scale.
        size += width * height * _PEAKS["progressive JPEG"]
    stack.enter_context(reserved(size))
    if 4 * pixels > _BLOCK:
        Image.core.set_block_size(max(_BLOCK, Image.core.get_block_size()))
    drafted = image.size != (width, height)
    found = in_memory(image)
    return found._replace(size=(width, height)) if drafted else found


def _mended(path: Path, request: Request, stack: ExitStack) -> Decoded:
    mended = mend(path.read_bytes())
    with Image.open(io.BytesIO(mended.content), formats=_FORMATS) as image:
        if mended.exif is not None:
            image.info["exif"] = mended.exif
        if _is_deep_png(mended.content):
            import imagecodecs

            _reserve(image.size, 2 * 4 + 8, request, stack)
            orientation = _orientation(image) if mended.exif is not None else 1
            return Decoded(to_image(imagecodecs.png_decode(mended.content)), image.size, orientation)
        found = _pillow(image, request, stack, copies=1 if mended.twin is None else 4)
    if mended.twin is not None:
        with Image.open(io.BytesIO(mended.twin), formats=_FORMATS) as twin:
            if request.least is not None:
                twin.draft(None, request.least(*twin.size))
            if twin.tobytes() != found.image.tobytes():
                raise OSError("image file is truncated")
    return found


def _tiff(path: Path, request: Request, stack: ExitStack) -> Decoded:
    """Grey or RGB in any type of number. Pillow drops the low byte of colour, and lacks most other types."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page: Any = file.pages.first
        if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) or page.bitspersample < 8:
            raise ValueError("expected a grey or RGB TIFF")
        ends = [start + count for start, count in zip(page.dataoffsets, page.databytecounts, strict=True)]
        if max(ends) > file.filehandle.size or (len(ends) > 1 and not any(page.databytecounts)):
            raise OSError("image file is truncated")
        size = page.imagewidth, page.imagelength
        _reserve(size, 2 * page.nbytes // (size[0] * size[1]) + 8, request, stack)
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        colours = 3 if page.photometric == _RGB else 1
        has_alpha = bool(page.extrasamples) and page.extrasamples[0] in (1, 2)
        image = to_image(values[..., : colours + 1 if has_alpha else colours], page.photometric == _MIN_IS_WHITE)
        # As Pillow does for every TIFF, whatever is asked.
        image = turned(image, page.tags.valueof("Orientation"))
        return Decoded(image, image.size)


def _deep_ppm(path: Path, image: Any, request: Request, stack: ExitStack) -> Decoded:
    _reserve(image.size, 2 * 3 + 8, request, stack)
    values = np.fromfile(path, ">u2", 3 * image.width * image.height, offset=image.tile[0].offset)
    if len(values) < 3 * image.width * image.height:
        raise OSError("image file is truncated")
    return Decoded(to_image(values.reshape(image.height, image.width, 3)), image.size)


def _jpeg_xl(content: bytes, request: Request, stack: ExitStack) -> Decoded:
    import imagecodecs

    _reserve(jpeg_xl.jpeg_xl_size(content), _PEAKS["JPEG XL"], request, stack)
    image = to_image(imagecodecs.jpegxl_decode(content, 0, keeporientation=not request.use_exif, numthreads=1))
    return Decoded(image, image.size)


def _raw(path: Path, request: Request, stack: ExitStack) -> Decoded:
    rawpy = require("rawpy", "retrieval")

    def develop() -> Decoded:
        with rawpy.RawPy() as raw:
            raw.open_buffer(io.BytesIO(path.read_bytes()))
            width, height = raw.sizes.width, raw.sizes.height
            least = (width, height) if request.least is None else request.least(width, height)
            halved = 2 * least[0] <= width and 2 * least[1] <= height
            _reserve((width, height), _PEAKS["RAW"] * (1 if halved else 2), request, stack)
            orientation = {3: 3, 5: 8, 6: 6}.get(raw.sizes.flip, 1)
            pixels = raw.postprocess(half_size=halved, use_camera_wb=True, user_flip=0)
        return Decoded(to_image(pixels), (width, height), orientation)

    # LibRaw's OpenMP threads end with the thread that called it. If they stayed, a forked worker would wait for them.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(develop).result()
        except rawpy.LibRawError as error:
            reason = error.args[0].decode() if isinstance(error.args[0], bytes) else error
            raise OSError(f"not a RAW photo that LibRaw reads: {reason}") from error


def turned(image: Image.Image, orientation: object) -> Image.Image:
    """`ImageOps.exif_transpose` rewrites all other tags too, and fails on any that is malformed."""
    turns = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
    turn = next((turn for value, turn in enumerate(turns, start=2) if value == orientation), None)
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _orientation(image: Image.Image) -> object:
    try:
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # A viewer shows a photo with unreadable EXIF data as it is stored.
        return 1


def _reserve(size: tuple[int, int], peak: int, request: Request, stack: ExitStack) -> None:
    """Apply Pillow's limit to a file that another library decodes, and wait for `peak` bytes per pixel."""
    pixels, limit = size[0] * size[1], Image.MAX_IMAGE_PIXELS
    if limit is not None and pixels > 2 * limit:
        raise Image.DecompressionBombError(f"Image size ({pixels} pixels) exceeds limit of {2 * limit} pixels")
    stack.enter_context(reserved(pixels * peak + request.extra_bytes(pixels)))


def _is_deep_png(head: bytes) -> bool:
    """Of 16 bits, and with more than the one channel that Pillow reads in full."""
    return head.startswith(b"\x89PNG") and head[24:26] in (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def _is_deep_tiff(image: Any) -> bool:
    bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))
    return bits[0] > 8 and image.mode != "CMYK"


def _is_deep_ppm(image: Any) -> bool:
    return image.tile[0].codec_name == "ppm" and image.tile[0].args[-1] > 255


@cache
def _formats(needs_heif: bool) -> tuple[str, ...]:
    if not needs_heif and find_spec("pillow_heif") is None:
        return _FORMATS
    require("pillow_heif", "retrieval").register_heif_opener()
    return (*_FORMATS, "HEIF")
