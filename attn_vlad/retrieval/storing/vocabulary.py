"""Fitting a vocabulary to an index's own photos, and describing them again with it."""

import logging
import random
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from torch import Tensor

from ...layers.vocabulary import sample_rows
from ..catalogue import Catalogue
from ..describing import patches
from ..describing.encoded import Encoded, Input
from ..describing.encoder import Encoder, Encodes
from ..describing.loading import CHUNK, chunks
from .naming import Place
from .work import Work

# Below this many photos, the vocabulary is refitted whenever the index has doubled. From here on it is kept.
SETTLED = 512
_SAMPLE = 30_000


class Fitter:
    def __init__(self, catalogue: Catalogue, encoder: Callable[[], Encoder]) -> None:
        self._catalogue, self._encoder = catalogue, encoder
        # Exact features by row, so that a refit describes this process's photos without the stored patches' noise.
        self._features: dict[int, Tensor] = {}

    def is_young(self) -> bool:
        """Whether the vocabulary may still change."""
        fitted_on = self._catalogue.setting("fitted_on")
        return fitted_on is not None and fitted_on < SETTLED

    def room(self) -> int:
        """How many photos a young index can take before `refit_if_due` must have its turn."""
        return CHUNK if self._catalogue.setting("fitted_on") == 0 else max(CHUNK, SETTLED - self._catalogue.count())

    def remember(self, features: dict[int, Tensor]) -> None:
        self._features |= features
        self._features = {row: self._features[row] for row in self._catalogue.existing(self._features)}

    def fit_ahead(self, work: Work, team: Encodes | None) -> dict[Place, Encoded]:
        """If `work` takes the index past `SETTLED`, fit for good to a sample of all photos, stored and coming.

        Returns the coming photos of the sample, so that the backbone need not see them again.
        """
        catalogue = self._catalogue
        if not self.is_young() or (count := catalogue.count()) + work.total <= SETTLED:
            return {}
        final = count + work.total - work.count_known(catalogue)
        if final <= SETTLED:
            return {}
        logging.getLogger("attn_vlad").info("fitting a vocabulary to %d of the %d photos", SETTLED, final)
        # The stored photos take the negative places.
        places = set(random.Random(catalogue.setting("seed")).sample(range(-count, work.total), SETTLED))
        arrivals: list[Place] = []

        def chosen() -> Iterable[Input]:
            for place, (arrival, photo) in enumerate(work.everything()):
                if place in places:
                    arrivals.append(arrival.place)
                    yield photo

        results = list(chain.from_iterable((team or self._encoder()).encode(chosen(), keep_features=True)))
        sample = {a: result for a, result in zip(arrivals, results, strict=True) if isinstance(result, Encoded)}
        rows = [row for place, row in enumerate(catalogue.rows(), -count) if place in places]
        if sample:
            readable = round(final * (len(sample) + len(rows)) / SETTLED)
            self._fit(rows, [photo.features for photo in sample.values() if photo.features is not None], readable)
        return sample

    def refit_if_due(self, even_if_not_doubled: bool = False) -> None:
        if not self.is_young():
            return
        fitted_on, count = self._catalogue.setting("fitted_on"), self._catalogue.count()
        if count > fitted_on and (even_if_not_doubled or count >= min(SETTLED, 2 * fitted_on)):
            self._fit(self._catalogue.rows(), [], count)

    def _fit(self, rows: Sequence[int], coming: Sequence[Tensor], fitted_on: int) -> None:
        """Fit to the stored photos in `rows` and the features of `coming` ones."""
        catalogue = self._catalogue
        encoder, seed = self._encoder(), catalogue.setting("seed")
        with catalogue.transaction(write=True):
            maps = chain(map(self._best_features, rows), coming)
            sample = sample_rows((features.flatten(0, 1).float() for features in maps), _SAMPLE, seed)
            vocabulary = encoder.fit_vocabulary(sample, seed)
            self._describe_again(encoder)
            catalogue.put_vocabulary(vocabulary, fitted_on)
            if fitted_on >= SETTLED and not catalogue.keeps_patches():
                catalogue.drop_patches()  # Only the refits needed them.
        if fitted_on >= SETTLED:
            self._features.clear()

    def _describe_again(self, encoder: Encoder) -> None:
        rows = self._catalogue.rows()
        exact = [row for row in rows if row in self._features]
        gain = 1.0 if len(exact) == len(rows) else self._noise_gain(encoder, exact[:CHUNK])
        for chunk in chunks(rows, CHUNK):
            descriptors = encoder.describe([self._best_features(row) for row in chunk])
            for row, descriptor in zip(chunk, descriptors, strict=True):
                self._catalogue.put_descriptor(row, descriptor if row in self._features else gain * descriptor)

    def _best_features(self, row: int) -> Tensor:
        return self._features[row].float() if row in self._features else patches.unpack(self._catalogue.patches(row))

    def _noise_gain(self, encoder: Encoder, rows: list[int]) -> float:
        """Noise in the stored patches lowers all cosines of a descriptor made from them. This factor undoes that."""
        if not rows:
            return 1.0
        exact = encoder.describe([self._features[row] for row in rows])
        noisy = encoder.describe([patches.unpack(self._catalogue.patches(row)) for row in rows])
        return 1 / max(0.8, float((exact * noisy).sum(1).median()))
