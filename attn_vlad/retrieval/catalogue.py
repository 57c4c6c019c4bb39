"""The index's SQLite file: every photo's entry, descriptor and patches. docs/formats.md describes it."""

import json
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Id = str | int

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"VLAD")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
CREATE TABLE settings (key TEXT PRIMARY KEY, value);
CREATE TABLE photos (
    row INTEGER PRIMARY KEY AUTOINCREMENT, id UNIQUE NOT NULL, file BLOB, in_folder INTEGER NOT NULL,
    bytes INTEGER, modified INTEGER, digest BLOB, width INTEGER NOT NULL, height INTEGER NOT NULL, metadata TEXT
);
CREATE TABLE descriptors (row INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, data BLOB NOT NULL);
CREATE TABLE patches (row INTEGER PRIMARY KEY REFERENCES photos ON DELETE CASCADE, data BLOB NOT NULL);
"""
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
    bytes: int | None = None
    modified: int | None = None
    metadata: str | None = None
    """JSON."""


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
            self.sql = sqlite3.connect(
                f"{path.absolute().as_uri()}?mode=rw",
                timeout=600,
                isolation_level=None,
                check_same_thread=False,
                uri=True,
            )
            self.sql.execute("PRAGMA foreign_keys = ON")
        with self.transaction():
            if self.one("PRAGMA application_id") != _APPLICATION_ID:
                raise self.damaged("its catalogue was not written by attn_vlad")
            if (version := self.one("PRAGMA user_version")) > VERSION:
                raise UnusableIndexError(
                    f"the index {path.parent} has format version {version}, newer than {VERSION}: upgrade attn_vlad"
                )

    @staticmethod
    def create(path: Path, settings: dict[str, Any]) -> None:
        memory = sqlite3.connect(":memory:")
        memory.executescript(_SCHEMA)
        with memory:
            memory.executemany("INSERT INTO settings VALUES (?, ?)", settings.items())
        path.write_bytes(memory.serialize())
        memory.close()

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
        query = "SELECT id, file, in_folder, bytes, modified, metadata FROM photos WHERE row = ?"
        return Entry(*map(from_key, self.sql.execute(query, (row,)).fetchone()))

    def original_size(self, row: int) -> tuple[int, int]:
        return self.sql.execute("SELECT width, height FROM photos WHERE row = ?", (row,)).fetchone()

    def put(self, entry: Entry, size: tuple[int, int], digest: bytes | None, descriptor: Tensor, patches: bytes) -> int:
        """Add a photo in the place of any with its id, and return its row. A row's number is never used again."""
        metadata = entry.metadata or self.one("SELECT metadata FROM photos WHERE id = ?", to_key(entry.id))
        self.delete("id = ?", to_key(entry.id))
        values = (
            to_key(entry.id),
            to_key(entry.file),
            entry.in_folder,
            entry.bytes,
            entry.modified,
            digest,
            *size,
            metadata,
        )
        row = self.sql.execute("INSERT INTO photos VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid
        assert row is not None
        self.put_descriptor(row, descriptor)
        self.sql.execute("INSERT INTO patches VALUES (?, ?)", (row, _seal(patches)))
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
