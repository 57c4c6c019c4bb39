"""Reading photos on threads, chunk by chunk."""

import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched, chain, islice
from pathlib import Path
from typing import NamedTuple

from ...backbones import Preprocessing
from ...data.images import PhotoError, Pixels, load_pixels
from ...data.videos import VideoFrame, is_video
from .encoded import Encoded, Input, Origin

# Photos that are described, and then committed, together.
CHUNK = 32


class Loaded(NamedTuple):
    pixels: Pixels
    origin: Origin | None
    digest: bytes | None


type Result = Loaded | Encoded | PhotoError


def chunks[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    return map(list, batched(items, size))


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:16]


def origin_of(photo: Input) -> Origin | None:
    """None for a frame from memory."""
    if isinstance(photo, Encoded):
        return photo.origin
    if isinstance(photo, VideoFrame):
        return Origin(photo.path.absolute(), photo.time)
    if not isinstance(photo, str | os.PathLike):
        return None
    file = Path(photo).absolute()
    try:
        return Origin(file, status=file.stat())
    except OSError:
        return Origin(file)  # Reading the file will report the fault.


def load_chunks(
    photos: Iterable[Input], preprocessing: Preprocessing, threads: int, ahead: int
) -> Iterator[list[Result]]:
    """While the caller works on a chunk, the next `ahead` are read. What is encoded already passes through."""
    remaining = iter(photos)
    first = list(islice(remaining, 2))
    if len(first) < 2:  # A robot's frame should not wait for threads to start.
        yield from ([_load(photo, preprocessing)] for photo in first)
        return
    pool, waiting = ThreadPoolExecutor(threads), deque[list[Future[Result]]]()
    try:
        # Each photo is handed over as it comes, so that a video's frames do not pile up at their full size.
        for chunk in chunks((pool.submit(_load, photo, preprocessing) for photo in chain(first, remaining)), CHUNK):
            waiting.append(chunk)
            if len(waiting) > ahead:
                yield [future.result() for future in waiting.popleft()]
        while waiting:
            yield [future.result() for future in waiting.popleft()]
    finally:
        pool.shutdown(cancel_futures=True)


def _load(photo: Input, preprocessing: Preprocessing) -> Result:
    if isinstance(photo, Encoded):
        return photo
    origin = origin_of(photo)
    if isinstance(photo, VideoFrame):
        return Loaded(load_pixels(photo.pixels, preprocessing), origin, None)
    if origin is not None and is_video(origin.file):
        return PhotoError(f"{photo}: a video, where a photo was expected; give it alone, or its video_frames()")
    try:
        return Loaded(load_pixels(photo, preprocessing), origin, None if origin is None else file_digest(origin.file))
    except PhotoError as error:
        return error
    except OSError as error:
        return PhotoError(f"{photo}: {error.strerror}")
