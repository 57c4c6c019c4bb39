"""Answering queries from a catalogue that a writer may be changing."""

import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.images import Photo, PhotoError
from ...layers.inputs import check_count
from ...text import printable
from ..catalogue import Catalogue, Id
from ..describing.encoder import Encoded, Encoder
from ..storing import storage
from . import matching
from .vectors import Neighbours, Vectors, wants_compression

# Candidates that are re-ranked, unless more results than this are asked for.
SHORTLIST = 20


@dataclass(frozen=True)
class Match:
    id: Id
    """For a photo in the indexed folder, its path below that folder."""
    path: Path | None
    """None for a frame from memory."""
    score: float
    """1 for the same photo."""
    metadata: Any = None


class Answer(NamedTuple):
    query: Encoded
    matches: list[Match]


class Searcher:
    def __init__(self, catalogue: Catalogue, encoder: Callable[[], Encoder]) -> None:
        self._catalogue, self._encoder = catalogue, encoder
        self._vectors: Vectors | None = None
        self._generation = 0
        self._cache = catalogue.path.with_name(storage.COMPRESSED)
        self._shares_cache = True
        # Successive queries, such as a robot's, share most of their candidates.
        self._patches = lru_cache(128)(lambda row: matching.prepare(catalogue.patches(row)))

    def answer(self, photos: Iterable[Photo], k: int, rerank: bool | int) -> Iterator[Answer | PhotoError]:
        """For each photo in turn, its matches or the reason that it cannot be read."""
        check_count("k", k)
        generation = self._catalogue.setting("generation")
        for results in self._encoder().encode(photos, keep_features=True):
            good = [result for result in results if isinstance(result, Encoded)]
            with self.reading():
                if good and self._catalogue.setting("generation") == generation:
                    descriptors = torch.stack([query.descriptor for query in good])
                else:  # A writer may have refitted the vocabulary since these were described.
                    descriptors = self._encoder().describe([q.features for q in good if q.features is not None])
                found = iter(self.rank(descriptors, [query.patches for query in good], k, rerank))
            for result in results:
                yield result if isinstance(result, PhotoError) else Answer(result, next(found))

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

    def rank(self, descriptors: Tensor, packed: list[bytes], k: int, rerank: bool | int) -> list[list[Match]]:
        """The best `k` matches of each query. Call it inside `reading`."""
        shortlist = max(k, SHORTLIST) if rerank is True else int(rerank)
        folder = storage.photo_folder(self._catalogue)
        results = []
        for query, neighbours in zip(
            packed, self.vectors().search(descriptors, max(k, shortlist), self._catalogue), strict=True
        ):
            ranked = self._rerank(query, neighbours, shortlist) if shortlist else neighbours
            results.append([self.match(row, score, folder) for row, score in ranked[:k]])
        return results

    def match(self, row: int, score: float, folder: Path | None) -> Match:
        entry = self._catalogue.entry(row)
        path = None if entry.file is None else folder / entry.file if folder and entry.in_folder else Path(entry.file)
        return Match(entry.id, path, min(1.0, score), json.loads(entry.metadata or "null"))

    def vectors(self) -> Vectors:
        """The FAISS index, up to date. Call it inside a transaction."""
        catalogue = self._catalogue
        count, size = catalogue.count(), catalogue.setting("descriptor_size")
        generation = catalogue.setting("generation")
        compress = wants_compression(count, size)
        vectors = self._vectors if generation == self._generation else None
        self._vectors = None  # Should anything below fail, the next call starts afresh.
        if compress and (vectors is None or vectors.is_outgrown(count, size)):
            vectors = Vectors.load(self._cache, self._cache_tokens())
        if vectors is None or vectors.is_outgrown(count, size):
            if compress:
                logging.getLogger("attn_vlad").warning(
                    "compressing the descriptors of %d photos for fast search; this can take some minutes", count
                )
            vectors = Vectors.compressed(catalogue) if compress else Vectors.exact(size)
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

    def _save_if_due(self) -> None:
        """Store the compressed form once other processes would have much to catch up with."""
        catalogue, vectors = self._catalogue, self._vectors
        if vectors is None or vectors.projection is None:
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
        query = matching.prepare(packed)
        if query.shape[:2] == (1, 1):  # A model such as a combined one has no patches to compare.
            return neighbours
        head = [
            (row, matching.combine(similarity, matching.patch_evidence(query, self._patches(row))))
            for row, similarity in neighbours[:shortlist]
        ]
        tail = [(row, matching.GLOBAL_SHARE * similarity) for row, similarity in neighbours[shortlist:]]
        return sorted(head, key=lambda pair: -pair[1]) + tail
