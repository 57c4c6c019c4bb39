"""One stage of a run: which parts train, in which mode and at which rates."""

import math
from typing import Self

import torch
from torch import Tensor, nn

from ..models import Model
from .recipe import Recipe

_WARM_UP = 0.05


class Stage(nn.Module):
    """The model as one stage runs it: on uint8 pixels, or on cached features."""

    def __init__(self, model: Model, recipe: Recipe, frozen: bool) -> None:
        super().__init__()
        self.model, self._recipe, self._frozen = model, recipe, frozen

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        features, mask = (x, mask) if x.is_floating_point() else self.local_features(x, mask)
        if self.model.head is None:
            return self.model.describe_features(features.float(), mask)
        return self.model.classify_features(features.float(), mask)

    def local_features(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self.model.preprocessing.normalize(pixels)
        return self.model.local_features(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x, mask)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._frozen:
            self.model.backbone.eval()
        elif self._recipe.freeze_batch_norm:
            for part in self.model.backbone.modules():
                if isinstance(part, nn.modules.batchnorm._BatchNorm):
                    part.eval()
        return self

    def optimizer(self) -> torch.optim.Optimizer:
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad:
                part, recipe = name.partition(".")[0], self._recipe
                is_vocabulary = name.startswith(("pool.centroids", "pool.assign."))
                rate = recipe.backbone_lr if part == "backbone" else recipe.pool_lr if is_vocabulary else recipe.head_lr
                decays = parameter.ndim > 1 and part in ("backbone", "head")
                groups.setdefault((rate, recipe.weight_decay * decays), []).append(parameter)
        if not groups:
            raise ValueError("this stage has nothing to train; with average pooling and no head, set frozen_epochs=0")
        return torch.optim.AdamW(
            [
                {"params": params, "lr": rate, "peak_lr": rate, "weight_decay": decay}
                for (rate, decay), params in groups.items()
            ],
            fused=True,
        )


def set_rates(optimizer: torch.optim.Optimizer, step: int, steps: int) -> None:
    """The schedule is a function of the step alone, so a checkpoint need not hold it."""
    factor = min(1, (step + 1) / (_WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
    for group in optimizer.param_groups:
        group["lr"] = group["peak_lr"] * factor
