"""What an encoder takes, and what it gives."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...data.images import Photo
from ...data.videos import VideoFrame


class Origin(NamedTuple):
    """The file that a photo came from."""

    file: Path
    time: float | None = None
    """For a frame of a video."""
    status: os.stat_result | None = None
    """Of a photo's file, before it was read."""


@dataclass(frozen=True, eq=False)
class Encoded:
    """A photo that the backbone has seen. An index with the same model takes it in place of the photo."""

    original_size: tuple[int, int]
    descriptor: Tensor = field(repr=False)
    patches: bytes | None = field(repr=False)
    """Packed, if they were asked for."""
    features: Tensor | None = field(default=None, repr=False)
    """[h,w,D], kept while the vocabulary may still change."""
    origin: Origin | None = None
    digest: bytes | None = field(default=None, repr=False)
    """Of the file's content."""
    vocabulary: bytes | None = field(default=None, repr=False)
    """A hash of the fitted vocabulary that gave the descriptor; None for the model's own."""
    network: str | None = field(default=None, repr=False)
    """Set by `Index.encode`, so that an index with another model can refuse it."""


type Input = Photo | VideoFrame | Encoded
