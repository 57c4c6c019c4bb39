"""Answering the files on a command line one by one, past any that cannot be read."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ..data.folders import list_photos, walk_photos
from ..data.images import PhotoError
from ..data.videos import DEFAULT_FPS, count_frames, is_video, video_frames
from ..retrieval import Index
from ..retrieval.describing.encoded import Input
from ..retrieval.searching.searcher import Answer, Filters
from ..retrieval.storing.summary import Tally
from .output import progress_bar, say


def list_queries(sources: list[Path], fps: float | None) -> list[Path]:
    """As for indexing, a folder's videos count if there is a frame rate, or no photo beside them."""
    files = []
    for source in sources:
        has_photos = any(walk_photos(source.expanduser(), lambda *_: None))
        files += list_photos([source], videos=fps is not None or not has_photos)
    return files


def answer_files(
    index: Index,
    files: list[Path],
    k: int,
    rerank: bool = True,
    fps: float | None = None,
    min_score: float | None = None,
    keep_features: bool = False,
) -> Iterator[tuple[Path, Answer]]:
    """Each photo's or frame's file and answer, as they come. A lone unreadable file is an error."""
    rate, sources, skipped = fps or DEFAULT_FPS, deque[Path](), set[Path]()

    def skip(file: Path, error: PhotoError) -> None:
        if len(files) == 1 and not sources and not tally.done:
            raise error
        say(f"skipped {error}")
        skipped.add(file)

    def photos() -> Iterator[Input]:
        for file in files:
            try:
                for photo in video_frames(file, rate) if is_video(file) else [file]:
                    sources.append(file)
                    yield photo
            except PhotoError as error:
                skip(file, error)

    with progress_bar("Searching") as progress:
        tally = Tally(progress, sum(count_frames(file, rate) if is_video(file) else 1 for file in files))
        for answer in index.searcher.answer(photos(), k, rerank, Filters(min_score=min_score), keep_features):
            file = sources.popleft()
            if isinstance(answer, PhotoError):
                skip(file, answer)
            else:
                yield file, answer
            tally.advance(1)
    if skipped:
        say(f"{len(skipped)} of {len(files)} queries skipped")
