"""What the training loop minimises and reports."""

import math
from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..data.places import FAR
from ..extras import require
from ..recall import recall_at
from . import matches


class Objective(Protocol):
    """What `train` needs to know about a task. Any class with these three methods will do.

    Examples:
        >>> from attn_vlad.training import Classification
        >>> class Focal(Classification):  # It keeps the batches and the metrics.
        ...     def loss(self, outputs, labels):
        ...         losses = torch.nn.functional.cross_entropy(outputs, labels, reduction="none")
        ...         return ((1 - torch.exp(-losses)) ** 2 * losses).mean()
    """

    def batches(self, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
        """One epoch's batches, each of about `size` sample numbers [B], from all samples' `labels` [n,...]."""

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """A scalar, from the `outputs` [B,width] and `labels` [B,...] of one batch, gathered from all processes."""

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        """From the `outputs` [n,width] and `labels` of the readable validation samples, and their `numbers` [n]."""


class Classification:
    """Cross-entropy, with top-1 and top-5 accuracy in percent. Outputs are logits [B,classes], and labels are [B].

    Args:
        label_smoothing: the share of each target that is spread over all classes.

    Examples:
        >>> from attn_vlad.training import Classification
        >>> logits, labels = torch.tensor([[2.0, 0.0], [1.0, 0.0]]), torch.tensor([0, 1])
        >>> Classification().metrics(logits, labels, torch.arange(2))
        {'top-1': 50.0, 'top-5': 100.0}
    """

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

    Outputs are unit descriptors [B,width]. Labels are classes [n], positions [n,2] in metres, or those and headings
    [n,3] in degrees. Places match within 10 m and 40°, and differ beyond 25 m. Where a heading is missing, only the
    most similar photo within 10 m matches. Recall accepts 25 m.

    Args:
        is_query: a mask [n] that splits the validation set into queries and database. Without it, each sample is
            searched for among all the others.
        miner_margin: with one, the loss takes only the pairs of classes that the multi-similarity miner finds hard.

    Examples:
        >>> from attn_vlad.training import MetricLearning
        >>> descriptors = torch.tensor([[1.0, 0.0], [0.8, 0.6], [0.0, 1.0], [-0.6, 0.8]])
        >>> positions = torch.tensor([[0.0, 0.0], [5.0, 0.0], [100.0, 0.0], [105.0, 0.0]])
        >>> MetricLearning().metrics(descriptors, positions, torch.arange(4))
        {'recall@1': 100.0, 'recall@5': 100.0}
    """

    def __init__(self, is_query: Tensor | None = None, miner_margin: float | None = None) -> None:
        self._is_query, self.miner_margin = is_query, miner_margin
        require("pytorch_metric_learning", "train")
        # As place recognition has it. The library's base of 0.5 lies above most cosines between VLAD descriptors, so it
        # hardly pushes any pair apart, and training makes all descriptors more alike.
        self.loss_settings = {"alpha": 1.0, "beta": 50.0, "base": 0.0}
        """The keywords of `MultiSimilarityLoss`. A resumed run puts its stored ones here."""
        self.most_alike: Tensor | None = None
        """From `find_most_alike`. The training loop sets it."""

    def lacks_headings(self, labels: Tensor) -> bool:
        return bool(matches.headings(labels).isnan().any())

    def find_most_alike(self, described: Iterable[tuple[Tensor, Tensor]], labels: Tensor, width: int) -> Tensor:
        """Each sample's match [n] where headings are missing, from batches of descriptors and their sample numbers."""
        descriptors = torch.empty(len(labels), width, dtype=torch.float16)
        readable = torch.zeros(len(labels), dtype=torch.bool)
        for values, numbers in described:
            descriptors[numbers], readable[numbers] = values.half(), True
        return matches.most_alike_views(descriptors, readable, labels)

    def batches(self, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
        if self.miner_margin is not None and labels.ndim == 2:
            raise ValueError("the miner needs classes, or GSV-Cities' places; got positions")
        return matches.covering_batches(labels, size, generator, self.most_alike)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        loss = require("pytorch_metric_learning.losses", "train").MultiSimilarityLoss(**self.loss_settings)
        if self.miner_margin is not None:
            miner = require("pytorch_metric_learning.miners", "train").MultiSimilarityMiner(self.miner_margin)
            return loss(outputs, indices_tuple=miner(outputs, labels))
        matching, differing = matches.pairs(outputs, labels)
        pairs = (*matching.nonzero(as_tuple=True), *differing.nonzero(as_tuple=True))
        return loss(outputs, indices_tuple=tuple(indices.to(outputs.device) for indices in pairs))

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        everything = torch.arange(len(outputs))
        if self._is_query is None:
            queries = database = everything
            possible_answers = len(database) - 1  # No photo finds itself.
        else:
            is_query = self._is_query[numbers]
            queries, database = everything[is_query], everything[~is_query]
            possible_answers = len(database)
        hits, candidates, points = [], outputs[database].T, matches.points(labels)
        for block in queries.split(256):
            cosines = (outputs[block] @ candidates).masked_fill_(block[:, None] == database, -2)
            best = database[cosines.topk(min(5, possible_answers)).indices]
            hits.append((points[best] - points[block, None]).norm(dim=2) <= FAR)
        return _hit_rates("recall@", torch.cat(hits))


def shuffled_batches(count: int, size: int, generator: torch.Generator) -> list[Tensor]:
    """Of nearly equal size: a last batch of one would be a noisy step, and break batch norm."""
    return list(torch.randperm(count, generator=generator).tensor_split(math.ceil(count / size)))


def _hit_rates(prefix: str, hits: Tensor) -> dict[str, float]:
    depths = (1, 5)
    rates = recall_at(depths, map(np.flatnonzero, hits.cpu().numpy()))
    return {f"{prefix}{depth}": rate for depth, rate in zip(depths, rates, strict=True)}
