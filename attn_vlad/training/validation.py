"""A model's outputs and metrics on a whole data set."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from ..data.labelled import first_few
from ..data.samples import Clips, Samples, WholePhotos
from ..models import Model
from .batches import Batch, Loader, create_accelerator, open_loaders
from .objectives import Classification, Objective
from .pretext import Pretext
from .recipe import Recipe
from .stages import Stage


def evaluate(
    model: Model,
    objective: Objective,
    validation: Samples,
    recipe: Recipe = Recipe(),  # noqa: B008
) -> dict[str, float]:
    """The metrics that `train` would report for `model` as it is, computed by all processes together.

    Args:
        model: a fitted model. It is moved to the GPU, if there is one.
        objective: gives the metrics.
        validation: as for `train`.
        recipe: only its batch size, precision and workers count.

    Examples:
        >>> from attn_vlad.data.samples import Features
        >>> from attn_vlad.training import MetricLearning, evaluate
        >>> model = av.create_model("five_conv", "avg", pretrained=False)
        >>> features, _ = model.local_features(torch.randn(4, 3, 32, 32))
        >>> twins = Features(torch.cat([features, features]).detach(), None, torch.arange(8) % 4)
        >>> evaluate(model, MetricLearning(), twins)["recall@1"]
        100.0
    """
    model.pool.check_fitted("this model")
    classes = getattr(validation, "classes", None)
    if isinstance(objective, Classification) and classes and model.class_names not in (None, classes):
        own = first_few(model.class_names or [])
        raise ValueError(f"the model's classes ({own}) are not the data's ({first_few(classes)})")
    accelerator = create_accelerator()
    with open_loaders(views(validation), accelerator, recipe.workers) as loaders:
        metrics = validate(Stage(model.to(accelerator.device), recipe, frozen=True), objective, loaders)
    return metrics | {"skipped": count_broken(loaders)}


def views(samples: Samples) -> list[Samples]:
    """One data set for each look that validation takes at a sample."""
    return list(samples.views()) if isinstance(samples, Clips) else [samples]


def count_broken(loaders: list[Loader]) -> int:
    return len(set(gather_object([fault for loader in loaders for fault in loader.broken])))


def validate(stage: Stage, objective: Objective, loaders: list[Loader]) -> dict[str, float]:
    """The outputs are averaged over `loaders`, which are of the `views` of one data set."""
    outputs, targets, numbers = _all_results(stage, objective, loaders[0])
    for view in loaders[1:]:
        view_outputs, _, _ = _all_results(stage, objective, view)
        outputs += view_outputs
    return objective.metrics(outputs.div_(len(loaders)), targets, numbers)


def _all_results(stage: Stage, objective: Objective, loader: Loader) -> tuple[Tensor, Tensor, Tensor]:
    outputs, targets, numbers = zip(*each_result(stage, objective, loader), strict=True)
    return torch.cat(outputs), torch.cat(targets), torch.cat(numbers)


@torch.no_grad()
def each_result(stage: Stage, objective: Objective, loader: Loader) -> Iterator[list[Tensor]]:
    """`predict` on the CPU for each unaugmented batch, in eval mode."""
    stage.eval()
    size = stage.recipe.batch_size
    if isinstance(loader.samples, WholePhotos):
        # Some imported models take photos at their full size.
        times_larger = math.prod(loader.sample_shape[1:]) / math.prod(stage.model.preprocessing.size)
        size = math.ceil(size / max(1, round(times_larger)))
    for step, batch in enumerate(loader.in_order(size)):
        yield [part.cpu() for part in predict(stage, objective, loader, batch, step)]


def predict(
    module: nn.Module, objective: Objective, loader: Loader, batch: Batch, seed: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, targets and sample numbers of the whole batch, from all processes."""
    targets = None
    if isinstance(objective, Pretext):
        batch, targets = loader.alter(batch, partial(objective.pose, generator=torch.Generator().manual_seed(seed)))
    outputs, numbers = loader.gather(_outputs(module, batch).float(), batch)
    return outputs, loader.labels[numbers] if targets is None else targets, numbers


def _outputs(module: nn.Module, batch: Batch) -> Tensor:
    if batch.sizes is None:
        return module(batch.x, batch.mask)
    sizes, kinds = batch.sizes.unique(dim=0, return_inverse=True)
    parts = [module(batch.x[kinds == kind, :, :h, :w], None) for kind, (h, w) in enumerate(sizes.tolist())]
    order_of_parts = kinds.argsort(stable=True)
    return torch.cat(parts)[order_of_parts.argsort()]
