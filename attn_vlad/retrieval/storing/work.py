"""What is to be written: photos, and videos that are not yet stored whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...data.images import PhotoError
from ...data.videos import count_frames, video_frames
from ..catalogue import Catalogue
from ..catalogue.videos import VideoRows
from ..describing.encoded import Input
from ..describing.loading import file_digest
from .naming import Arrival, is_known
from .summary import Summary

type Arrivals = Iterable[tuple[Arrival, Input]]


class Video:
    """The frames of the file at `path`. Those that the index has are not described again."""

    def __init__(self, catalogue: Catalogue, arrival: Arrival, path: Path, fps: float) -> None:
        assert arrival.file is not None
        self._arrival, self._path, self._fps = arrival._replace(fps=fps), path, fps
        self.file, self._rows = arrival.file, VideoRows(catalogue, arrival.file)

    def is_due(self) -> bool:
        is_stored = self._arrival.status is not None and self._rows.is_complete(self._arrival.status, self._fps)
        return not is_stored or self._arrival.metadata is not None

    @cached_property
    def count(self) -> int:
        return count_frames(self._path, self._fps)

    def frames(self) -> Iterator[tuple[Arrival, Input]]:
        for frame in video_frames(self._path, self._fps):
            yield self._arrival._replace(time=frame.time), frame

    def write(self, store: Callable[[Arrivals], None], summary: Summary) -> None:
        """Hand the frames that the index lacks to `store`, and drop those that it no longer needs."""
        status, metadata = self._arrival.status, self._arrival.metadata
        if status is None or not self._rows.is_complete(status, self._fps):
            try:
                self._write(store, summary)
            except PhotoError as error:
                summary.skip(error)
                return
        if metadata is not None:
            self._rows.set_metadata(metadata)

    def _write(self, store: Callable[[Arrivals], None], summary: Summary) -> None:
        try:
            digest = file_digest(self._path)
        except OSError as error:
            raise PhotoError(f"{self._path}: {error.strerror}") from error
        stored, times = self._rows.times(digest), set[float]()
        metadata = self._arrival.metadata or self._rows.metadata(digest if self._arrival.replaces else None)

        def lacking() -> Iterator[tuple[Arrival, Input]]:
            for arrival, frame in self.frames():
                assert arrival.time is not None
                times.add(arrival.time)
                if arrival.time not in stored:
                    yield arrival._replace(digest=digest, metadata=metadata), frame

        self._rows.begin(self._fps)
        store(lacking())
        if self._arrival.status is not None:
            summary.removed += self._rows.finish(self._arrival.status, digest, self._fps, times)


class Work:
    """`photos` gives its `count` photos as often as it is called."""

    def __init__(self, photos: Callable[[], Arrivals], count: int, videos: Iterable[Video]) -> None:
        self.photos = photos
        self.videos: Sequence[Video] = [video for video in videos if video.is_due()]
        self.total = count + sum(video.count for video in self.videos)

    def count_known(self, catalogue: Catalogue) -> int:
        """About how many of `total` the index has already."""
        with catalogue.transaction():
            photos = sum(is_known(catalogue, arrival) for arrival, _ in self.photos())
            return photos + sum(min(video.count, len(catalogue.read_from(video.file))) for video in self.videos)

    def everything(self) -> Iterator[tuple[Arrival, Input]]:
        """The photos, then the frames of the videos that can be read."""
        yield from self.photos()
        for video in self.videos:
            with suppress(PhotoError):
                yield from video.frames()
