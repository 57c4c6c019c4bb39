"""Every photo's entry, descriptor and patches."""

import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..describing.encoded import Encoded
from .database import Database
from .records import Entry, Id, Known, Status, from_key, to_key
from .schema import ENTRY_COLUMNS, IS_PRECIOUS

_AMONG = "IN (SELECT value FROM json_each(?))"


class Catalogue(Database):
    """A photo is addressed by its row. Rows only grow, and none is used twice."""

    def count(self) -> int:
        return self.setting("count")

    def keeps_patches(self) -> bool:
        return not self.setting("without_patches")

    # Finding photos.

    def rows(self, after: int = 0, limit: int = -1) -> list[int]:
        return self._column("SELECT row FROM photos WHERE row > ? ORDER BY row LIMIT ?", after, limit)

    def last_rows(self, count: int) -> list[int]:
        limit = min(int(count), 2**63 - 1)  # SQLite would take a NumPy integer for bytes.
        return self._column("SELECT row FROM photos ORDER BY row DESC LIMIT ?", limit)

    def existing(self, rows: Iterable[int]) -> list[int]:
        return self._column(f"SELECT row FROM photos WHERE row {_AMONG}", json.dumps(list(rows)))

    def row_of(self, id: Id) -> int | None:
        return self.one("SELECT row FROM photos WHERE id = ?", to_key(id))

    def rows_in(self, file: str) -> list[int]:
        return self._column("SELECT row FROM photos WHERE file = ?", to_key(file))

    def next_number(self) -> int:
        """The integer after the greatest that is an id."""
        greatest = self.one("SELECT max(id) FROM photos WHERE id < ''")
        return 0 if greatest is None else greatest + 1

    def with_id(self, id: Id) -> list[Known]:
        return self._known("id = ?", to_key(id))

    def read_from(self, file: str) -> list[Known]:
        """The photos that the index read from this file, newest first."""
        return self._known("file = ? AND digest IS NOT NULL", to_key(file))

    def read_at(self, file: str, time: float | None) -> list[Known]:
        """As `read_from`, but of a video only one frame."""
        return self._known("file = ? AND time IS ? AND digest IS NOT NULL", to_key(file), time)

    def examples(self, count: int) -> list[tuple[str, int, bytes]]:
        """The names, sizes and digests of some files of the indexed folder."""
        query = "SELECT DISTINCT file, bytes, digest FROM photos WHERE in_folder AND file IS NOT NULL LIMIT ?"
        return [(from_key(key), size, digest) for key, size, digest in self.all(query, count)]

    def has_stills_in_folder(self) -> bool:
        return bool(self.one("SELECT 1 FROM photos WHERE in_folder AND time IS NULL"))

    def has_changed(self, file: str, status: Status, even_if_named: bool) -> bool:
        query = (
            "SELECT 1 FROM photos WHERE file = ? AND digest IS NOT NULL "
            "AND (bytes, modified, changed) IS NOT (?, ?, ?) AND (? OR NOT named)"
        )
        return bool(self.one(query, to_key(file), status.bytes, status.modified, status.changed, even_if_named))

    def others_like(self, file: str, status: Status) -> list[tuple[str, int]]:
        """The names and ctimes of some files that, by its status, `file` may once have been."""
        query = (
            "SELECT DISTINCT file, changed FROM photos "
            "WHERE modified = ? AND bytes = ? AND inode IN (?, 0) AND file != ? LIMIT 8"
        )
        found = self.all(query, status.modified, status.bytes, status.inode, to_key(file))
        return [(from_key(key), changed) for key, changed in found]

    # Reading.

    def entries(self, rows: Sequence[int]) -> list[Entry]:
        with self.transaction():
            query = f"SELECT row, {ENTRY_COLUMNS[self.version()]} FROM photos WHERE row {_AMONG}"
            found = {row: Entry(*map(from_key, values)) for row, *values in self.all(query, json.dumps(list(rows)))}
        return [found[row] for row in rows]

    def original_size(self, row: int) -> tuple[int, int]:
        return self.all("SELECT width, height FROM photos WHERE row = ?", row)[0]

    def descriptors(self, rows: Sequence[int]) -> Tensor:
        """[len(rows), size] in float32."""
        result = np.empty((len(rows), self.setting("descriptor_size")), np.float32)
        with self.transaction():
            for target, row in zip(result, rows, strict=True):
                data = self._blob("descriptors", row)
                np.multiply(np.frombuffer(data, np.int8, offset=4), np.frombuffer(data, "<f4", 1), out=target)
        return torch.from_numpy(result)

    def patches(self, row: int) -> bytes:
        with self.transaction():
            return self._blob("patches", row)

    def vocabulary(self) -> bytes | None:
        """The weights that this index fitted, if any."""
        with self.transaction():
            return self._unseal(self.setting("vocabulary"), "its vocabulary") if self.setting("fitted_on") else None

    # Writing, inside a transaction for that.

    def put(self, entry: Entry, photo: Encoded, status: Status | None, digest: bytes | None, fps: float | None) -> int:
        """Add a photo whose id is free, and return its row."""
        row = self.sql.execute(
            "INSERT INTO photos (id, named, file, in_folder, metadata, time, fps, digest, width, height, bytes, "
            "modified, changed, inode) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *entry._replace(id=to_key(entry.id), file=to_key(entry.file)),  # type: ignore[arg-type]
                fps,
                digest,
                *photo.original_size,
                *(status or [None] * 4),
            ),
        ).lastrowid
        assert row is not None
        self.put_descriptor(row, photo.descriptor)
        if photo.patches is not None:
            self.sql.execute("INSERT INTO patches VALUES (?, ?)", (row, _seal(photo.patches)))
        self._add_to_count(1)
        return row

    def put_descriptor(self, row: int, descriptor: Tensor) -> None:
        values = descriptor.numpy()
        step = max(abs(values).max() / 127, 1e-30)
        data = np.array(step, "<f4").tobytes() + (values / step).round().astype(np.int8).tobytes()
        self.sql.execute("INSERT OR REPLACE INTO descriptors VALUES (?, ?)", (row, _seal(data)))

    def put_vocabulary(self, vocabulary: bytes, fitted_on: int) -> None:
        generation = self.setting("generation") + 1
        self.set(vocabulary=_seal(vocabulary), fitted_on=fitted_on, generation=generation, caches=None)

    def drop_patches(self) -> None:
        self.sql.execute("DELETE FROM patches")

    def delete(self, row: int) -> None:
        self.delete_where("row = ?", row)

    def delete_where(self, condition: str, *values: Any) -> int:
        deleted = self.sql.execute(f"DELETE FROM photos WHERE {condition}", values).rowcount
        self._add_to_count(-deleted)
        return deleted

    def mark_videos_incomplete(self, rows: Iterable[int]) -> None:
        """Those that have a frame among `rows`."""
        videos = f"SELECT file FROM photos WHERE row {_AMONG} AND complete"
        self.one(f"UPDATE photos SET complete = 0 WHERE file IN ({videos})", json.dumps(list(rows)))

    def detach(self, row: int) -> None:
        """Keep a photo whose file now holds another, like a frame from memory."""
        self.one("UPDATE photos SET file = NULL, in_folder = 0, named = 1 WHERE row = ?", row)

    def fix_id(self, row: int) -> None:
        """From now on, as if the user had given it."""
        self.one("UPDATE photos SET named = 1 WHERE row = ?", row)

    def set_file(self, row: int, file: str | None, in_folder: bool | None) -> None:
        """Call `set_id` before the transaction ends. Until then a fraction holds the id, so that photos can swap."""
        self.one(
            "UPDATE photos SET file = ?, in_folder = coalesce(?, in_folder), "
            "id = CASE WHEN named THEN id ELSE row + 0.5 END WHERE row = ?",
            to_key(file),
            in_folder,
            row,
        )

    def set_id(self, row: int, id: str) -> None:
        self.one("UPDATE photos SET id = ? WHERE row = ?", to_key(id), row)

    def _add_to_count(self, change: int) -> None:
        if change:
            self.sql.execute("UPDATE settings SET value = value + ? WHERE key = 'count'", (change,))

    def _column(self, query: str, *values: Any) -> list[Any]:
        return [value for (value,) in self.all(query, *values)]

    def _known(self, condition: str, *values: Any) -> list[Known]:
        columns = f"row, id, named, in_folder, digest, metadata, time, {IS_PRECIOUS}"
        found = self.all(f"SELECT {columns} FROM photos WHERE {condition} ORDER BY row DESC", *values)
        return [Known(row, from_key(id), *rest) for row, id, *rest in found]

    def _blob(self, table: str, row: int) -> bytes:
        found = self.sql.execute(f"SELECT data FROM {table} WHERE row = ?", (row,)).fetchone()
        return self._unseal(found and found[0], f"row {row} of its {table}")

    def _unseal(self, data: object, subject: str) -> bytes:
        if not isinstance(data, bytes) or _seal(data[:-4])[-4:] != data[-4:]:
            raise self.damaged(f"{subject} fails its checksum")
        return data[:-4]


def _seal(data: bytes) -> bytes:
    """SQLite checks its own structure, but not the content of a blob."""
    return data + zlib.crc32(data).to_bytes(4, "little")
