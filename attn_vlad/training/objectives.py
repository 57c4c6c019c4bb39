"""What the training loop minimises and reports."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..extras import require
from ..layers.devices import off_mps


class Objective(Protocol):
    def batches(self, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
        """One epoch's batches of sample numbers. Their count must not depend on `generator`."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Over one whole batch, gathered from all processes."""

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        """Over the readable validation samples, which have these `numbers`."""


class Classification:
    """Cross-entropy, with top-1 and top-5 accuracy in percent."""

    def __init__(self, label_smoothing: float = 0.2) -> None:
        self.label_smoothing = label_smoothing

    def batches(self, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
        return shuffled_batches(len(labels), size, generator)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(outputs, labels, label_smoothing=self.label_smoothing)

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        return _hit_rates("top-", outputs.topk(min(5, outputs.shape[1])).indices == labels[:, None])


class MetricLearning:
    """The multi-similarity loss of pytorch-metric-learning on descriptors, with recall@1 and recall@5 in percent.

    Labels are classes [n], or positions [n,2] in metres. Places match within 10 m and differ beyond 25 m, and recall
    accepts 25 m. `is_query` [n] splits the validation set into queries and database; without it, each sample is
    searched for among all the others.
    """

    _GROUP, _NEAR, _FAR = 4, 10.0, 25.0

    def __init__(self, is_query: Tensor | None = None) -> None:
        self._is_query = is_query
        self._loss = require("pytorch_metric_learning.losses", "train").MultiSimilarityLoss()

    def batches(self, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
        """Groups of a random sample and three of its matches, so that each batch has pairs to learn from."""
        points = self._points(labels).numpy()
        tree = require("scipy.spatial", "train").cKDTree(points)
        groups = []
        for anchor in torch.randperm(len(labels), generator=generator)[: -(-len(labels) // self._GROUP)].tolist():
            others = torch.tensor(tree.query_ball_point(points[anchor], self._NEAR, return_sorted=True))
            others = others[others != anchor]
            chosen = others[torch.randperm(len(others), generator=generator)[: self._GROUP - 1]]
            groups.append(torch.cat([torch.tensor([anchor]), chosen]))
        step = max(2, size // self._GROUP)
        return [torch.cat(groups[start : start + step]).unique() for start in range(0, len(groups), step)]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        distances = self._distances(labels, labels)
        matching = (distances <= self._NEAR).fill_diagonal_(False)
        pairs = (*matching.nonzero(as_tuple=True), *(distances > self._FAR).nonzero(as_tuple=True))
        return self._loss(outputs, indices_tuple=tuple(places.to(outputs.device) for places in pairs))

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        everything = torch.arange(len(outputs))
        is_query = None if self._is_query is None else self._is_query[numbers]
        queries, database = (
            (everything, everything) if is_query is None else (everything[is_query], everything[~is_query])
        )
        hits, candidates, points = [], outputs[database].T, self._points(labels)
        for block in queries.split(256):
            cosines = (outputs[block] @ candidates).masked_fill_(block[:, None] == database, -2)
            best = database[cosines.topk(min(5, len(database) - (is_query is None))).indices]
            hits.append((points[best] - points[block, None]).norm(dim=2) <= self._FAR)
        return _hit_rates("recall@", torch.cat(hits))

    def _points(self, labels: Tensor) -> Tensor:
        """Classes become places that lie far apart."""
        labels = off_mps(labels)
        return labels[:, :2] if labels.ndim == 2 else labels[:, None].double() * 10 * self._FAR

    def _distances(self, first: Tensor, second: Tensor) -> Tensor:
        return (self._points(first)[:, None] - self._points(second)).norm(dim=2)


def shuffled_batches(count: int, size: int, generator: torch.Generator) -> list[Tensor]:
    """Of nearly equal size: a last batch of one would be a noisy step, and break batch norm."""
    return list(torch.randperm(count, generator=generator).tensor_split(-(-count // size)))


def _hit_rates(prefix: str, hits: Tensor) -> dict[str, float]:
    return {f"{prefix}{n}": 100 * float(hits[:, :n].any(1).double().mean()) for n in (1, 5)}
