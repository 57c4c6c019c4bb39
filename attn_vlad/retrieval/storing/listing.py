"""Listing the files as they are now."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...data.folders import is_listed, walk_photos
from ...data.videos import is_video
from ..catalogue import Catalogue, Status
from ..catalogue.listing import Listing
from ..describing.loading import chunks, file_digest
from .naming import is_in_folder


def scan(
    catalogue: Catalogue,
    folder: Path | None,
    on_error: Callable[[str, OSError], None] = lambda *_: None,
    on_unsupported: Callable[[str], None] = lambda _: None,
    arriving: Iterable[str] = (),
) -> Listing:
    """The photos and videos in `folder`, the indexed files that lie elsewhere or are hidden, and those `arriving`."""
    listing = Listing(catalogue)

    def keep_entries_below(name: str, error: OSError) -> None:
        listing.mark_unreachable(name)
        on_error(name, error)

    def walked(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
        for name, entry in walk_photos(folder, keep_entries_below, on_unsupported, videos=True):
            try:
                yield name, entry.stat()
            except OSError as error:
                keep_entries_below(name, error)

    if folder is not None:
        _insert(listing, walked(folder))
    # Where names ignore case, a renamed file would still answer to its old one.
    unwalked = (name for name in listing.unlisted() if not is_in_folder(name) or not is_listed(name, videos=True))
    _insert(listing, _statuses(folder, unwalked))
    _insert(listing, _statuses(folder, arriving))
    return listing


def locate(folder: Path | None, name: str) -> Path:
    return Path(name) if folder is None else folder / name


def status_of(file: Path) -> Status | None:
    try:
        return Status.of(file.stat())
    except OSError:
        return None  # Describing the file will report the fault.


def digest_of(folder: Path | None, name: str) -> bytes | None:
    try:
        return file_digest(locate(folder, name))
    except OSError:
        return None


def _statuses(folder: Path | None, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        with suppress(OSError):
            yield name, locate(folder, name).stat()


def _insert(listing: Listing, files: Iterable[tuple[str, os.stat_result]]) -> None:
    for chunk in chunks(files, 4096):
        listing.insert((name, Status.of(status), is_in_folder(name), is_video(name)) for name, status in chunk)
