"""The frames of a video that the index reads as a whole. They are photos that share a file, and move with it."""

from .photos import Catalogue
from .records import Status, to_key

# Not the frames that the user took from the video and added one by one.
_FRAMES = "file = ? AND digest IS NOT NULL"


class VideoRows:
    def __init__(self, catalogue: Catalogue, file: str) -> None:
        self._catalogue, self._key = catalogue, to_key(file)

    def rate(self) -> float | None:
        """The frames per second at which it was last read."""
        return self._catalogue.one(f"SELECT fps FROM photos WHERE {_FRAMES} AND fps IS NOT NULL", self._key)

    def is_complete(self, status: Status, fps: float) -> bool:
        query = f"SELECT 1 FROM photos WHERE {_FRAMES} AND complete AND (bytes, modified, changed, fps) = (?, ?, ?, ?)"
        return bool(self._catalogue.one(query, self._key, status.bytes, status.modified, status.changed, fps))

    def times(self, digest: bytes) -> set[float]:
        """Of the frames that are stored from this content."""
        query = "SELECT time FROM photos WHERE file = ? AND digest = ?"
        return {time for (time,) in self._catalogue.all(query, self._key, digest)}

    def metadata(self, digest: bytes | None) -> str | None:
        """What its frames share; with a `digest`, only those of that content."""
        query = f"SELECT metadata FROM photos WHERE {_FRAMES} AND digest = coalesce(?, digest) ORDER BY row DESC"
        return self._catalogue.one(f"{query} LIMIT 1", self._key, digest)

    def begin(self, fps: float) -> None:
        with self._catalogue.transaction(write=True):
            self._catalogue.one(f"UPDATE photos SET fps = ?, complete = 0 WHERE {_FRAMES}", fps, self._key)

    def finish(self, status: Status, digest: bytes, fps: float, times: set[float]) -> int:
        """Keep the frames of this content at these `times` alone, and return how many others there were."""
        catalogue = self._catalogue
        with catalogue.transaction(write=True):
            frames = catalogue.all(f"SELECT row, digest, time FROM photos WHERE {_FRAMES} AND NOT named", self._key)
            stale = [row for row, content, time in frames if content != digest or time not in times]
            for row in stale:
                catalogue.delete(row)
            columns = "(bytes, modified, changed, inode, fps, complete)"
            catalogue.one(f"UPDATE photos SET {columns} = (?, ?, ?, ?, ?, 1) WHERE {_FRAMES}", *status, fps, self._key)
        return len(stale)

    def set_metadata(self, metadata: str) -> None:
        with self._catalogue.transaction(write=True):
            self._catalogue.one(f"UPDATE photos SET metadata = ? WHERE {_FRAMES}", metadata, self._key)
