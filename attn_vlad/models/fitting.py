"""Setting a model's reduction, pool, whitening and head's centre from data."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..backbones import evaluating
from ..layers import Whitening
from ..layers.inputs import Batches, each_batch, flatten
from ..layers.vocabulary import MAX_DESCRIPTORS, sample_rows
from ..ops import full_precision, private, wide
from .network import Network

type Features = Iterable[tuple[Tensor, Tensor | None]]
"""Results of `local_features`."""


def each_local_features(model: Network, batches: Batches) -> Iterator[tuple[Tensor, Tensor | None]]:
    """`local_features` of any batches, on the model's device and in eval mode."""
    like = model.backbone.like_weights()
    with evaluating(model):
        for part in model.backbone.modules():
            # A batch norm that has seen no data has only the batch's statistics to go by, as in training.
            if isinstance(part, private.BatchNorm) and part.running_var is not None:
                part.train(bool((part.running_var == 1).all()))
        for batch, batch_mask in each_batch(batches):
            # In small steps, since a caller may hand over all images as one tensor.
            steps = len(batch) // 32 + 1
            for step, x in enumerate(batch.tensor_split(steps)):
                x = x.to(like) if x.is_floating_point() else x
                mask = None if batch_mask is None else batch_mask.tensor_split(steps)[step].to(like.device)
                yield model.local_features(x, mask)


@torch.no_grad()
def fit_to_features(
    model: Network, batches: Features, seed: int, sharpness: float, max_descriptors: int = MAX_DESCRIPTORS
) -> None:
    """Set the reduction, the pool and the head's centre."""
    for_centre: list[tuple[Tensor, Tensor | None]] = []

    def rows() -> Iterator[Tensor]:
        for features, mask in batches:
            held = sum(kept.numel() for kept, _ in for_centre)
            if model.head is not None and held < max_descriptors * model.backbone.dim:
                for_centre.append((features, mask))
            patches = model.patches(features)
            yield flatten(patches, model.backbone.dim, "channels_last", model.position_mask(patches, mask)).rows()

    fit_to_sample(model, sample_rows(rows(), max_descriptors, seed), seed, sharpness)
    centre_head(model, for_centre)


@torch.no_grad()
def fit_to_sample(model: Network, sample: Tensor, seed: int, sharpness: float) -> None:
    """Set the reduction and the pool from a sample [n,D] of the backbone's local descriptors."""
    with full_precision(sample):
        sample = sample.to(wide(sample.dtype))
        if model.reduce is not None:
            sample = model.reduce.fit(sample)
        limit = max(len(sample), MAX_DESCRIPTORS)
        model.pool.init_from_data(
            model.pool.arranged(sample[None]), seed=seed, sharpness=sharpness, max_descriptors=limit
        )
    model.pool.needs_fitting = False


@torch.no_grad()
def centre_head(model: Network, batches: Features) -> None:
    """Set the head's centre, if there is a head."""
    if model.head is not None:
        with evaluating(model):
            model.head.centre.copy_(torch.cat([model.head_input(*batch) for batch in batches]).mean(0))
        model.head.needs_fitting = False


@torch.no_grad()
def fit_whitening(model: Network, batches: Batches, out_features: int, shrinkage: float | None) -> None:
    if model.head is not None:
        raise ValueError("whitening would not fit this model's head; call reset_head(0) first")
    model.pool.check_fitted("this model")
    pooled = (model.unit_pooled(*batch) for batch in each_local_features(model, batches))
    model.whitening = Whitening.fit(pooled, out_features, shrinkage=shrinkage)
