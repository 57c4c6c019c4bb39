"""The connection to the catalogue: transactions, settings, upgrades, and SQLite's errors in plain words."""

import logging
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from .schema import APPLICATION_ID, SCHEMA, STEPS_FROM, VERSION

_PATIENCE = 600  # Seconds to wait for another process's transaction.
# A chunk of photos that outgrows SQLite's cache is flushed early, and locks readers out from then on.
_CACHE_KIB = 16_384
_SYSTEM_FAULTS = {
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk is full or failing",
    sqlite3.SQLITE_READONLY: "it is read-only",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened, or its disk is full",
    sqlite3.SQLITE_BUSY: "another process has kept it busy for too long",
}


class UnusableIndexError(ValueError):
    """The path holds no index, a damaged one, or one that is busy or too new."""


class Database:
    """One connection. Threads take turns on it, a transaction each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        with self._explained():
            # Not as a URI, which cannot name a Windows network drive.
            self.sql = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None, check_same_thread=False)
            self.sql.execute("PRAGMA foreign_keys = ON")
        with self.transaction():
            if self.one("PRAGMA application_id") != APPLICATION_ID:
                raise self.damaged("its catalogue was not written by attn_vlad")
            if (version := self.version()) > VERSION:
                raise UnusableIndexError(
                    f"the index {path.parent} has format version {version}, newer than {VERSION}: upgrade attn_vlad"
                )
            self.sql.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")

    @staticmethod
    def create(path: Path, settings: dict[str, Any]) -> None:
        """`path` is a temporary name, so it needs no journal."""
        path.unlink(missing_ok=True)
        try:
            with closing(sqlite3.connect(path)) as sql, sql:
                sql.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {SCHEMA}")
                sql.executemany("INSERT INTO settings VALUES (?, ?)", settings.items())
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot write to {path.parent}: {error}") from error

    def version(self) -> int:
        return self.one("PRAGMA user_version")

    def upgrade(self, **settings: Any) -> None:
        """To the current version, in one transaction. `settings` are those that the older version lacks."""
        with self.transaction(write=True):
            for version in range(self.version(), VERSION):
                for statement in STEPS_FROM[version]:
                    self.sql.execute(statement)
            self.sql.execute(f"PRAGMA user_version = {VERSION}")
            self.set(**settings)

    def close(self) -> None:
        self.sql.close()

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
            # Ctrl-C may strike as BEGIN returns. Left open, that transaction would swallow all later writes.
            with self.sql:
                self.sql.execute("BEGIN IMMEDIATE" if write else "BEGIN")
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

    def many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.transaction():
            self.sql.executemany(statement, rows)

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
        self.many("INSERT OR REPLACE INTO settings VALUES (?, ?)", settings.items())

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
