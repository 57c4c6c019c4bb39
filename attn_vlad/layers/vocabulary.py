"""From data to a VLAD layer's starting weights: sampling, the centres, and the sharpness α."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .kmeans import kmeans, top_scores

# The original NetVLAD's sample size.
MAX_DESCRIPTORS = 50_000


def sample_rows(blocks: Iterable[Tensor], limit: int, seed: int) -> Tensor:
    """A uniform sample [≤limit, D] of the rows of all `blocks` [n,D]. It holds about twice `limit` rows at most."""
    generator = torch.Generator().manual_seed(seed)
    rows: list[Tensor] = []
    keys: list[Tensor] = []
    cutoff, held = 1.0, 0
    # Each row draws a key, and the smallest keys win.
    for block in blocks:
        for part in block.split(limit):
            drawn = torch.rand(len(part), generator=generator, dtype=torch.float64, device="cpu")
            rows.append(part[(drawn < cutoff).to(part.device)])
            keys.append(drawn[drawn < cutoff])
            held += len(keys[-1])
            if held > 1.5 * limit:
                best = torch.cat(keys).topk(limit, largest=False)
                rows, keys = [torch.cat(rows)[best.indices.to(part.device)]], [best.values]
                cutoff, held = float(best.values[-1]), limit
    if not held:
        raise ValueError("expected at least one unmasked descriptor to initialise from, got none")
    sample = torch.cat(rows)
    sample = sample[torch.cat(keys).argsort()[:limit].to(sample.device)]
    if not sample.isfinite().all():
        raise ValueError("expected finite descriptors to initialise from, got NaN or infinity at unmasked positions")
    return sample


def fit_centres(sample: Tensor, clusters: int, ghosts: int, seed: int) -> Tensor:
    """k-means centres [K+G,D]. The ghosts come last: they are the G centres most like the average descriptor."""
    centres = kmeans(sample, clusters + ghosts, seed)
    if ghosts:
        centres = centres[(centres - sample.mean(0)).norm(dim=1).argsort(descending=True)]
    return centres


def assignment_weights(centres: Tensor, bias: bool) -> tuple[Tensor, Tensor]:
    """W [K,D] and b [K] at α=1: minus the squared distance to each centre, or without a bias the cosine to it."""
    if bias:
        return 2 * centres, -centres.square().sum(1)
    return torch.nn.functional.normalize(centres), centres.new_zeros(len(centres))


def fit_alpha(sample: Tensor, weight: Tensor, bias: Tensor) -> float | None:
    """The α at which a descriptor's best assignment is 100 times its second best, as a geometric mean.

    None where no α does that: with one cluster, or where all centres coincide.
    """
    if len(weight) < 2:
        return None
    top = top_scores(sample, weight, bias, 2).values
    gap = float((top[:, 0] - top[:, 1]).mean())
    return math.log(100) / gap if gap > 1e-5 * float(top.abs().mean()) else None
