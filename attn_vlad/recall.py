"""Recall@N, which for a classifier is top-N accuracy."""

from collections.abc import Iterable

import numpy as np


def recall_at(depths: Iterable[int], right_ranks: Iterable[np.ndarray]) -> list[float]:
    """For each N in `depths`, the percentage of queries with a right answer among their first N.

    `right_ranks` has each query's 0-based ranks of right answers, in rising order. A query without any is a miss.
    """
    first = np.array([ranks[0] if len(ranks) else np.inf for ranks in right_ranks])
    return [100 * float((first < depth).mean()) for depth in depths]
