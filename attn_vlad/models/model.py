"""Backbone, pooling and head as one module."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..backbones import Backbone, Preprocessing, evaluating
from ..files import PathLike
from ..layers import VLAD, ActionVLAD, AttnVLAD, AveragePool, GeM, GhostVLAD, NetVLAD, Whitening
from ..layers.inputs import Batches, check_count, each_batch, flatten
from ..layers.vocabulary import MAX_DESCRIPTORS, principal_axes, sample_rows
from ..ops import full_precision, wide
from ..ops.reference import unit

POOLS: dict[str, Any] = {
    "attn_vlad": AttnVLAD,
    "netvlad": NetVLAD,
    "ghost_vlad": GhostVLAD,
    "action_vlad": ActionVLAD,
    "avg": AveragePool,
    "gem": GeM,
}


class Head(nn.Linear):
    """A linear classifier on vectors less their `centre`. Pooled vectors share a large mean, which slows learning."""

    centre: Tensor

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes)
        self.register_buffer("centre", torch.zeros(in_features))

    def forward(self, input: Tensor, dropout: float = 0.0) -> Tensor:
        return super().forward(nn.functional.dropout(input - self.centre, dropout, self.training))


class Model(nn.Module):
    """Images [B,C,H,W] or clips [B,C,T,H,W], normalised as `preprocessing` says, to logits or unit descriptors.

    The parts run in this order: `backbone`, `reduce`, `pool`, `whitening`, `head`. All but the backbone and the pool
    may be None. Build one with `create_model` or `replace_pooling`.
    """

    def __init__(
        self, backbone: Backbone, pool: VLAD | AveragePool, num_classes: int = 0, whitening: Whitening | None = None
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.reduce = nn.Linear(backbone.dim, pool.dim) if pool.dim != backbone.dim else None
        self.pool = pool
        self.whitening = whitening
        self.head: Head | None
        self.reset_head(num_classes)

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    @property
    def num_classes(self) -> int:
        return 0 if self.head is None else self.head.out_features

    @property
    def descriptor_size(self) -> int:
        return (self.whitening or self.pool).out_features

    @property
    def out_features(self) -> int:
        return self.num_classes or self.descriptor_size

    @property
    def has_random_centroids(self) -> bool:
        return isinstance(self.pool, VLAD) and self.pool.has_random_centroids

    def reset_head(self, num_classes: int) -> Self:
        """Give the model a new classifier, or with 0 classes none."""
        check_count("num_classes", num_classes, least=0)
        like = next(self.backbone.parameters())
        self.head = Head(self.descriptor_size, num_classes).to(like).train(self.training) if num_classes else None
        return self

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """[B, out_features]. For clips, `mask` [B,T] is True at the frames to use."""
        features, mask = self.local_features(x, mask)
        return self.describe_features(features, mask) if self.head is None else self.classify_features(features, mask)

    def describe(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit descriptors [B, descriptor_size], with or without a head."""
        return self.describe_features(*self.local_features(x, mask))

    def local_features(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The backbone's output with channels last, [B,(T,)h,w,D] or [B,(T,)N,D], and its mask [B,T]."""
        self._check(x, mask)
        if x.ndim == 4:
            return _channels_last(self.backbone(x)), None
        if self.backbone.takes_clips:
            if mask is None:
                return _channels_last(self.backbone(x)), None
            features = _channels_last(self.backbone(torch.where(mask[:, None, :, None, None], x, 0)))
            if features.ndim == 3:
                return features, None  # Tokens mix all frames, so the padding stays black frames.
            return features, self.backbone.frame_mask(mask, features.shape[1])
        frames = x.transpose(1, 2)
        if mask is None or (torch.compiler.is_compiling() and not self.training):
            frames = frames if mask is None else torch.where(mask[..., None, None, None], frames, 0)
            return _channels_last(self.backbone(_interleaved(frames.flatten(0, 1)))).unflatten(
                0, frames.shape[:2]
            ), mask
        # Padding stays out of the backbone, and so out of its batch statistics.
        used = _channels_last(self.backbone(_interleaved(frames[mask])))
        return used.new_zeros(*mask.shape, *used.shape[1:]).index_put((mask,), used), mask

    def describe_features(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit descriptors from the result of `local_features`."""
        pooled = self._pool(features, mask)
        return pooled if isinstance(self.pool, VLAD) or self.whitening else _unit(pooled)

    def classify_features(self, features: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        """Logits from the result of `local_features`."""
        assert self.head is not None
        return self.head(self._pool(features, mask), dropout)

    @torch.no_grad()
    def init_from_data(
        self, batches: Batches, *, seed: int = 0, sharpness: float = 1.0, max_descriptors: int = MAX_DESCRIPTORS
    ) -> Self:
        """Set the reduction by PCA, the pooling by k-means and the head's centre, from images or clips.

        Each batch is a tensor or a tuple such as (x, labels) or (x, mask). See `VLAD.init_from_data` for the rest.
        """
        features = self.each_local_features(batches)
        return self.init_from_local_features(features, seed=seed, sharpness=sharpness, max_descriptors=max_descriptors)

    @torch.no_grad()
    def init_from_local_features(
        self,
        batches: Iterable[tuple[Tensor, Tensor | None]],
        *,
        seed: int = 0,
        sharpness: float = 1.0,
        max_descriptors: int = MAX_DESCRIPTORS,
    ) -> Self:
        """`init_from_data` from results of `local_features`."""
        for_centre: list[tuple[Tensor, Tensor | None]] = []

        def rows() -> Iterator[Tensor]:
            for features, mask in batches:
                if (
                    self.head is not None
                    and sum(kept.numel() for kept, _ in for_centre) < max_descriptors * self.backbone.dim
                ):
                    for_centre.append((features, mask))
                yield flatten(features, self.backbone.dim, "channels_last", self._kept(features, mask)).rows()

        self.init_from_sample(sample_rows(rows(), max_descriptors, seed), seed=seed, sharpness=sharpness)
        return self.centre_head(for_centre)

    @torch.no_grad()
    def centre_head(self, batches: Iterable[tuple[Tensor, Tensor | None]]) -> Self:
        """Set the head's centre, if there is a head, from results of `local_features`."""
        if self.head is not None:
            self.head.centre.copy_(torch.cat([self._pool(*batch) for batch in batches]).mean(0))
        return self

    @torch.no_grad()
    def fit_whitening(self, batches: Batches, out_features: int, *, shrinkage: float | None = None) -> Self:
        """Reduce the descriptors to `out_features` by `Whitening.fit` on those of `batches` of images or clips."""
        if self.head is not None:
            raise ValueError("whitening would not fit this model's head; call reset_head(0) first")
        if self.has_random_centroids:
            raise ValueError("this model has random centroids; call its init_from_data first")
        pooled = (_unit(self._unwhitened(*batch)) for batch in self.each_local_features(batches))
        self.whitening = Whitening.fit(pooled, out_features, shrinkage=shrinkage)
        return self

    @torch.no_grad()
    def init_from_sample(self, sample: Tensor, *, seed: int = 0, sharpness: float = 1.0) -> Self:
        """Set the reduction and the pooling from a sample [n,D] of the backbone's local descriptors."""
        with full_precision(sample):
            sample = sample.to(wide(sample.dtype))
            if self.reduce is not None:
                mean = sample.mean(0)
                axes = principal_axes(sample - mean, self.pool.dim)
                self.reduce.weight.copy_(axes)
                self.reduce.bias.copy_(-axes @ mean)
                sample = (sample - mean) @ axes.T
            if isinstance(self.pool, VLAD):
                self.pool.init_from_data(
                    sample[None], seed=seed, sharpness=sharpness, max_descriptors=max(len(sample), MAX_DESCRIPTORS)
                )
        return self

    def save_pretrained(self, folder: PathLike) -> None:
        """Write config.json and model.safetensors, which `load_model` reads."""
        from .saving import save_model

        save_model(self, folder)

    def each_local_features(self, batches: Batches) -> Iterator[tuple[Tensor, Tensor | None]]:
        """`local_features` of any batches, on the model's device and in eval mode."""
        like = next(self.backbone.parameters())
        with evaluating(self):
            for part in self.backbone.modules():
                # A batch norm that has seen no data has only the batch's statistics to go by, as in training.
                if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.running_var is not None:
                    part.train(bool((part.running_var == 1).all()))
            for batch, batch_mask in each_batch(batches):
                # In small steps, since a caller may hand over all images as one tensor.
                steps = len(batch) // 32 + 1
                for step, x in enumerate(batch.tensor_split(steps)):
                    x = x.to(like) if x.is_floating_point() else x
                    mask = None if batch_mask is None else batch_mask.tensor_split(steps)[step].to(like.device)
                    yield self.local_features(x, mask)

    def _pool(self, features: Tensor, mask: Tensor | None) -> Tensor:
        pooled = self._unwhitened(features, mask)
        if self.whitening is None:
            return pooled
        return self.whitening(pooled if isinstance(self.pool, VLAD) else _unit(pooled))

    def _unwhitened(self, features: Tensor, mask: Tensor | None) -> Tensor:
        mask = self._kept(features, mask)
        if self.reduce is not None:
            features = self.reduce(features)
        is_clip = features.ndim - self.backbone.position_axes > 2
        if not is_clip or not isinstance(self.pool, NetVLAD | GhostVLAD):
            return self.pool(features, mask)
        # Over all frames at once, these two would be ActionVLAD.
        frames = self.pool(features.flatten(0, 1), None if mask is None else mask.flatten(0, 1))
        return _unit(frames.unflatten(0, features.shape[:2]).sum(1))

    def _kept(self, features: Tensor, mask: Tensor | None) -> Tensor | None:
        """The frame mask, narrowed to the positions that the backbone finds informative."""
        if (informative := self.backbone.informative(features)) is None:
            return mask
        return informative if mask is None else informative & mask[(..., *[None] * (informative.ndim - 2))]

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        channels = len(self.preprocessing.mean)
        ranks = (5,) if self.backbone.takes_clips else (4, 5)
        if x.ndim not in ranks or x.shape[1] != channels:
            images = "" if self.backbone.takes_clips else f"images [B,{channels},H,W] or "
            raise ValueError(f"expected {images}clips [B,{channels},T,H,W], got shape {list(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"expected floating-point input, got {x.dtype}; see `model.preprocessing.normalize`")
        if mask is not None and (x.ndim != 5 or mask.shape != (x.shape[0], x.shape[2]) or mask.dtype != torch.bool):
            raise ValueError(
                f"expected a bool mask [B,T] beside clips [B,C,T,H,W], got {mask.dtype} {list(mask.shape)} "
                f"beside {list(x.shape)}"
            )


def _channels_last(features: Tensor) -> Tensor:
    return features if features.ndim == 3 else features.movedim(1, -1)


def _interleaved(frames: Tensor) -> Tensor:
    """Convolutions and pooling run faster with the channels adjacent in memory."""
    return frames.contiguous(memory_format=torch.channels_last)


def _unit(vectors: Tensor) -> Tensor:
    return unit(vectors.to(wide(vectors.dtype))).to(vectors.dtype)
