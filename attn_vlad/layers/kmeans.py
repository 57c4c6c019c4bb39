"""Seeded k-means++ on any device."""

import math

import torch
from torch import Tensor

from ..ops.products import product

# Elements of the largest [points, clusters] tensor.
_BLOCK = 1 << 21


@torch.no_grad()
def kmeans(points: Tensor, clusters: int, seed: int = 0, iterations: int = 100) -> Tensor:
    """Centres [K,D] of `points` [n,D]. It stops early once under 0.2% of the points change cluster."""
    if len(points) < clusters:
        raise ValueError(f"expected at least {clusters} descriptors for {clusters} clusters, got {len(points)}")
    generator = torch.Generator().manual_seed(seed)
    subset = torch.randperm(len(points), generator=generator, device="cpu")[: 128 * clusters]
    centres = _spread_out(points[subset.to(points.device)], clusters, generator)

    sums, counts = torch.zeros_like(centres), centres.new_zeros(clusters)
    labels = torch.full((len(points),), -1, device=points.device)
    ids = torch.arange(clusters, device=points.device)[:, None]
    for _ in range(iterations):
        previous = labels
        labels = top_scores(points, centres, -centres.square().sum(1) / 2, 1).indices[:, 0]
        moved = (labels != previous).nonzero()[:, 0]
        # Only the points that moved change the sums. A product, unlike `index_add_`, repeats exactly on a GPU.
        for rows in moved.split(max(1, _BLOCK // max(clusters, points.shape[1]))):
            change = (labels[rows] == ids).to(points.dtype) - (previous[rows] == ids).to(points.dtype)
            sums += product(change, points[rows][None])[0]
            counts += change.sum(1)
        centres = torch.where(counts[:, None] > 0, sums / counts[:, None], centres)
        if len(moved) <= 0.002 * len(points):
            break
    return centres


def top_scores(points: Tensor, weight: Tensor, bias: Tensor, count: int) -> torch.return_types.topk:
    """The `count` largest entries [n,count] of each row of `points`·`weight`ᵀ + `bias`, in bounded memory."""
    values, indices = [], []
    for block in points.split(max(1, _BLOCK // len(weight))):
        scores = product(block, weight.T.contiguous()[None])[0].add_(bias)
        top = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
        values.append(top.values)
        indices.append(top.indices)
    return torch.return_types.topk((torch.cat(values), torch.cat(indices)))


def _spread_out(points: Tensor, clusters: int, generator: torch.Generator) -> Tensor:
    """Greedy k-means++: of a few points drawn by squared distance, keep the one that lowers the cost most."""
    trials = 2 + int(math.log(clusters))
    draws = torch.rand(clusters, trials, generator=generator, dtype=points.dtype, device="cpu").to(points.device)
    squares = points.square().sum(1)
    distances = (points - points[0]).square().sum(1)
    chosen = [torch.zeros((), dtype=torch.long, device=points.device)]
    for draw in draws[1:]:
        # On the CPU, since a GPU's cumulative sum does not repeat exactly.
        total = distances.cpu().cumsum(0).to(points.device)
        candidates = torch.searchsorted(total, draw * total[-1]).clamp_max(len(points) - 1)
        to_candidates = squares - 2 * product(points[candidates], points.T[None])[0] + squares[candidates, None]
        outcomes = torch.minimum(distances, to_candidates.clamp_min(0))
        best = outcomes.sum(1).argmin()
        distances = outcomes[best]
        chosen.append(candidates[best])
    return points[torch.stack(chosen)]
