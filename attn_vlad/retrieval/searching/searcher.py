"""Answering queries from a catalogue that a writer may be changing."""

import json
import logging
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...data.images import PhotoError
from ...layers.inputs import check_count
from ...text import printable
from ..catalogue import Catalogue, Entry, Id
from ..describing.encoded import Encoded, Input
from ..describing.encoder import Encoder
from ..describing.loading import CHUNK, chunks
from ..storing import storage
from . import matching
from .vectors import Neighbours, Vectors, wants_compression

# Candidates that are re-ranked, unless more results than this are asked for.
SHORTLIST = 20


@dataclass(frozen=True)
class Match:
    """One result of `Index.search`. It stands for its photo wherever that index takes one.

    Examples:
        >>> match = av.Match("trip/1.jpg", path=None, score=0.25, metadata={"floor": 2})
        >>> match.score >= av.LOOP_THRESHOLD
        True
    """

    id: Id
    """For a photo in the indexed folder, its path below that folder."""
    path: Path | None
    """The photo's or the video's file. None for a frame from memory."""
    score: float
    """1 for the same photo, unless that is blank."""
    metadata: Any = None
    time: float | None = None
    """For a frame of a video: seconds from its start."""


@dataclass(frozen=True)
class Filters:
    """What a search leaves out."""

    skip_last: int = 0
    """So many of the photos that were added last."""
    rows: Set[int] = frozenset()
    min_score: float | None = None

    def __post_init__(self) -> None:
        check_count("skip_last", self.skip_last, least=0)
        if self.min_score is not None and math.isnan(self.min_score):
            raise ValueError("expected min_score as a number, got NaN")


_NO_FILTERS = Filters()


class Answer(NamedTuple):
    query: Encoded
    matches: list[Match]


def path_of(entry: Entry, folder: Path | None) -> Path | None:
    if entry.file is None:
        return None
    return folder / entry.file if folder and entry.in_folder else Path(entry.file)


class Searcher:
    def __init__(self, catalogue: Catalogue, encoder: Callable[[], Encoder], device: torch.device) -> None:
        self._catalogue, self._encoder = catalogue, encoder
        self.gpu = device if device.type == "cuda" else None
        """Where candidates are scored and re-ranked, if not on the CPU."""
        self._vectors: Vectors | None = None
        self._generation = 0
        self._cache = catalogue.path.with_name(storage.COMPRESSED)
        self._shares_cache = True
        # Successive queries, such as a robot's, share most of their candidates.
        self._patches = lru_cache(128)(lambda row: matching.prepare(catalogue.patches(row)))

    def answer(
        self,
        queries: Iterable[Input | Match],
        k: int,
        rerank: bool | int,
        filters: Filters = _NO_FILTERS,
        keep_features: bool = False,
    ) -> Iterator[Answer | PhotoError]:
        """For each query in turn, its matches or the reason that it cannot be read."""
        check_count("k", k)
        runs: Iterable[tuple[bool, Any]] = groupby(queries, lambda query: isinstance(query, Match))
        for are_stored, run in runs:
            if are_stored:
                yield from self._answer_stored(run, k, rerank, filters)
            else:
                yield from self._answer_new(run, k, rerank, filters, keep_features)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """A transaction for `rank`. If that had to compress the index, later processes get the result."""
        with self._catalogue.transaction(), self._forgetting_on_failure():
            yield
        if self._shares_cache:
            try:
                with self._catalogue.impatient():
                    self._save_if_due()
            except OSError as error:
                self._shares_cache = False
                logging.getLogger("attn_vlad").warning("%s was not stored: %s", storage.COMPRESSED, printable(error))

    def forget(self) -> None:
        """Free the FAISS index. The next search loads it again."""
        self._vectors = None

    def shortlist(self, k: int, rerank: bool | int) -> int:
        """How many candidates are compared patch by patch."""
        check_count("rerank", int(rerank), least=0)
        if not self._catalogue.keeps_patches():
            return 0
        return max(k, SHORTLIST) if rerank is True else int(rerank)

    def stored(self, rows: Sequence[int], with_patches: bool) -> list[Encoded]:
        """Indexed photos as queries. Call it inside the `reading` that ranks them."""
        catalogue = self._catalogue
        return [
            Encoded(catalogue.original_size(row), descriptor, catalogue.patches(row) if with_patches else None)
            for row, descriptor in zip(rows, catalogue.descriptors(rows), strict=True)
        ]

    def rank(
        self, queries: Sequence[Encoded], k: int, shortlist: int, excluded: Sequence[Set[int]], min_score: float | None
    ) -> list[list[Match]]:
        """The best `k` matches of each query, other than its `excluded` rows. Call it inside `reading`."""
        if not queries:
            return []
        descriptors = torch.stack([query.descriptor for query in queries])
        nearest = self.vectors().search(descriptors, max(k, shortlist), self._catalogue, excluded, self.gpu)
        folder, results = storage.photo_folder(self._catalogue), []
        for query, ranked in zip(queries, nearest, strict=True):
            if shortlist:
                assert query.patches is not None
                ranked = self._rerank(query.patches, ranked, shortlist)
            passed = [(row, score) for row, score in ranked if min_score is None or min(1.0, score) >= min_score]
            results.append(self.matches(passed[:k], folder))
        return results

    def matches(self, scored: Neighbours, folder: Path | None) -> list[Match]:
        entries = self._catalogue.entries([row for row, _ in scored])
        return [
            Match(entry.id, path_of(entry, folder), min(1.0, score), json.loads(entry.metadata or "null"), entry.time)
            for entry, (_, score) in zip(entries, scored, strict=True)
        ]

    def vectors(self) -> Vectors:
        """The FAISS index, up to date. Call it inside a transaction."""
        catalogue = self._catalogue
        count, size = catalogue.count(), catalogue.setting("descriptor_size")
        generation = catalogue.setting("generation")
        compress = wants_compression(count, size)
        vectors = self._vectors if generation == self._generation else None
        self._vectors = None  # Should anything below fail, the next call starts afresh.
        if compress and (vectors is None or vectors.is_outgrown(count, size)):
            vectors = Vectors.load(self._cache, self._cache_tokens(), count, size)
        if vectors is None or vectors.is_outgrown(count, size):
            vectors = Vectors.start(catalogue, size)
        vectors.catch_up(catalogue)
        self._vectors, self._generation = vectors, generation
        return vectors

    def save_compressed(self) -> None:
        """For the writer: keep a large index's compressed form up to date."""
        catalogue = self._catalogue
        with catalogue.transaction():
            if not wants_compression(catalogue.count(), catalogue.setting("descriptor_size")):
                self._cache.unlink(missing_ok=True)
                return
            self.vectors()
        self._save_if_due()

    def _answer_new(
        self, photos: Iterable[Input], k: int, rerank: bool | int, filters: Filters, keep_features: bool
    ) -> Iterator[Answer | PhotoError]:
        encoder, shortlist = self._encoder(), self.shortlist(k, rerank)
        for results in encoder.encode(photos, keep_features or encoder.fits_vocabulary, keep_patches=shortlist > 0):
            with self.reading():
                # A writer may have refitted the vocabulary since these were described.
                queries = self._encoder().refreshed([result for result in results if isinstance(result, Encoded)])
                answers = iter(self._answers(queries, k, shortlist, filters))
            for result in results:
                yield result if isinstance(result, PhotoError) else next(answers)

    def _answer_stored(self, photos: Iterable[Match], k: int, rerank: bool | int, filters: Filters) -> Iterator[Answer]:
        shortlist = self.shortlist(k, rerank)
        for chunk in chunks(photos, CHUNK):
            with self.reading():
                rows = []
                for photo in chunk:
                    if (row := self._catalogue.row_of(photo.id)) is None:
                        raise KeyError(f"the index has no photo {photo.id!r}")
                    rows.append(row)
                answers = self._answers(self.stored(rows, shortlist > 0), k, shortlist, filters)
            yield from answers

    def _answers(self, queries: list[Encoded], k: int, shortlist: int, filters: Filters) -> list[Answer]:
        excluded = {*filters.rows, *self._catalogue.last_rows(filters.skip_last)}
        ranked = self.rank(queries, k, shortlist, [excluded] * len(queries), filters.min_score)
        return list(map(Answer, queries, ranked))

    def _save_if_due(self) -> None:
        """Store the compressed form once other processes would have much to catch up with."""
        catalogue, vectors = self._catalogue, self._vectors
        if vectors is None or not vectors.is_compressed:
            return
        if self._cache.exists() and vectors.unsaved <= min(len(vectors.rows) / 2, max(1000, len(vectors.rows) / 100)):
            return
        # The catalogue vouches for the old file and the new, so it accepts no cache from another copy of itself.
        token = uuid.uuid4().hex
        with catalogue.transaction(write=True):
            if catalogue.setting("generation") != self._generation:
                return
            catalogue.set(caches=" ".join([*self._cache_tokens()[-1:], token]))
        # This transaction only keeps other processes from storing theirs at the same time.
        with catalogue.transaction(write=True), self._forgetting_on_failure():
            if token in self._cache_tokens():
                vectors.save(self._cache, token)

    @contextmanager
    def _forgetting_on_failure(self) -> Iterator[None]:
        """FAISS's process may be gone, or in the middle of a reply."""
        try:
            yield
        except (KeyboardInterrupt, ChildProcessError):
            self.forget()
            raise

    def _cache_tokens(self) -> list[str]:
        return (self._catalogue.setting("caches") or "").split()

    @torch.no_grad()
    def _rerank(self, packed: bytes, neighbours: Neighbours, shortlist: int) -> Neighbours:
        gpu = self.gpu
        query = matching.Query(matching.prepare(packed) if gpu is None else matching.prepare_together([packed], gpu)[0])
        if query.grid == (1, 1) or not neighbours:  # A model such as a combined one has no patches to compare.
            return neighbours
        rows, cosines = zip(*neighbours, strict=True)
        # Those beyond the shortlist have no evidence, and so stay behind it.
        evidence = np.zeros(len(rows))
        for start in range(0, min(shortlist, len(rows)), SHORTLIST):
            block = slice(start, min(shortlist, start + SHORTLIST))
            if gpu is None:
                parts = query.evidence([self._patches(row) for row in rows[block]])
            else:
                parts = query.evidence_together([self._catalogue.patches(row) for row in rows[block]])
            evidence[block] = parts.sum((1, 2))
        scored = zip(rows, query.scores(np.array(cosines), evidence).tolist(), strict=True)
        return sorted(scored, key=lambda pair: -pair[1])
