"""Adding photos to a catalogue chunk by chunk, and refitting a young index's vocabulary."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import tee
from typing import Protocol

from torch import Tensor

from ...data.folders import report_skipped
from ...data.images import Photo, PhotoError
from ...layers.vocabulary import sample_rows
from ..catalogue import Catalogue
from ..describing import patches
from ..describing.encoder import CHUNK, Encoded, Encoder, chunks
from .naming import Arrival, make_room

# Below this many photos, the vocabulary is refitted whenever the index has doubled. From here on it is kept.
SETTLED = 512
_VOCABULARY_SAMPLE = 30_000

Progress = Callable[[int, int], None]
"""Called with the photos done and their total."""


@dataclass
class Summary:
    """What one update did."""

    added: int = 0
    """New or changed photos."""
    moved: int = 0
    """Renamed or touched files, which were not described again."""
    removed: int = 0
    missing: int = 0
    """Photos kept although their files were not found."""
    skipped: list[str] = field(default_factory=list)
    """For each unusable file, its path and the reason."""
    unsupported: Counter[str] = field(default_factory=Counter)
    """For each suffix, such as ".psd", the number of photos that were passed over."""

    def skip(self, reason: object) -> None:
        self.skipped.append(str(reason))
        report_skipped(reason)


class Encodes(Protocol):
    def encode(self, photos: Iterable[Photo], keep_features: bool) -> Iterator[list[Encoded | PhotoError]]: ...


class Writer:
    """Every commit leaves an index that can be searched. The caller holds the write lock."""

    def __init__(self, catalogue: Catalogue, encoder: Callable[[], Encoder], after_commit: Callable[[], None]) -> None:
        self._catalogue, self._encoder, self._after_commit = catalogue, encoder, after_commit
        # Exact features by row, so that a refit describes this process's photos without the stored patches' noise.
        self._features: dict[int, Tensor] = {}

    def write(
        self,
        photos: Iterable[tuple[Arrival, Photo]],
        total: int,
        summary: Summary,
        progress: Progress | None = None,
        team: Encodes | None = None,
    ) -> None:
        """Describe and store `total` photos, on `team` if one is given."""
        remaining, done = iter(photos), 0
        while done < total:
            # An encoder may work ahead, so each pass ends where the vocabulary can change.
            fitted_on, count = self._catalogue.setting("fitted_on"), self._catalogue.count()
            young = fitted_on is not None and fitted_on < SETTLED
            limit = total - done if not young else CHUNK if fitted_on == 0 else max(CHUNK, SETTLED - count)
            for_entries, for_photos = tee(pair for _, pair in zip(range(limit), remaining, strict=False))
            encoder = self._encoder()
            for results in (team or encoder).encode((photo for _, photo in for_photos), young):
                self._commit([next(for_entries)[0] for _ in results], results, summary)
                if not young:
                    self._after_commit()
                done += len(results)
                if progress is not None:
                    progress(done, total)
            if done < total and self._catalogue.count() >= SETTLED:
                self._refit_if_due()
        self._refit_if_due()

    def _commit(self, arrivals: list[Arrival], results: list[Encoded | PhotoError], summary: Summary) -> None:
        catalogue = self._catalogue
        with catalogue.transaction(write=True):
            for arrival, result in zip(arrivals, results, strict=True):
                if isinstance(result, PhotoError):
                    summary.skip(result)
                    continue
                entry, named = make_room(catalogue, arrival, result.digest)
                row = catalogue.put(entry, named, arrival.status, result)
                summary.added += 1
                if result.features is not None:
                    self._features[row] = result.features
            self._features = {row: self._features[row] for row in catalogue.existing(self._features)}
            if catalogue.setting("fitted_on") == 0:
                self._refit_if_due()  # Descriptors from random centres never reach the disk.

    def _refit_if_due(self) -> None:
        catalogue = self._catalogue
        fitted_on, count = catalogue.setting("fitted_on"), catalogue.count()
        if fitted_on is None or fitted_on >= SETTLED or count < max(1, min(SETTLED, 2 * fitted_on)):
            return
        encoder, seed = self._encoder(), catalogue.setting("seed")
        with catalogue.transaction(write=True):
            rows = catalogue.rows()
            sample = sample_rows((self._best_features(row).flatten(0, 1) for row in rows), _VOCABULARY_SAMPLE, seed)
            vocabulary = encoder.fit_vocabulary(sample, seed)
            exact = [row for row in rows if row in self._features]
            gain = 1.0 if len(exact) == len(rows) else self._noise_gain(encoder, exact[:CHUNK])
            for chunk in chunks(rows, CHUNK):
                for row, descriptor in zip(
                    chunk, encoder.describe([self._best_features(row) for row in chunk]), strict=True
                ):
                    catalogue.put_descriptor(row, descriptor if row in self._features else gain * descriptor)
            catalogue.put_vocabulary(vocabulary)
        if count >= SETTLED:
            self._features.clear()

    def _best_features(self, row: int) -> Tensor:
        return self._features[row].float() if row in self._features else patches.unpack(self._catalogue.patches(row))

    def _noise_gain(self, encoder: Encoder, rows: list[int]) -> float:
        """Noise in the stored patches lowers all cosines of a descriptor made from them. This factor undoes that."""
        if not rows:
            return 1.0
        exact = encoder.describe([self._features[row] for row in rows])
        noisy = encoder.describe([patches.unpack(self._catalogue.patches(row)) for row in rows])
        return 1 / max(0.8, float((exact * noisy).sum(1).median()))
