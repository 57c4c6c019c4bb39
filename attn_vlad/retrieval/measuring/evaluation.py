"""Recall@N and mean average precision of an index."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...backbones import Preprocessing
from ...data.folders import report_skipped
from ...data.images import PhotoError, load_pixels
from ...extras import require
from ...recall import recall_at
from ..index import Index
from ..searching.searcher import SHORTLIST
from ..storing.summary import Progress
from . import diagnostics, truth

# Average precision looks this far down each ranking.
DEPTH = 1000
RECALL_DEPTH = 20
# In the place of a photo's number: for a query that is not in the index, and for a match that a writer just added.
_NOT_INDEXED, _ADDED_SINCE = -1, -2


@dataclass(frozen=True)
class Scores:
    recall: list[float]
    """Recall@1 to recall@20, in percent of all queries."""
    mean_average_precision: float
    """In percent, over the queries that have a right answer."""
    queries: int
    without_match: int
    """Queries that have no right answer in the index. They count as misses in the recall, as do unreadable ones."""

    def plot(self, path: Path) -> None:
        figure = require("matplotlib.figure", "retrieval").Figure(figsize=(5, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel="N", ylabel="recall@N (%)", xticks=[1, 5, 10, 15, 20])
        axes.plot(range(1, len(self.recall) + 1), self.recall, marker="o", markersize=4)
        axes.set_title(f"{self.queries} queries, mAP {self.mean_average_precision:.1f}")
        axes.grid(alpha=0.3)
        figure.savefig(path, dpi=150)


class ClassSample:
    """The descriptors, folder names and thumbnails of as many of `count` queries as the diagnostics use."""

    _THUMBNAIL = Preprocessing((0,) * 3, (1,) * 3, (32, 32), "stretch")

    def __init__(self, count: int) -> None:
        self._wanted = set(diagnostics.sample_places(count).tolist())
        self._descriptors, self._pixels, self._labels = list[Tensor](), list[Tensor](), list[str]()

    def offer(self, place: int, file: Path, descriptor: Tensor) -> None:
        if place in self._wanted:
            self._descriptors.append(descriptor)
            self._pixels.append(load_pixels(file, self._THUMBNAIL).values)
            self._labels.append(file.absolute().parent.name)

    def diagnose(self) -> diagnostics.Diagnostics:
        if len(self._labels) < 2:
            return diagnostics.Diagnostics(None, None, None)
        return diagnostics.diagnose(torch.stack(self._descriptors), self._labels, torch.stack(self._pixels))

    def plot(self, path: Path) -> None:
        if len(self._labels) < 2:
            raise ValueError("expected at least two readable queries for an embedding")
        diagnostics.plot_embedding(torch.stack(self._descriptors), self._labels, path)


def evaluate(
    index: Index,
    queries: Sequence[Path],
    rule: str,
    tolerance: float | None = None,
    rerank: bool = True,
    progress: Progress | None = None,
    sample: ClassSample | None = None,
) -> Scores:
    """`rule` is "utm" (25 m by default), "frames" (2 by default), "classes" or the path of a CSV, .npy or .npz file.

    A query that is itself in the index is left out of its own ranking. `sample` collects the queries' descriptors.
    """
    photos = list(index)
    if not photos:
        raise ValueError(f"the index {index.path} is empty")
    names = [str(photo.path or photo.id) for photo in photos]
    query_names = [os.path.abspath(query) for query in queries]  # noqa: PTH100
    if rule == "utm":
        positives = truth.by_distance(query_names, names, truth.METRES if tolerance is None else tolerance)
    elif rule == "frames":
        positives = truth.by_frame(query_names, names, 2 if tolerance is None else tolerance)
    elif rule == "classes":
        positives = truth.by_class(query_names, names)
    elif Path(rule).is_file() and Path(rule).suffix.lower() in (".npy", ".npz"):
        positives = truth.by_array(query_names, names, Path(rule), tolerance)
    elif Path(rule).is_file():
        positives = truth.by_table(query_names, names, Path(rule))
    else:
        raise ValueError(f"expected the truth as utm, frames, classes, or a CSV, .npy or .npz file, got {rule}")

    place_of_id = {photo.id: place for place, photo in enumerate(photos)}
    file_names = {query.name for query in queries}
    place_of_file = {p.path.resolve(): i for i, p in enumerate(photos) if p.path and p.path.name in file_names}
    own_places = [place_of_file.get(query.resolve(), _NOT_INDEXED) for query in queries]
    positives = [
        right if place == _NOT_INDEXED else right[right != place]
        for right, place in zip(positives, own_places, strict=True)
    ]
    if not any(map(len, positives)):
        raise ValueError(f"by the rule {rule}, no query has a right answer in the index")
    hits = []
    for done, answer in enumerate(index.searcher.answer(queries, DEPTH + 1, SHORTLIST if rerank else 0)):
        if isinstance(answer, PhotoError):
            report_skipped(answer)
            ranking = np.array([])
        else:
            if sample is not None:
                sample.offer(done, queries[done], answer.query.descriptor)
            ranking = np.array([place_of_id.get(match.id, _ADDED_SINCE) for match in answer.matches])
        others = ranking[ranking != own_places[done]][:DEPTH]
        hits.append(np.flatnonzero(np.isin(others, positives[done])))
        if progress is not None:
            progress(done + 1, len(queries))
    return score(hits, [len(right) for right in positives])


def score(hits: Sequence[np.ndarray], counts: Sequence[int]) -> Scores:
    """From each query's 0-based ranks of right answers, and the number of right answers that exist for it."""
    precisions = [
        (np.arange(1, len(ranks) + 1) / (ranks + 1)).sum() / min(count, DEPTH)
        for ranks, count in zip(hits, counts, strict=True)
        if count
    ]
    recall = recall_at(range(1, RECALL_DEPTH + 1), hits)
    return Scores(recall, 100 * float(np.mean(precisions)), len(hits), len(hits) - len(precisions))
