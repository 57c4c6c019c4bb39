"""The index's SQLite file: every photo's entry, descriptor and patches. docs/formats.md describes it."""

import json
import logging
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..describing.encoder import Encoded

Id = str | int

VERSION = 2
_APPLICATION_ID = int.from_bytes(b"VLAD")
_PATIENCE = 600  # Seconds to wait for another process's transaction.
_INDEXES = (
    "CREATE INDEX photos_by_file ON photos (file)",
    "CREATE INDEX photos_by_status ON photos (modified, bytes, inode)",
)
_SCHEMA = f"""
PRAGMA auto_vacuum = FULL;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE settings (key TEXT PRIMARY KEY, value);
CREATE TABLE photos (
    row INTEGER PRIMARY KEY AUTOINCREMENT, id UNIQUE NOT NULL, file BLOB, in_folder INTEGER NOT NULL,
    bytes INTEGER, modified INTEGER, digest BLOB, width INTEGER NOT NULL, height INTEGER NOT NULL, metadata TEXT,
    named INTEGER NOT NULL DEFAULT 1, changed INTEGER, inode INTEGER
);
CREATE TABLE descriptors (row INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE patches (row INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, data BLOB NOT NULL);
{";".join(_INDEXES)};
"""
_FROM_VERSION_1 = (
    "ALTER TABLE photos ADD COLUMN named INTEGER NOT NULL DEFAULT 1",
    "ALTER TABLE photos ADD COLUMN changed INTEGER",
    "ALTER TABLE photos ADD COLUMN inode INTEGER",
    "UPDATE photos SET named = 0 WHERE id = file",
    *_INDEXES,
    "PRAGMA user_version = 2",
)
_SYSTEM_FAULTS = {
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk is full or failing",
    sqlite3.SQLITE_READONLY: "it is read-only",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened, or its disk is full",
    sqlite3.SQLITE_BUSY: "another process has kept it busy for too long",
}


class UnusableIndexError(ValueError):
    """The path holds no index, a damaged one, or one that is busy or too new."""


class Entry(NamedTuple):
    """What is known of a photo beside its pixels."""

    id: Id
    file: str | None = None
    """Relative to the index's folder of photos if `in_folder`, else absolute. None for a frame."""
    in_folder: bool = False
    metadata: str | None = None
    """JSON."""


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


class Catalogue:
    """One connection. Use it inside `transaction` only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._explained():
            # Not as a URI, which cannot name a Windows network drive.
            self.sql = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
            self.sql.execute("PRAGMA foreign_keys = ON")
        with self.transaction():
            if self.one("PRAGMA application_id") != _APPLICATION_ID:
                raise self.damaged("its catalogue was not written by attn_vlad")
            if (version := self.version()) > VERSION:
                raise UnusableIndexError(
                    f"the index {path.parent} has format version {version}, newer than {VERSION}: upgrade attn_vlad"
                )

    @staticmethod
    def create(path: Path, settings: dict[str, Any]) -> None:
        """`path` is a temporary name, so it needs no journal."""
        path.unlink(missing_ok=True)
        try:
            with closing(sqlite3.connect(path)) as sql, sql:
                sql.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")
                sql.executemany("INSERT INTO settings VALUES (?, ?)", settings.items())
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot write to {path.parent}: {error}") from error

    def version(self) -> int:
        return self.one("PRAGMA user_version")

    def upgrade_from_version_1(self, config: str) -> None:
        with self.transaction(write=True):
            for statement in _FROM_VERSION_1:
                self.sql.execute(statement)
            self.set(config=config)

    def release_space(self) -> None:
        """A catalogue that began as version 1 shrinks by itself only once it has been rewritten."""
        if self.one("PRAGMA auto_vacuum") or 10 * self.one("PRAGMA freelist_count") < self.one("PRAGMA page_count"):
            return
        log = logging.getLogger("attn_vlad")
        log.warning("rewriting the index once, so that removed photos free their disk space")
        try:
            with self._lock, self._explained():
                self.sql.executescript("PRAGMA auto_vacuum = FULL; VACUUM")
        except OSError:
            log.warning("the index keeps its size for now: rewriting it needs twice its size on the disk")

    @contextmanager
    def impatient(self) -> Iterator[None]:
        """For writes that are not worth waiting for."""
        with self._lock:
            self.sql.execute("PRAGMA busy_timeout = 1000")
            try:
                yield
            finally:
                self.sql.execute(f"PRAGMA busy_timeout = {1000 * _PATIENCE}")

    @contextmanager
    def transaction(self, write: bool = False) -> Iterator[None]:
        """One consistent view. Writes take effect together or not at all."""
        with self._lock, self._explained():
            if self.sql.in_transaction:
                yield
                return
            self.sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with self.sql:
                yield

    def damaged(self, reason: object) -> UnusableIndexError:
        return UnusableIndexError(f"the index {self.path.parent} is damaged ({reason}); restore it, or build a new one")

    def one(self, query: str, *values: Any) -> Any:
        """The first value of a query's result, or None."""
        with self.transaction():
            found = self.sql.execute(query, values).fetchone()
        return None if found is None else found[0]

    def all(self, query: str, *values: Any) -> list[Any]:
        with self.transaction():
            return self.sql.execute(query, values).fetchall()

    def temporary(self, definition: str, indexed_by: str | None = None) -> None:
        """Make a temporary table afresh."""
        name = definition.split()[0]
        self.one(f"DROP TABLE IF EXISTS temp.{name}")
        self.one(f"CREATE TEMP TABLE {definition}")
        if indexed_by:
            self.one(f"CREATE INDEX temp.{name}_index ON {name} ({indexed_by})")

    def pages(self, table: str) -> Iterator[list[Any]]:
        """A temporary table's rows, without a transaction held in between."""
        for start in range(0, self.one(f"SELECT count(*) FROM {table}"), 256):
            yield self.all(f"SELECT * FROM {table} WHERE rowid > ? LIMIT 256", start)

    def setting(self, key: str) -> Any:
        return self.one("SELECT value FROM settings WHERE key = ?", key)

    def set(self, **settings: Any) -> None:
        self.sql.executemany("INSERT OR REPLACE INTO settings VALUES (?, ?)", settings.items())

    def count(self) -> int:
        return self.setting("count")

    def row_of(self, id: Id) -> int | None:
        return self.one("SELECT row FROM photos WHERE id = ?", to_key(id))

    def rows(self, after: int = 0, limit: int = -1) -> list[int]:
        return [
            row
            for (row,) in self.sql.execute("SELECT row FROM photos WHERE row > ? ORDER BY row LIMIT ?", (after, limit))
        ]

    def entry(self, row: int) -> Entry:
        query = "SELECT id, file, in_folder, metadata FROM photos WHERE row = ?"
        return Entry(*map(from_key, self.sql.execute(query, (row,)).fetchone()))

    def original_size(self, row: int) -> tuple[int, int]:
        return self.sql.execute("SELECT width, height FROM photos WHERE row = ?", (row,)).fetchone()

    def put(self, entry: Entry, named: bool, status: Status | None, photo: Encoded) -> int:
        """Add a photo whose id is free, and return its row. A row's number is never used again."""
        row = self.sql.execute(
            "INSERT INTO photos (id, file, in_folder, metadata, named, digest, width, height, bytes, modified, "
            "changed, inode) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                to_key(entry.id),
                to_key(entry.file),
                entry.in_folder,
                entry.metadata,
                named,
                photo.digest,
                *photo.original_size,
                *(status or [None] * 4),
            ),
        ).lastrowid
        assert row is not None
        self.put_descriptor(row, photo.descriptor)
        self.sql.execute("INSERT INTO patches VALUES (?, ?)", (row, _seal(photo.patches)))
        self.set(count=self.count() + 1)
        return row

    def delete(self, condition: str, *values: Any) -> int:
        deleted = self.sql.execute(f"DELETE FROM photos WHERE {condition}", values).rowcount
        if deleted:
            self.set(count=self.count() - deleted)
        return deleted

    def put_descriptor(self, row: int, descriptor: Tensor) -> None:
        values = descriptor.numpy()
        step = max(abs(values).max() / 127, 1e-30)
        data = np.array(step, "<f4").tobytes() + (values / step).round().astype(np.int8).tobytes()
        self.sql.execute("INSERT OR REPLACE INTO descriptors VALUES (?, ?)", (row, _seal(data)))

    def descriptors(self, rows: Sequence[int]) -> Tensor:
        """[len(rows), size] in float32."""
        result = np.empty((len(rows), self.setting("descriptor_size")), np.float32)
        for target, row in zip(result, rows, strict=True):
            data = self._blob("descriptors", row)
            np.multiply(np.frombuffer(data, np.int8, offset=4), np.frombuffer(data, "<f4", 1), out=target)
        return torch.from_numpy(result)

    def patches(self, row: int) -> bytes:
        return self._blob("patches", row)

    def put_vocabulary(self, vocabulary: bytes) -> None:
        generation = self.setting("generation") + 1
        self.set(vocabulary=_seal(vocabulary), fitted_on=self.count(), generation=generation, caches=None)

    def vocabulary(self) -> bytes | None:
        """The weights that this index fitted, if any."""
        with self.transaction():
            return self._unseal(self.setting("vocabulary"), "its vocabulary") if self.setting("fitted_on") else None

    def existing(self, rows: Iterable[int]) -> list[int]:
        query = "SELECT row FROM photos WHERE row IN (SELECT value FROM json_each(?))"
        return [row for (row,) in self.sql.execute(query, (json.dumps(list(rows)),))]

    def _blob(self, table: str, row: int) -> bytes:
        found = self.sql.execute(f"SELECT data FROM {table} WHERE row = ?", (row,)).fetchone()
        return self._unseal(found and found[0], f"row {row} of its {table}")

    def _unseal(self, data: object, subject: str) -> bytes:
        if not isinstance(data, bytes) or _seal(data[:-4])[-4:] != data[-4:]:
            raise self.damaged(f"{subject} fails its checksum")
        return data[:-4]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.ProgrammingError:
            raise
        except sqlite3.DatabaseError as error:
            if fault := _SYSTEM_FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
                raise OSError(f"cannot use the index {self.path.parent}: {fault}. What it held is safe") from error
            raise self.damaged(error) from error


def _seal(data: bytes) -> bytes:
    """SQLite checks its own structure, but not the content of a blob."""
    return data + zlib.crc32(data).to_bytes(4, "little")
