"""Which samples show the same thing, by their labels: classes [n], positions [n,2], or those and headings [n,3]."""

import numpy as np
import torch
from torch import Tensor

from ..data.places import FAR, NEAR
from ..extras import require
from ..layers.devices import off_mps

# Degrees between two views that match, as in Mapillary SLS.
_TURN = 40.0
_GROUP = 4


def points(labels: Tensor) -> Tensor:
    """Positions in metres. Classes become places that lie far apart."""
    labels = off_mps(labels)
    return labels[:, :2] if labels.ndim == 2 else labels[:, None].double() * 10 * FAR


def headings(labels: Tensor) -> Tensor:
    """[n] in degrees, NaN where unknown. The photos of a class count as facing one way."""
    labels = off_mps(labels)
    if labels.ndim == 2 and labels.shape[1] == 3:
        return labels[:, 2]
    are_classes = labels.ndim == 1
    return labels.new_full((len(labels),), 0 if are_classes else torch.nan, dtype=torch.float64)


def pairs(descriptors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Masks [B,B] of the pairs that match and of those that differ. Near views that face apart are in neither."""
    distances = (points(labels)[:, None] - points(labels)).norm(dim=2)
    near = (distances <= NEAR).fill_diagonal_(False)
    turns = _turn(headings(labels)[:, None], headings(labels))
    matching, unsure = near & (turns <= _TURN), near & turns.isnan()
    cosines = (descriptors @ descriptors.T).detach().to(unsure.device).masked_fill(~unsure, -torch.inf)
    most_alike = torch.zeros_like(unsure).scatter_(1, cosines.argmax(1, keepdim=True), True)
    return matching | (unsure & most_alike), distances > FAR


def most_alike_views(descriptors: Tensor, readable: Tensor, labels: Tensor) -> Tensor:
    """For each sample, the most similar of its neighbours that may face any way, or -1. `readable` is a mask [n]."""
    neighbourhood, found = _Neighbourhood(labels), torch.full((len(labels),), -1)
    for anchor in readable.nonzero()[:, 0].tolist():
        unsure = torch.from_numpy(neighbourhood.around(anchor)[1])
        unsure = unsure[readable[unsure]]
        if len(unsure):
            found[anchor] = unsure[(descriptors[unsure].float() @ descriptors[anchor].float()).argmax()]
    return found


def covering_batches(labels: Tensor, size: int, generator: torch.Generator, most_alike: Tensor | None) -> list[Tensor]:
    """Batches that hold every sample, in groups of one and up to three of its matches, and two groups at least."""
    random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    neighbourhood, covered = _Neighbourhood(labels), np.zeros(len(labels), bool)
    batches: list[list[np.ndarray]] = [[]]
    for anchor in random.permutation(len(labels)).tolist():
        if covered[anchor]:
            continue
        matching, unsure = neighbourhood.around(anchor)
        if most_alike is not None:
            unsure = unsure[unsure == int(most_alike[anchor])]
        others = random.permutation(np.concatenate([matching, unsure]))
        uncovered_first = others[covered[others].argsort(kind="stable")]
        group = np.append(uncovered_first[: _GROUP - 1], anchor)
        covered[group] = True
        if len(batches[-1]) >= 2 and sum(map(len, batches[-1])) + len(group) > size:
            batches.append([])
        batches[-1].append(group)
    if len(batches) > 1 and len(batches[-1]) == 1:
        last = batches.pop()
        batches[-1] += last
    return [torch.from_numpy(np.unique(np.concatenate(groups))) for groups in batches]


class _Neighbourhood:
    def __init__(self, labels: Tensor) -> None:
        self._points, self._headings = points(labels).numpy(), headings(labels)
        self._tree = require("scipy.spatial", "train").cKDTree(self._points)

    def around(self, anchor: int) -> tuple[np.ndarray, np.ndarray]:
        """The other samples nearby that face its way, and those for which a heading is missing."""
        near = np.array(self._tree.query_ball_point(self._points[anchor], NEAR, return_sorted=True), np.int64)
        near = near[near != anchor]
        turns = _turn(self._headings[near], self._headings[anchor]).numpy()
        return near[turns <= _TURN], near[np.isnan(turns)]


def _turn(first: Tensor, second: Tensor) -> Tensor:
    return ((first - second + 180) % 360 - 180).abs()
