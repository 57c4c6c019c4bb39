"""What the catalogue takes and gives."""

import os
from typing import Any, NamedTuple

type Id = str | int


class Entry(NamedTuple):
    """What is known of a photo beside its pixels."""

    id: Id
    named: bool
    """Whether the user gave the id. Otherwise it follows the file's name."""
    file: str | None
    """Relative to the index's folder of photos if `in_folder`, else absolute. None for a frame from memory."""
    in_folder: bool
    metadata: str | None
    """JSON."""
    time: float | None
    """In seconds, for a frame of a video."""


class Known(NamedTuple):
    """A photo in the catalogue, as far as it matters to one that may take its place."""

    row: int
    id: Id
    named: bool
    in_folder: bool
    digest: bytes | None
    metadata: str | None
    time: float | None
    is_precious: bool
    """Whether it has anything that describing its file would not bring back."""


class Status(NamedTuple):
    """What shows, without reading a file, that it is the one that was indexed."""

    bytes: int
    modified: int
    changed: int
    """Unlike `modified`, it differs after two files of one size and date have swapped their names."""
    inode: int
    """Only a hint: it may be 0, or differ from one mount to the next."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Status":
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino % 2**63)


def to_key(id: Id | None) -> bytes | int | None:
    """Text is stored as bytes, since a file's name need not be valid Unicode."""
    return id.encode("utf-8", "surrogateescape") if isinstance(id, str) else id


def from_key(key: Any) -> Any:
    return key.decode("utf-8", "surrogateescape") if isinstance(key, bytes) else key
