"""Comparing a catalogue with its folder of photos. The listing lives in SQLite, so memory does not grow with it."""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data.folders import walk_photos
from . import storage
from .catalogue import Catalogue, Entry, from_key, to_key
from .encoder import chunks, file_digest
from .writer import Summary

# Fewer photos than this that vanish together were more likely deleted than unmounted.
_MANY = 20
_MISSING = "in_folder AND file NOT IN (SELECT file FROM found) AND file NOT IN (SELECT file FROM unreachable)"
_UNCHANGED = "(photos.id, photos.bytes, photos.modified) = (found.file, found.bytes, found.modified)"


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}")
    if next(walk_photos(folder, lambda *_: None), None) is None:
        raise FileNotFoundError(f"there are no photos in {folder}; if it is on a drive, is that mounted?")


def plan(catalogue: Catalogue, folder: Path, summary: Summary, prune: bool) -> int:
    """Follow renamed files, drop deleted ones, and return how many photos `pending` will give."""
    _scan(catalogue, folder, summary)
    previous = storage.photo_folder(catalogue)
    if previous is not None and previous != folder:
        _check_move(catalogue, previous, folder, prune)
    with catalogue.transaction(write=True):
        storage.record_folder(catalogue, folder)
    _follow_moves(catalogue, folder, summary)
    with catalogue.transaction(write=True):
        missing = catalogue.one(f"SELECT count(*) FROM photos WHERE {_MISSING}")
        doubtful = previous != folder or catalogue.setting("holding")
        if missing and not prune and (doubtful or _looks_unmounted(catalogue, folder, missing)):
            summary.missing = missing
            logging.getLogger("attn_vlad").warning(
                "kept %d photos whose files are gone, in case a drive is not mounted; prune to drop them", missing
            )
        else:
            summary.removed = catalogue.delete(_MISSING)
        catalogue.set(holding=summary.missing > 0)
    # Shuffled, so that the first photos are a fair sample for the vocabulary.
    _table(
        catalogue,
        "todo AS SELECT found.file, found.bytes, found.modified FROM found LEFT JOIN photos ON photos.id = found.file "
        f"WHERE photos.row IS NULL OR in_folder AND NOT {_UNCHANGED} ORDER BY shuffled, found.file",
    )
    return catalogue.one("SELECT count(*) FROM todo")


def pending(catalogue: Catalogue, folder: Path) -> Iterator[tuple[Entry, Path]]:
    """The new and changed photos that `plan` found."""
    for page in _pages(catalogue, "todo"):
        for key, size, modified in page:
            yield Entry(name := from_key(key), name, True, size, modified), folder / name


def _scan(catalogue: Catalogue, folder: Path, summary: Summary) -> None:
    _table(catalogue, "found (file BLOB PRIMARY KEY, bytes INTEGER, modified INTEGER, shuffled INTEGER)", "bytes")
    _table(catalogue, "unreachable (file BLOB PRIMARY KEY)")

    def keep_entries_below(name: str, error: OSError) -> None:
        summary.skip(f"{folder / name}: {error.strerror}")
        catalogue.one(
            "INSERT OR IGNORE INTO unreachable SELECT file FROM photos "
            "WHERE in_folder AND (id = ?1 OR id >= ?2 AND id < CAST(?2 || x'ff' AS BLOB))",
            to_key(name),
            to_key(f"{name.rstrip('/')}/".lstrip("/")),
        )

    for chunk in chunks(walk_photos(folder, keep_entries_below), 4096):
        rows = [(to_key(name), s.st_size, s.st_mtime_ns, zlib.crc32(ascii(name).encode())) for name, s in chunk]
        with catalogue.transaction():
            catalogue.sql.executemany("INSERT INTO found VALUES (?, ?, ?, ?)", rows)


def _check_move(catalogue: Catalogue, previous: Path, folder: Path, prune: bool) -> None:
    """Refuse a new folder unless it is the indexed one, moved or copied."""
    if not _holds_the_same_photos(catalogue, folder):
        raise ValueError(
            f"this index is of {previous}, and {folder} holds other photos; index a folder that holds both, "
            "or build a new index elsewhere"
        )
    lacking = catalogue.one("SELECT count(*) FROM photos WHERE in_folder AND bytes NOT IN (SELECT bytes FROM found)")
    if lacking and previous.is_dir() and not prune:
        raise ValueError(f"this index is of {previous}, and {folder} lacks {lacking} of its photos; prune to drop them")


def _holds_the_same_photos(catalogue: Catalogue, folder: Path) -> bool:
    """Whether half of a sample of the indexed photos are in `folder`, under any name."""
    alike = "SELECT file FROM found WHERE bytes = ? ORDER BY file != ? LIMIT 8"
    with catalogue.transaction():
        sample = catalogue.sql.execute("SELECT file, bytes, digest FROM photos WHERE in_folder LIMIT 50").fetchall()
        candidates = [(digest, catalogue.sql.execute(alike, (size, key)).fetchall()) for key, size, digest in sample]
    present = sum(any(_digest(folder, key) == digest for (key,) in keys) for digest, keys in candidates)
    return 2 * present >= len(sample)


def _looks_unmounted(catalogue: Catalogue, folder: Path, missing: int) -> bool:
    known = catalogue.one("SELECT count(*) FROM photos WHERE in_folder")
    if missing == known or missing > max(_MANY, known / 2):
        return True
    # A mount point stays behind as an empty folder.
    is_empty: dict[Path, bool] = {}
    count = 0
    for (key,) in catalogue.sql.execute(f"SELECT file FROM photos WHERE {_MISSING}"):
        if (parent := (folder / from_key(key)).parent) not in is_empty:
            nearest = next(above for above in (parent, *parent.parents) if above.is_dir())
            is_empty[parent] = not any(nearest.iterdir())
        count += is_empty[parent]
    return count > _MANY


def _follow_moves(catalogue: Catalogue, folder: Path, summary: Summary) -> None:
    """Recognise by content the files that were renamed, or copied without their dates."""
    _table(
        catalogue,
        "unmatched AS SELECT row, file, bytes, digest FROM photos "
        f"WHERE in_folder AND NOT EXISTS (SELECT 1 FROM found WHERE {_UNCHANGED})",
        "digest",
    )
    _table(
        catalogue,
        "suspects AS SELECT file, modified FROM found "
        f"WHERE bytes IN (SELECT bytes FROM unmatched) AND NOT EXISTS (SELECT 1 FROM photos WHERE {_UNCHANGED})",
    )
    same = "SELECT row FROM unmatched WHERE digest = ? AND"
    for page in _pages(catalogue, "suspects"):
        digests = [_digest(folder, key) for key, _ in page]
        with catalogue.transaction(write=True):
            for (key, modified), digest in zip(page, digests, strict=True):
                if catalogue.row_of(from_key(key)) is None:
                    row = catalogue.one(f"{same} file NOT IN (SELECT file FROM found)", digest)
                else:
                    row = catalogue.one(f"{same} file = ?", digest, key)
                if row is not None:
                    catalogue.one(
                        "UPDATE photos SET id = ?1, file = ?1, modified = ?2 WHERE row = ?3", key, modified, row
                    )
                    catalogue.one("DELETE FROM unmatched WHERE digest = ? AND row = ?", digest, row)
                    summary.moved += 1


def _digest(folder: Path, key: bytes) -> bytes | None:
    try:
        return file_digest(folder / from_key(key))
    except OSError:
        return None  # Describing the file will report the fault.


def _table(catalogue: Catalogue, definition: str, indexed_by: str | None = None) -> None:
    """Make a temporary table afresh."""
    name = definition.split()[0]
    catalogue.one(f"DROP TABLE IF EXISTS temp.{name}")
    catalogue.one(f"CREATE TEMP TABLE {definition}")
    if indexed_by:
        catalogue.one(f"CREATE INDEX temp.{name}_index ON {name} ({indexed_by})")


def _pages(catalogue: Catalogue, table: str) -> Iterator[list[Any]]:
    """A temporary table's rows, without a transaction held in between."""
    for start in range(0, catalogue.one(f"SELECT count(*) FROM {table}"), 256):
        with catalogue.transaction():
            page = catalogue.sql.execute(f"SELECT * FROM {table} WHERE rowid > ? LIMIT 256", (start,)).fetchall()
        yield page
