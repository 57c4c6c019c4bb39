"""Comparing a catalogue with its folder of photos. The listing lives in SQLite, so memory does not grow with it."""

import logging
import zlib
from collections.abc import Iterator
from pathlib import Path

from ..data.folders import walk_photos
from . import storage
from .catalogue import Catalogue, Entry, from_key, to_key
from .encoder import chunks, file_digest
from .writer import Summary

_log = logging.getLogger("attn_vlad")
_MISSING = "in_folder AND file NOT IN (SELECT file FROM found) AND file NOT IN (SELECT file FROM unreachable)"
_TABLES = {
    "found": "file BLOB PRIMARY KEY, bytes, modified, shuffled",
    "unreachable": "file BLOB PRIMARY KEY",
    "todo": "file, bytes, modified",
}


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}")
    if next(walk_photos(folder, lambda *_: None), None) is None:
        raise FileNotFoundError(f"there are no photos in {folder}; if it is on a drive, is that mounted?")


def plan(catalogue: Catalogue, folder: Path, summary: Summary, prune: bool) -> int:
    """Follow renamed files, drop deleted ones, and return how many photos `pending` will give."""
    _scan(catalogue, folder, summary)
    with catalogue.transaction(write=True):
        known = catalogue.one("SELECT count(*) FROM photos WHERE in_folder")
        _follow_moves(catalogue, folder, summary)
        missing = catalogue.one(f"SELECT count(*) FROM photos WHERE {_MISSING}")
        previous = storage.photo_folder(catalogue)
        if known and previous != folder:
            same = catalogue.one("SELECT count(*) FROM photos JOIN found USING (file, bytes, modified) WHERE in_folder")
            if 2 * same < known:
                raise ValueError(
                    f"this index is of {previous}, and {folder} holds other photos; index a folder that holds both, "
                    "or build a new index elsewhere"
                )
        storage.record_folder(catalogue, folder)
        if not prune and missing and (missing == known or missing > max(20, known / 2)):
            summary.missing = missing
            _log.warning(
                "kept %d photos whose files are gone, in case a drive is not mounted; prune to drop them", missing
            )
        else:
            summary.removed = catalogue.delete(_MISSING)
        # Shuffled, so that the first photos are a fair sample for the vocabulary.
        return catalogue.sql.execute(
            "INSERT INTO todo SELECT found.file, found.bytes, found.modified FROM found "
            "LEFT JOIN photos ON photos.id = found.file "
            "WHERE photos.row IS NULL OR in_folder AND (photos.bytes != found.bytes OR photos.modified != found.modified) "
            "ORDER BY shuffled, found.file"
        ).rowcount


def pending(catalogue: Catalogue, folder: Path) -> Iterator[tuple[Entry, Path]]:
    """The new and changed photos that `plan` found."""
    done = 0
    while True:
        with catalogue.transaction():
            page = catalogue.sql.execute(
                "SELECT * FROM todo WHERE rowid > ? ORDER BY rowid LIMIT 1024", (done,)
            ).fetchall()
        if not page:
            return
        done += len(page)
        for key, size, modified in page:
            yield Entry(name := from_key(key), name, True, size, modified), folder / name


def _scan(catalogue: Catalogue, folder: Path, summary: Summary) -> None:
    with catalogue.transaction():
        for name, columns in _TABLES.items():
            catalogue.sql.execute(f"DROP TABLE IF EXISTS temp.{name}")
            catalogue.sql.execute(f"CREATE TEMP TABLE {name} ({columns})")

    def keep_entries_below(name: str, error: OSError) -> None:
        summary.skip(f"{folder / name}: {error.strerror}")
        exact, below = to_key(name), to_key(f"{name.rstrip('/')}/".lstrip("/"))
        with catalogue.transaction():
            catalogue.sql.execute(
                "INSERT OR IGNORE INTO unreachable SELECT file FROM photos "
                "WHERE in_folder AND (id = ?1 OR id >= ?2 AND id < CAST(?2 || x'ff' AS BLOB))",
                (exact, below),
            )

    for chunk in chunks(walk_photos(folder, keep_entries_below), 4096):
        rows = [(key := to_key(name), status.st_size, status.st_mtime_ns, zlib.crc32(key)) for name, status in chunk]  # type: ignore[arg-type]
        with catalogue.transaction():
            catalogue.sql.executemany("INSERT INTO found VALUES (?, ?, ?, ?)", rows)


def _follow_moves(catalogue: Catalogue, folder: Path, summary: Summary) -> None:
    """Recognise by content the files that were renamed, or copied without their dates."""
    sql = catalogue.sql
    sql.execute("DROP TABLE IF EXISTS temp.unmatched")
    sql.execute(
        "CREATE TEMP TABLE unmatched AS SELECT row, file, bytes, digest FROM photos WHERE in_folder AND NOT EXISTS "
        "(SELECT 1 FROM found WHERE (found.file, found.bytes, found.modified) = (photos.file, photos.bytes, photos.modified))"
    )
    sql.execute("CREATE INDEX temp.unmatched_by_content ON unmatched (digest, file)")
    candidates = sql.execute(
        "SELECT file, modified FROM found WHERE bytes IN (SELECT bytes FROM unmatched) AND NOT EXISTS "
        "(SELECT 1 FROM photos WHERE (photos.id, photos.bytes, photos.modified) = (found.file, found.bytes, found.modified))"
    )
    for key, modified in candidates:
        try:
            digest = file_digest(folder / from_key(key))
        except OSError:
            continue  # Describing it will report the fault.
        if catalogue.one("SELECT 1 FROM photos WHERE id = ?", key):
            row = catalogue.one("SELECT row FROM unmatched WHERE digest = ? AND file = ?", digest, key)
        else:
            row = catalogue.one(
                "SELECT row FROM unmatched WHERE digest = ? AND file NOT IN (SELECT file FROM found)", digest
            )
        if row is not None:
            sql.execute("UPDATE photos SET id = ?1, file = ?1, modified = ?2 WHERE row = ?3", (key, modified, row))
            sql.execute("DELETE FROM unmatched WHERE digest = ? AND row = ?", (digest, row))
            summary.moved += 1
