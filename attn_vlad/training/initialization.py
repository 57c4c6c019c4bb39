"""Setting, from the training data, those parts of a model that are still at their constructor's values."""

from typing import Any

import torch

from ..data.samples import Features
from ..layers import VLAD
from ..models import Model
from .batches import Loader
from .recipe import Recipe

_IMAGES, _CLIPS = 512, 128


@torch.no_grad()
def initialize(model: Model, loader: Loader, recipe: Recipe) -> None:
    """Fit the reduction, the vocabulary and the head's centre; under a new head alone, only its centre."""
    has_new_head = model.head is not None and not model.head.centre.any()
    has_new_pooling = model.has_random_centroids if isinstance(model.pool, VLAD) else _has_new_reduction(model)
    if not has_new_pooling and not has_new_head:
        return
    order = torch.randperm(len(loader.samples), generator=torch.Generator().manual_seed(recipe.seed))
    order = order[: _CLIPS if loader.has_clips else _IMAGES]
    batches = loader.load(order.tensor_split(-(-len(order) // recipe.batch_size)), shared=False)
    if isinstance(loader.samples, Features):
        features: Any = ((batch.x.float(), batch.mask) for batch in batches)
    else:
        features = model.each_local_features((model.preprocessing.normalize(b.x), b.mask) for b in batches)
    if has_new_pooling:
        model.init_from_local_features(features, seed=recipe.seed, sharpness=recipe.sharpness)
    else:
        model.centre_head(features)


def _has_new_reduction(model: Model) -> bool:
    """A new linear layer's weights lie within ±1/√D. Principal axes have unit length, so theirs do not."""
    return model.reduce is not None and bool(model.reduce.weight.abs().max() <= model.reduce.in_features**-0.5)
