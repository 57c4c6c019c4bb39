"""Several models side by side, as one."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ..backbones import Backbone, Preprocessing
from ..layers import AveragePool
from .model import Model
from .saving import model_config


def combine_models(models: Sequence[Model]) -> Model:
    """One model whose unit descriptor joins those of copies of `models`, each with its own pre-processing.

    Its own input is RGB [B,3,H,W] from 0 to 1, stretched to the largest size among theirs. Its output is
    [B, the sum of their descriptor sizes]. `fit_whitening` shortens that, and `reset_head` adds a classifier.

    Examples:
        >>> members = [av.create_model(name, "avg", pretrained=False) for name in ("test_resnet", "test_vit")]
        >>> av.combine_models(members)(torch.rand(2, 3, 160, 160)).shape  # 96 + 64
        torch.Size([2, 160])
    """
    if not models or not all(isinstance(model, Model) for model in models):
        raise TypeError("expected a list of models from create_model, replace_pooling or load_model")
    for place, model in enumerate(models):
        model.pool.check_fitted(f"model {place}")
        if model.backbone.takes_clips:
            raise ValueError(f"expected models for images, but model {place} takes video clips only")
    members = [copy.deepcopy(model).reset_head(0) for model in models]
    backbone = Ensemble(members)
    return Model(backbone, AveragePool(backbone.dim, layout="channels_last")).train(members[0].training)


class Ensemble(Backbone):
    """Images [B,3,H,W] from 0 to 1, to the members' descriptors as one map [B,D,1,1]."""

    fixed_size = True

    def __init__(self, members: Sequence[Model]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.dim, self.position_axes = sum(member.descriptor_size for member in members), 2
        finest = max((member.preprocessing for member in members), key=lambda rule: math.prod(rule.size))
        self.preprocessing = Preprocessing((0.0,) * 3, (1.0,) * 3, finest.size, "stretch")

    def parts(self) -> list[Model]:
        return [member for member in self.members if isinstance(member, Model)]

    @property
    def config(self) -> dict[str, Any]:
        return {"kind": "ensemble", "members": [model_config(member) for member in self.parts()]}

    def networks(self) -> list[Backbone]:
        return [network for member in self.parts() for network in member.backbone.networks()]

    def reset_parameters(self) -> None:
        for member in self.parts():
            member.reset_parameters()

    def lower_precision(self, dtype: torch.dtype) -> torch.dtype:
        for member in self.parts():
            member.backbone.lower_precision(dtype)
        return torch.float32

    def forward(self, images: Tensor) -> Tensor:
        descriptors = []
        for member in self.parts():
            x = _prepared(images, member.preprocessing).to(member.backbone.like_weights().dtype)
            descriptors.append(member.describe_features(member.local_features(x)[0].to(images.dtype)))
        return torch.cat(descriptors, 1)[..., None, None]


def _prepared(images: Tensor, rule: Preprocessing) -> Tensor:
    size, pixels = rule.size_for(int(images.shape[2]), int(images.shape[3])), 255 * images.float()
    if size != images.shape[2:]:
        pixels = interpolate(pixels, size, mode="bilinear", antialias=True)
    if len(rule.mean) == 1:
        from torchvision.transforms.functional import rgb_to_grayscale

        pixels = rgb_to_grayscale(pixels)
    return rule.normalize(pixels)
