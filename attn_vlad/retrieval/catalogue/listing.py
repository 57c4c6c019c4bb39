"""The files as they are now, beside the photos. They are in temporary tables, so memory does not grow with them."""

from collections.abc import Iterable, Iterator

from .photos import Catalogue
from .records import Id, Status, from_key, to_key

UNCHANGED = (
    "(photos.file, photos.bytes, photos.modified, photos.changed) = "
    "(found.file, found.bytes, found.modified, found.changed)"
)
_MISSING = (
    "in_folder AND (file IS NULL OR file NOT IN (SELECT file FROM found) "
    "AND file NOT IN (SELECT file FROM unreachable))"
)
_STATUS = "found.bytes, found.modified, found.changed, found.inode"


class Listing:
    """It starts empty, and lasts until the catalogue's next one."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        catalogue.temporary(
            "found (file BLOB PRIMARY KEY, bytes INTEGER, modified INTEGER, changed INTEGER, inode INTEGER, "
            "in_folder INTEGER, is_video INTEGER)",
            "bytes, changed",
        )
        catalogue.temporary("unreachable (file BLOB PRIMARY KEY)")

    def insert(self, files: Iterable[tuple[str, Status, bool, bool]]) -> None:
        """Each file's name and status, whether it is in the folder, and whether it is a video."""
        rows = [(to_key(name), *status, in_folder, is_video) for name, status, in_folder, is_video in files]
        self.catalogue.many("INSERT OR IGNORE INTO found VALUES (?, ?, ?, ?, ?, ?, ?)", rows)

    def discard(self, name: str) -> None:
        self.catalogue.one("DELETE FROM found WHERE file = ?", to_key(name))

    def mark_unreachable(self, name: str) -> None:
        """The photos at or below `name` do not count as missing."""
        self.catalogue.one(
            "INSERT OR IGNORE INTO unreachable SELECT file FROM photos "
            "WHERE in_folder AND (file = ?1 OR file >= ?2 AND file < CAST(?2 || x'ff' AS BLOB))",
            to_key(name),
            to_key(f"{name.rstrip('/')}/".lstrip("/")),
        )

    def __contains__(self, name: str) -> bool:
        return bool(self.catalogue.one("SELECT 1 FROM found WHERE file = ?", to_key(name)))

    def unlisted(self) -> Iterator[str]:
        """The files that the index has read and the listing lacks."""
        self.catalogue.temporary(
            "unlisted AS SELECT DISTINCT file FROM photos "
            "WHERE file IS NOT NULL AND digest IS NOT NULL AND file NOT IN (SELECT file FROM found)"
        )
        return (from_key(key) for page in self.catalogue.pages("unlisted") for (key,) in page)

    def outside(self) -> Iterator[list[tuple[str, Status]]]:
        """Page by page, the listed files that have no name in the folder."""
        self.catalogue.temporary(f"outside AS SELECT file, {_STATUS} FROM found WHERE NOT in_folder")
        for page in self.catalogue.pages("outside"):
            yield [(from_key(key), Status(*status)) for key, *status in page]

    def like(self, status: Status) -> list[str]:
        """Some files of the folder that may be links to a file of this status."""
        query = "SELECT file FROM found WHERE bytes = ? AND changed = ? AND in_folder LIMIT 64"
        return [from_key(key) for (key,) in self.catalogue.all(query, status.bytes, status.changed)]

    def of_size(self, size: int, first: str) -> list[str]:
        """Some files of the folder with this size, from the one named `first` on."""
        query = "SELECT file FROM found WHERE bytes = ? AND in_folder ORDER BY file != ? LIMIT 8"
        return [from_key(key) for (key,) in self.catalogue.all(query, size, to_key(first))]

    def count_lacking(self) -> int:
        """The folder's photos whose size no listed file has."""
        query = "SELECT count(*) FROM photos WHERE in_folder AND bytes NOT IN (SELECT bytes FROM found)"
        return self.catalogue.one(query)

    def count_missing(self) -> int:
        return self.catalogue.one(f"SELECT count(*) FROM photos WHERE {_MISSING}")

    def count_files(self) -> tuple[int, int]:
        """How many files of the folder the index knows, and how many of those are missing."""
        query = "SELECT count(DISTINCT coalesce(file, row)) FROM photos WHERE {}"
        return self.catalogue.one(query.format("in_folder")), self.catalogue.one(query.format(_MISSING))

    def missing_files(self) -> Iterator[tuple[str, int]]:
        """Each one's name, and how many photos it gave."""
        self.catalogue.temporary(
            f"missing AS SELECT file, count(*) FROM photos WHERE {_MISSING} AND file IS NOT NULL GROUP BY file"
        )
        return ((from_key(key), count) for page in self.catalogue.pages("missing") for key, count in page)

    def delete_missing(self) -> int:
        return self.catalogue.delete_where(_MISSING)

    def find_pending(self) -> int:
        """Note the folder's new and changed photos for `pending`, and return their number."""
        self.catalogue.temporary(
            f"pending AS SELECT CASE WHEN named THEN id END, found.file, metadata, {_STATUS} "
            "FROM found LEFT JOIN photos USING (file) WHERE found.in_folder AND NOT is_video "
            f"AND (photos.row IS NULL OR ({UNCHANGED}) IS NOT 1) ORDER BY found.file"
        )
        return self.catalogue.one("SELECT count(*) FROM pending")

    def pending(self) -> Iterator[tuple[Id | None, str, str | None, Status]]:
        """Each one's id if the user gave it one, its file, its metadata and its status."""
        for page in self.catalogue.pages("pending"):
            for id, key, metadata, *status in page:
                yield from_key(id), from_key(key), metadata, Status(*status)

    def videos(self) -> list[tuple[str, Status]]:
        """All of the folder's."""
        query = f"SELECT file, {_STATUS} FROM found WHERE in_folder AND is_video ORDER BY file"
        return [(from_key(key), Status(*status)) for key, *status in self.catalogue.all(query)]
