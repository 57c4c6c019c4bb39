"""The photos that a `Listing` does not show unchanged, and the files to which they have moved."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from .listing import UNCHANGED, Listing
from .records import from_key
from .schema import IS_PRECIOUS

_STAYS = "row NOT IN (SELECT row FROM moves)"


class File(NamedTuple):
    """As it was indexed, or as it is now."""

    key: bytes
    digest: bytes
    modified: int
    inode: int | None


class Moves:
    """Call `read_suspects`, `add` each move, and then in one transaction `settle` and `finish`."""

    def __init__(self, listing: Listing) -> None:
        self._catalogue = catalogue = listing.catalogue
        self._complete_statuses()
        # Photos in one file move together, and those that have lost theirs each alone.
        catalogue.temporary(
            "unmatched AS SELECT row, coalesce(file, row) AS file, digest, bytes, modified, inode FROM photos "
            f"WHERE digest IS NOT NULL AND NOT EXISTS (SELECT 1 FROM found WHERE {UNCHANGED})",
            "digest, file",
        )
        catalogue.temporary(
            "suspects AS SELECT file, modified, inode FROM found WHERE bytes IN (SELECT bytes FROM unmatched) "
            f"AND (file IN (SELECT file FROM unmatched) OR NOT EXISTS (SELECT 1 FROM photos WHERE {UNCHANGED}))"
        )
        catalogue.temporary("contents (file BLOB PRIMARY KEY, digest BLOB, modified INTEGER, inode INTEGER)", "digest")
        catalogue.temporary("moves (row INTEGER PRIMARY KEY, file BLOB, digest BLOB)")

    def count_suspects(self) -> int:
        """The new and changed files that have an unmatched photo's size."""
        return self._catalogue.one("SELECT count(*) FROM suspects")

    def read_suspects(self, digest_of: Callable[[str], bytes | None]) -> None:
        insert = "INSERT INTO contents SELECT ?1, ?2, ?3, ?4 WHERE EXISTS (SELECT 1 FROM unmatched WHERE digest = ?2)"
        for page in self._catalogue.pages("suspects"):
            files = [(key, digest_of(from_key(key)), modified, inode) for key, modified, inode in page]
            self._catalogue.many(insert, files)

    def alike(self) -> Iterator[tuple[list[File], list[File]]]:
        """For each content, the unmatched files that had it and the files that have it now. Inside a transaction."""
        query = "SELECT file, digest, modified, inode FROM {} WHERE digest = ? GROUP BY file ORDER BY file"
        for (digest,) in self._catalogue.sql.execute("SELECT DISTINCT digest FROM contents"):
            olds, news = (self._catalogue.all(query.format(table), digest) for table in ("unmatched", "contents"))
            yield list(map(File._make, olds)), list(map(File._make, news))

    def is_indexed(self, file: File) -> bool:
        return bool(self._catalogue.one("SELECT 1 FROM photos WHERE file = ?", file.key))

    def inode_if_edited(self, file: File) -> int | None:
        """None unless the file is still there, with content that the index has never seen."""
        query = "SELECT inode FROM found WHERE file = ?1 AND NOT EXISTS (SELECT 1 FROM contents WHERE file = ?1)"
        return self._catalogue.one(query, file.key)

    def add(self, old: File, new: File) -> None:
        query = "INSERT INTO moves SELECT row, ?, digest FROM unmatched WHERE digest = ? AND file = ?"
        self._catalogue.one(query, new.key, old.digest, old.key)

    def settle(self) -> tuple[int, int]:
        """Decide what each move displaces. Returns how many photos move, and how many it deleted."""
        catalogue = self._catalogue
        targets = "file IN (SELECT file FROM moves)"
        # A plain backup that is moved over its identical original leaves that photo as it is.
        catalogue.one(
            f"DELETE FROM moves WHERE (SELECT NOT {IS_PRECIOUS} FROM photos WHERE row = moves.row) "
            f"AND (file, digest) IN (SELECT file, digest FROM photos WHERE {targets} AND {IS_PRECIOUS} AND {_STAYS})"
        )
        catalogue.temporary(
            f"overwritten AS SELECT row, file FROM photos WHERE {targets} AND {_STAYS} "
            "AND row IN (SELECT row FROM unmatched)"
        )
        deleted = catalogue.delete_where(f"row IN (SELECT row FROM overwritten) AND NOT {IS_PRECIOUS}")
        catalogue.one("DELETE FROM overwritten WHERE row NOT IN (SELECT row FROM photos)")
        catalogue.temporary(
            "renamed AS SELECT row, moves.file FROM moves JOIN photos USING (row) WHERE moves.file IS NOT photos.file"
        )
        moved = catalogue.one(
            "SELECT count(*) FROM moves JOIN found USING (file) JOIN photos USING (row) "
            "WHERE (found.file, found.modified) IS NOT (photos.file, photos.modified)"
        )
        return moved, deleted

    def renamed(self) -> Iterator[tuple[int, str]]:
        """Rows and their new files."""
        return self._rows_and_files("renamed")

    def overwritten(self) -> Iterator[tuple[int, str]]:
        """Rows and the files that they have lost."""
        return self._rows_and_files("overwritten")

    def finish(self) -> None:
        """Give the photos that moved the status of their new files."""
        self._catalogue.one(
            "UPDATE photos SET (modified, changed, inode) = (SELECT modified, changed, inode FROM found "
            "WHERE found.file = photos.file) WHERE row IN (SELECT row FROM moves)"
        )

    def _rows_and_files(self, table: str) -> Iterator[tuple[int, str]]:
        return ((row, from_key(key)) for row, key in self._catalogue.sql.execute(f"SELECT row, file FROM {table}"))

    def _complete_statuses(self) -> None:
        """Version 1 stored sizes and dates only. Where those identify a file, it need not be read again."""
        same = (
            "FROM found WHERE (found.file, found.bytes, found.modified) = (photos.file, photos.bytes, photos.modified)"
        )
        with self._catalogue.transaction(write=True):
            self._catalogue.one(
                f"UPDATE photos SET (changed, inode) = (SELECT changed, inode {same}) "
                f"WHERE changed IS NULL AND EXISTS (SELECT 1 {same}) AND NOT EXISTS (SELECT 1 FROM photos AS other "
                "WHERE other.modified = photos.modified AND other.bytes = photos.bytes AND other.file != photos.file)"
            )
