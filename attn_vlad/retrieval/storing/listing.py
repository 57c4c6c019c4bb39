"""The files as they are now, in the temporary table `found`, so that memory does not grow with their number."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...data.folders import is_listed, walk_photos
from ..catalogue import Catalogue, Status, from_key, to_key
from ..describing.encoder import chunks, file_digest
from .naming import is_in_folder

UNCHANGED = (
    "(photos.file, photos.bytes, photos.modified, photos.changed) = "
    "(found.file, found.bytes, found.modified, found.changed)"
)


def scan(
    catalogue: Catalogue,
    folder: Path | None,
    on_error: Callable[[str, OSError], None] = lambda *_: None,
    on_unsupported: Callable[[str], None] = lambda _: None,
    given: Iterable[str] = (),
) -> None:
    """List the photos in `folder`, the indexed files that lie elsewhere or are hidden, and the `given` ones."""
    catalogue.temporary(
        "found (file BLOB PRIMARY KEY, bytes INTEGER, modified INTEGER, changed INTEGER, inode INTEGER, "
        "in_folder INTEGER, shuffled INTEGER)",
        "bytes, changed",
    )
    if folder is not None:
        _insert(catalogue, walk_photos(folder, on_error, on_unsupported))
    catalogue.temporary("unseen AS SELECT DISTINCT file FROM photos WHERE file NOT IN (SELECT file FROM found)")
    unseen = (from_key(key) for page in catalogue.pages("unseen") for (key,) in page if key is not None)
    # Where names ignore case, a renamed file would still answer to its old one.
    _insert(catalogue, _statuses(folder, (name for name in unseen if not is_in_folder(name) or not is_listed(name))))
    _insert(catalogue, _statuses(folder, given))


def locate(folder: Path | None, name: str) -> Path:
    return Path(name) if folder is None else folder / name


def status_of(file: Path) -> Status | None:
    try:
        return Status.of(file.stat())
    except OSError:
        return None  # Describing the file will report the fault.


def digest_of(folder: Path | None, key: bytes) -> bytes | None:
    try:
        return file_digest(locate(folder, from_key(key)))
    except OSError:
        return None


def _statuses(folder: Path | None, names: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in names:
        with suppress(OSError):
            yield name, locate(folder, name).stat()


def _insert(catalogue: Catalogue, files: Iterable[tuple[str, os.stat_result]]) -> None:
    for chunk in chunks(files, 4096):
        rows = [
            (to_key(name), *Status.of(status), is_in_folder(name), zlib.crc32(ascii(name).encode()))
            for name, status in chunk
        ]
        with catalogue.transaction():
            catalogue.sql.executemany("INSERT OR IGNORE INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
