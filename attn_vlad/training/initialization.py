"""Setting, from the training data, those parts of a model that are still at their constructor's values."""

import math
from typing import Any

import torch

from ..data.samples import Features
from ..models import Model, fitting
from .batches import Loader
from .recipe import Recipe

_IMAGES, _CLIPS = 512, 128


def has_new_head(model: Model) -> bool:
    return model.head is not None and model.head.needs_fitting


@torch.no_grad()
def initialize(model: Model, loader: Loader, recipe: Recipe) -> None:
    """Fit the reduction, the vocabulary and the head's centre; under a new head alone, only its centre."""
    if not model.needs_fitting and not has_new_head(model):
        return
    order = torch.randperm(len(loader.samples), generator=torch.Generator().manual_seed(recipe.seed))
    order = order[: _CLIPS if loader.has_clips else _IMAGES]
    batches = loader.load(order.tensor_split(math.ceil(len(order) / recipe.batch_size)), shared=False)
    if isinstance(loader.samples, Features):
        features: Any = ((batch.x.float(), batch.mask) for batch in batches)
    else:
        inputs = ((model.preprocessing.normalize(batch.x), batch.mask) for batch in batches)
        features = fitting.each_local_features(model, inputs)
    if model.needs_fitting:
        fitting.fit_to_features(model, features, recipe.seed, recipe.sharpness)
    else:
        fitting.centre_head(model, features)
