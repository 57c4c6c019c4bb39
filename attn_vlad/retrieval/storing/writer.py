"""Adding photos to a catalogue chunk by chunk."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice

from ...data.images import PhotoError
from ..catalogue import Catalogue
from ..describing.encoded import Encoded, Input
from ..describing.encoder import Encoder, Encodes
from ..describing.loading import CHUNK
from .naming import Arrival, make_room
from .summary import Summary, Tally
from .vocabulary import Fitter
from .work import Arrivals, Work

type Chunk = list[tuple[Arrival, Encoded | PhotoError]]


class Writer:
    """Every commit leaves an index that can be searched. The caller holds the write lock."""

    def __init__(self, catalogue: Catalogue, encoder: Callable[[], Encoder], after_commit: Callable[[], None]) -> None:
        self._catalogue, self._encoder, self._after_commit = catalogue, encoder, after_commit
        self._fitter = Fitter(catalogue, encoder)

    def write(self, work: Work, summary: Summary, tally: Tally, team: Encodes | None = None) -> None:
        """Describe and store `work`; its photos on `team`, if one is given."""
        generation = self._catalogue.setting("generation")
        sampled = self._fitter.fit_ahead(work, None if work.videos else team)

        def store(arrivals: Arrivals, team: Encodes | None = None) -> None:
            if sampled:
                arrivals = ((a, sampled.pop(a.place, photo)) for a, photo in arrivals)
            self._store(iter(arrivals), summary, tally, team, is_short=work.total <= CHUNK)

        store(work.photos(), team)
        for video in work.videos:
            video.write(store, summary)
        # A fit along the way has seen only the first photos.
        self._fitter.refit_if_due(even_if_not_doubled=self._catalogue.setting("generation") != generation)

    def _store(
        self,
        arrivals: Iterator[tuple[Arrival, Input]],
        summary: Summary,
        tally: Tally,
        team: Encodes | None,
        is_short: bool,
    ) -> None:
        # An encoder may work ahead, so each pass ends where the vocabulary can change.
        for first in arrivals:
            is_young = self._fitter.is_young()
            part = islice(chain([first], arrivals), self._fitter.room() if is_young else None)
            chunks = self._encoded(part, team, is_young)
            if is_young or is_short:
                sizes: Iterable[int] = (self._commit(chunk, summary, is_young) for chunk in chunks)
            else:
                sizes = self._commit_in_background(chunks, summary)
            for size in sizes:
                if not is_young:
                    self._after_commit()
                tally.advance(size)
            self._fitter.refit_if_due()

    def _encoded(self, arrivals: Arrivals, team: Encodes | None, is_young: bool) -> Iterator[Chunk]:
        waiting = deque[Arrival]()

        def photos() -> Iterator[Input]:
            for arrival, photo in arrivals:
                waiting.append(arrival)
                yield photo

        encoder = self._encoder()  # Also for a team, which takes its vocabulary from this one.
        keep_patches = is_young or self._catalogue.keeps_patches()
        for results in (team or encoder).encode(photos(), is_young, keep_patches):
            yield [(waiting.popleft(), result) for result in results]

    def _commit_in_background(self, chunks: Iterable[Chunk], summary: Summary) -> Iterator[int]:
        """Each chunk goes to the disk while the next is described. Gives its size once it is there."""
        with ThreadPoolExecutor(1) as thread:
            writing: Future[int] | None = None
            for chunk in chunks:
                if writing is not None:
                    yield writing.result()
                writing = thread.submit(self._commit, chunk, summary, False)
            if writing is not None:
                yield writing.result()

    def _commit(self, chunk: Chunk, summary: Summary, is_young: bool) -> int:
        catalogue, features = self._catalogue, {}
        with catalogue.transaction(write=True):
            for arrival, result in chunk:
                if isinstance(result, PhotoError):
                    summary.skip(result)
                    continue
                digest = arrival.digest or result.digest
                row = catalogue.put(make_room(catalogue, arrival, digest), result, arrival.status, digest, arrival.fps)
                summary.added += 1
                if result.features is not None:
                    features[row] = result.features
            if is_young:
                self._fitter.remember(features)
                if catalogue.setting("fitted_on") == 0:
                    self._fitter.refit_if_due()  # Descriptors from random centres never reach the disk.
        return len(chunk)
