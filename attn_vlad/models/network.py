"""What a model computes: backbone, reduction, pool, whitening and head."""

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..backbones import Backbone, Preprocessing
from ..layers import Pooling, Whitening
from ..layers.inputs import check_count
from ..layers.pooling import Role
from ..ops import wide
from ..ops.reference import unit
from . import frames
from .parts import Head, Reduction

type ModelRole = Role | Literal["backbone", "whitening", "head"]


class Network(nn.Module):
    """The forward pass of a `Model`, which adds fitting and saving to it."""

    class_names: list[str] | None = None
    """One for each logit, if they are known. They are saved with the model."""

    def __init__(
        self, backbone: Backbone, pool: Pooling, num_classes: int = 0, whitening: Whitening | None = None
    ) -> None:
        super().__init__()
        if not isinstance(backbone, Backbone) or not isinstance(pool, Pooling):
            raise TypeError(
                f"expected an av.Backbone and an av.Pooling, got {type(backbone).__name__} and {type(pool).__name__}"
            )
        backbone.find_shape()
        self.backbone = backbone
        self.reduce = Reduction(backbone.dim, pool.dim) if pool.dim != backbone.dim else None
        self.pool = pool
        self.whitening = whitening
        self.head: Head | None
        self.reset_head(num_classes)

    @property
    def preprocessing(self) -> Preprocessing:
        """How a photo must be resized and normalised for this model."""
        return self.backbone.preprocessing

    @property
    def num_classes(self) -> int:
        """The number of logits, or 0 without a head."""
        return 0 if self.head is None else self.head.out_features

    @property
    def descriptor_size(self) -> int:
        """The length of what `describe` gives."""
        return (self.whitening or self.pool).out_features

    @property
    def out_features(self) -> int:
        """The length of what `forward` gives."""
        return self.num_classes or self.descriptor_size

    @property
    def uses_class_token(self) -> bool:
        """Whether the pool wants a class token, and the backbone has one."""
        return self.pool.takes_class_token and self.backbone.has_class_token

    def reset_head(self, num_classes: int) -> Self:
        """Give the model a new classifier, or with 0 classes none."""
        check_count("num_classes", num_classes, least=0)
        self.head, self.class_names = None, None
        if num_classes:
            self.head = Head(self.descriptor_size, num_classes).to(self.backbone.like_weights()).train(self.training)
        return self

    def reset_parameters(self) -> None:
        """Give every part random weights, the backbone too."""
        part: Any
        for part in self.children():
            part.reset_parameters()

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Logits [B, num_classes], or without a head unit descriptors [B, descriptor_size].

        Args:
            x: normalised images [B,C,H,W] or clips [B,C,T,H,W].
            mask: for clips, [B,T]. It is True at the frames to use.
        """
        features, mask = self.local_features(x, mask)
        return self.describe_features(features, mask) if self.head is None else self.classify_features(features, mask)

    def describe(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit descriptors [B, descriptor_size], with or without a head. The arguments are those of `forward`."""
        return self.describe_features(*self.local_features(x, mask))

    def local_features(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The backbone's output with channels last, [B,(T,)h,w,D] or [B,(T,)N,D], and its mask [B,T].

        If the model `uses_class_token`, each map has one more row for that. `patches` leaves it out.
        """
        return frames.local_features(self.backbone, x, mask, self.uses_class_token)

    def patches(self, features: Tensor) -> Tensor:
        """The local descriptors alone, from the result of `local_features`."""
        return frames.split_class_token(features)[0] if self.uses_class_token else features

    def describe_features(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        """Unit descriptors [B, descriptor_size] from the result of `local_features`."""
        pooled = self.unit_pooled(features, mask)
        return pooled if self.whitening is None else self.whitening(pooled)

    def classify_features(self, features: Tensor, mask: Tensor | None = None, dropout: float = 0.0) -> Tensor:
        """Logits [B, num_classes] from the result of `local_features`."""
        assert self.head is not None
        return self.head(self.head_input(features, mask), dropout)

    def head_input(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """What the head classifies, [B, descriptor_size], from the result of `local_features`."""
        return self._pooled(features, mask) if self.whitening is None else self.describe_features(features, mask)

    def unit_pooled(self, features: Tensor, mask: Tensor | None) -> Tensor:
        """The unit descriptors [B, pool.out_features] before any whitening, from the result of `local_features`."""
        pooled = self._pooled(features, mask)
        return pooled if self.pool.gives_unit_vectors else _unit(pooled)

    def position_mask(self, patches: Tensor, mask: Tensor | None) -> Tensor | None:
        """Which of `patches` [B,...,D] count, as [B,...]: those of used frames that the backbone finds informative."""
        informative = self.backbone.informative(patches)
        if mask is None:
            return informative
        frames_used = mask[(..., *[None] * (patches.ndim - 1 - mask.ndim))].expand(patches.shape[:-1])
        return frames_used if informative is None else informative & frames_used

    def parameter_roles(self) -> dict[str, ModelRole]:
        """Each parameter's part of the model by name, or in the pool and the reduction its `Role`."""
        parts: dict[str, ModelRole] = {
            "backbone": "backbone",
            "reduce": "vocabulary",
            "whitening": "whitening",
            "head": "head",
        }
        pool_roles, roles = self.pool.parameter_roles(), {}
        for name, _ in self.named_parameters():
            part, _, inner = name.partition(".")
            roles[name] = pool_roles[inner] if part == "pool" else parts[part]
        return roles

    def _pooled(self, features: Tensor, mask: Tensor | None) -> Tensor:
        used = self.position_mask(self.patches(features), mask)
        if self.reduce is not None:
            features = self.reduce(features)
        is_clip = features.ndim - self.backbone.position_axes > 2
        if not is_clip or not self.pool.pools_frames_apart:
            return self._call_pool(features, used, mask)
        used_by_frame = None if used is None else used.flatten(0, 1)
        each_frame = self._call_pool(features.flatten(0, 1), used_by_frame, None).unflatten(0, features.shape[:2])
        if mask is not None:
            each_frame = torch.where(mask[..., None], each_frame, 0)
        return _unit(each_frame.sum(1))

    def _call_pool(self, features: Tensor, used: Tensor | None, frames_used: Tensor | None) -> Tensor:
        if not self.uses_class_token:
            return self.pool(self.pool.arranged(features), used)
        features, token = frames.split_class_token(features)
        if token.ndim == 3:
            counted = torch.ones_like(token[..., :1]) if frames_used is None else frames_used[..., None].to(token)
            token = (token * counted).sum(1) / counted.sum(1).clamp_min(1)
        return self.pool(self.pool.arranged(features), used, class_token=token)


def _unit(vectors: Tensor) -> Tensor:
    return unit(vectors.to(wide(vectors.dtype))).to(vectors.dtype)
