"""Comparing two photos patch by patch, to re-rank the best candidates."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from ...ops.products import product
from ...ops.reference import reciprocal
from ..describing import patches

# The share of a re-ranked score that comes from the descriptors. The three local terms share the rest equally.
GLOBAL_SHARE = 0.1
# A re-ranked score from which a match counts as a revisit.
LOOP_THRESHOLD = 0.2
_REACH = 2  # Patches within this many rows and columns are neighbours.


def prepare(packed: bytes) -> Tensor:
    """Unit patch vectors [h,w,D]. Removing each photo's own mean removes much of its lighting."""
    features = patches.unpack(packed, centred=True)
    return features.mul_(reciprocal(torch.linalg.vector_norm(features, dim=2, keepdim=True)))


def combine(similarity: float, evidence: np.ndarray) -> float:
    """A re-ranked score, 1 for the same photo, from the descriptors' cosine and the result of `patch_evidence`."""
    return GLOBAL_SHARE * similarity + (1 - GLOBAL_SHARE) * float(evidence.sum())


def patch_evidence(query: Tensor, candidate: Tensor) -> np.ndarray:
    """Each query patch's part [h,w] of a local score between 0 and 1."""
    return local_terms(query, candidate).mean(0)


def local_terms(query: Tensor, candidate: Tensor) -> np.ndarray:
    """Each query patch's part [3,h,w] of three scores between 0 and 1.

    1. Likeness: each patch's best cosine in the other photo, both ways. It asks for no geometry.
    2. Coherence: mutual matches whose neighbours move with them, as under any smooth change of view.
    3. Alignment: mutual matches that agree with the most common shift.
    """
    height, width, _ = query.shape
    cosines = product(query.flatten(0, 1), candidate.flatten(0, 1).T[None])[0].numpy()
    own = np.arange(height * width)
    partner, back = cosines.argmax(1), cosines.argmax(0)
    best, best_back = cosines[own, partner].clip(0), cosines[back, np.arange(len(back))].clip(0)
    mutual = back[partner] == own
    likeness = (best / len(own) + np.bincount(back, best_back, len(own)) / len(back)) / 2

    # Each patch's shift in rows and columns, made positive.
    shift = np.stack(np.divmod(partner, candidate.shape[1])) - np.stack(np.divmod(own, width)) + [[height], [width]]
    coherence = np.sqrt(_agreeing_neighbours(shift.reshape(2, height, width), mutual.reshape(height, width))).ravel()

    votes = np.zeros((height + candidate.shape[0] + 1, width + candidate.shape[1] + 1))
    np.add.at(votes, (shift[0], shift[1]), best * mutual)
    rows = votes[:-2] + votes[1:-1] + votes[2:]
    nearby = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
    peak = np.array(np.unravel_index(nearby.argmax(), nearby.shape)) + 1
    alignment = best * mutual * (abs(shift - peak[:, None]) <= 1).all(0)
    return np.stack([likeness, coherence / len(own), alignment / len(own)]).reshape(3, height, width)


def _agreeing_neighbours(shift: np.ndarray, mutual: np.ndarray) -> np.ndarray:
    """For each mutual match [h,w], the fraction of its neighbours that match mutually at nearly its shift."""
    height, width = mutual.shape
    padded = np.full((2, height + 2 * _REACH, width + 2 * _REACH), -9, np.int16)
    padded[:, _REACH:-_REACH, _REACH:-_REACH] = np.where(mutual, shift, -9)
    around = sliding_window_view(padded, (height, width), axis=(1, 2))
    agreeing = (abs(around - shift.astype(np.int16)[:, None, None]) <= 1).all(0).sum((0, 1))
    spans = [
        np.minimum(np.arange(side), _REACH) + np.minimum(np.arange(side)[::-1], _REACH) + 1 for side in mutual.shape
    ]
    return mutual * (agreeing - 1).clip(0) / (np.outer(*spans) - 1).clip(1)
