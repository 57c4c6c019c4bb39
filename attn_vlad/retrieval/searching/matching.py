"""Comparing photos patch by patch, to re-rank the best candidates and to give scores that a threshold can judge."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...ops import full_precision
from ...ops.products import product
from ...ops.reference import reciprocal
from ..describing import patches

LOOP_THRESHOLD = 0.12
"""A re-ranked score from which to take the default model's match for a revisit. Raise it where places look alike."""

_REACH = 2  # Patches within this many rows and columns are neighbours.
_ONE_SIDED = 0.25  # The worth of a match whose other patch prefers a third.
_ALIKE = 0.3  # The cosine from which two patches of one photo repeat each other.
# What chance gives. Differences below these should not decide a ranking.
_CHANCE_EVIDENCE, _CHANCE_COSINE = 0.005, 0.2
# The share of distinct patches in a black or blank frame; and the least that a weak, or a perfect, match needs in full.
_BLANK_VARIETY, _VARIETY_FOR_WEAK, _VARIETY_FOR_PERFECT = 0.02, 0.07, 0.03
_LEAST_TRUST = 0.01


def prepare(packed: bytes) -> Tensor:
    """Unit patch vectors [h,w,D]. Standardising each channel within its photo removes much of the lighting."""
    return _to_unit(patches.standardised(packed))


def prepare_together(packed: Sequence[bytes], device: torch.device) -> Tensor:
    """`prepare` [C,h,w,D] on `device`, for photos with one grid."""
    return _to_unit(patches.standardised_together(packed, device))


def _to_unit(vectors: Tensor) -> Tensor:
    return vectors.mul_(reciprocal(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)))


class Query:
    """One photo's patches, from `prepare`, ready to be compared with those of others."""

    def __init__(self, vectors: Tensor) -> None:
        self.grid, self._vectors = (len(vectors), vectors.shape[1]), vectors.flatten(0, 1)
        repeats = (self._cosines(vectors) > _ALIKE).sum(1).clip(1)
        # Sky, road and rows of windows match anywhere, so each of their patches counts for less.
        weights = repeats**-0.5
        self._weights = (weights / weights.sum()).reshape(self.grid)
        self._variety = float((1 / repeats).mean())

    def evidence(self, candidates: Sequence[Tensor]) -> np.ndarray:
        """For each candidate, each query patch's part [C,h,w] of a sum between 0 and 1.

        A patch counts by the cosine of its best match, and by the share of its neighbours whose matches lie beside its
        own. That holds under any smooth change of view, scale and perspective included.
        """
        positions = np.arange(len(self._vectors))
        strength = np.empty((len(candidates), len(positions)), np.float32)
        targets = np.empty((2, len(candidates), len(positions)), np.int16)
        for place, candidate in enumerate(candidates):
            cosines = self._cosines(candidate)
            partner = cosines.argmax(1)
            best = cosines[positions, partner]
            strength[place] = np.where(best >= cosines.max(0)[partner], best, _ONE_SIDED * best)
            targets[:, place] = np.divmod(partner, candidate.shape[1])
        return self._weighed(strength, targets)

    def evidence_together(self, packed: Sequence[bytes]) -> np.ndarray:
        """`evidence` for packed candidates, on the query's device. A GPU gets all that have one grid at once."""
        strength = np.empty((len(packed), len(self._vectors)), np.float32)
        targets = np.empty((2, *strength.shape), np.int16)
        places_by_shape = defaultdict(list)
        for place, data in enumerate(packed):
            places_by_shape[patches.shape_of(data)].append(place)
        for (_, columns, _), places in places_by_shape.items():
            candidates = prepare_together([packed[place] for place in places], self._vectors.device)
            with full_precision(candidates):
                cosines = candidates.flatten(1, 2) @ self._vectors.T
            best, partner = cosines.max(1)
            is_mutual = best >= cosines.amax(2).gather(1, partner)
            strength[places] = torch.where(is_mutual, best, _ONE_SIDED * best).cpu().numpy()
            targets[:, places] = np.divmod(partner.cpu().numpy(), columns)
        return self._weighed(strength, targets)

    def scores(self, cosines: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """Scores [C] between 0 and 1, from the descriptors' `cosines` [C] and the summed `evidence` [C].

        As a geometric mean, they need both: blurred frames of any two places have like descriptors. And they need a
        query with something in it: any two black frames match patch for patch.
        """
        local = (evidence + _CHANCE_EVIDENCE) / (1 + _CHANCE_EVIDENCE)
        overall = (cosines.clip(-_CHANCE_COSINE, 1) + _CHANCE_COSINE) / (1 + _CHANCE_COSINE)
        match = np.sqrt(local * overall)
        needed = np.interp(match, [0, 1], [_VARIETY_FOR_WEAK, _VARIETY_FOR_PERFECT])
        trust = (self._variety - _BLANK_VARIETY) / (needed - _BLANK_VARIETY)
        return match * trust.clip(_LEAST_TRUST, 1)

    def _weighed(self, strength: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The evidence [C,h,w], from each match's strength [C,h·w] and its row and column [2,C,h·w]."""
        shifts = targets.reshape(2, -1, *self.grid) - np.indices(self.grid, np.int16)[:, None]
        return strength.clip(0, 1).reshape(-1, *self.grid) * _agreeing_neighbours(shifts) * self._weights

    def _cosines(self, other: Tensor) -> np.ndarray:
        with full_precision(other):
            return product(self._vectors, other.flatten(0, 1).T[None])[0].cpu().numpy()


def _agreeing_neighbours(shifts: np.ndarray) -> np.ndarray:
    """The share [C,h,w] of each patch's neighbours whose shift [2,C,h,w] is within one row and column of its own."""
    height, width = shifts.shape[2:]
    agreeing, neighbours = np.zeros(shifts.shape[1:], np.int8), np.zeros((height, width), np.int8)
    # Half of the offsets suffice, as both patches of a pair are credited.
    offsets = [(down, right) for down in range(_REACH + 1) for right in range(-_REACH, _REACH + 1)][_REACH + 1 :]
    for down, right in offsets:
        if down >= height or abs(right) >= width:
            continue
        first = (..., slice(0, height - down), slice(max(0, -right), width - max(0, right)))
        second = (..., slice(down, height), slice(max(0, right), width - max(0, -right)))
        agree = (abs(shifts[first] - shifts[second]) <= 1).all(0)
        for side in (first, second):
            agreeing[side] += agree
            neighbours[side] += 1
    return agreeing / neighbours.clip(1)
