"""A frozen backbone's features, computed once."""

import math

import torch
from torch import Tensor

from ..data.samples import Features, WholePhotos
from .batches import Loader
from .reporting import Reporter
from .stages import Stage


@torch.no_grad()
def cached(loaders: list[Loader], stage: Stage, reporter: Reporter) -> list[Loader]:
    """Loaders of the backbone's features if those fit in the recipe's `cache_gb`, else `loaders` themselves.

    Whole photos differ in shape, and are never cached.
    """
    if isinstance(loaders[0].samples, Features):
        return loaders
    stage.eval()
    probe = next(loaders[0].in_order(1))
    features, mask = stage.local_features(probe.x, probe.mask)
    uniform = [loader for loader in loaders if not isinstance(loader.samples, WholePhotos)]
    if features.nbytes * sum(len(loader.samples) for loader in uniform) > 1e9 * stage.recipe.cache_gb:
        return loaders
    return [_cache(loader, stage, reporter, features, mask) if loader in uniform else loader for loader in loaders]


def _cache(loader: Loader, stage: Stage, reporter: Reporter, like: Tensor, like_mask: Tensor | None) -> Loader:
    count, size = len(loader.samples), stage.recipe.batch_size
    cache = Features(
        torch.empty(count, *like.shape[1:], dtype=like.dtype),
        None if like_mask is None else torch.empty(count, like_mask.shape[1], dtype=torch.bool),
        loader.samples.labels,
    )
    cache.absent = set(range(count))
    for batch in reporter.track(loader.in_order(size), math.ceil(count / size), "caching features"):
        results = stage.local_features(batch.x, batch.mask)
        for target, values in zip((cache.features, cache.masks), results, strict=True):
            if target is not None and values is not None:
                values, numbers = loader.gather(values, batch)
                target[numbers.cpu()] = values.cpu()
                cache.absent -= set(numbers.tolist())
    return Loader(cache, loader.accelerator, 0)
