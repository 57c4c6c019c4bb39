"""The model as one stage of a run computes it: in which mode and which precision."""

from typing import Self

import torch
from torch import Tensor, nn

from ..models import Model
from ..ops import has_bfloat16, private
from .recipe import Recipe


class Stage(nn.Module):
    """The model as one stage runs it: on uint8 pixels, or on cached features."""

    def __init__(self, model: Model, recipe: Recipe, frozen: bool) -> None:
        super().__init__()
        self.model, self.recipe, self._frozen = model, recipe, frozen

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        features, mask = (x, mask) if x.is_floating_point() else self.local_features(x, mask)
        features = self._in_working_dtype(features)
        with self._autocast(x.device):
            if self.model.head is None:
                return self.model.describe_features(features, mask)
            return self.model.classify_features(features, mask, self.recipe.dropout)

    def local_features(self, pixels: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        x = self.model.preprocessing.normalize(pixels)
        x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
        with self._autocast(x.device):
            features, mask = self.model.local_features(x, mask)
        return self._in_working_dtype(features), mask

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self._frozen:
            self.model.backbone.eval()
        elif self.recipe.freeze_batch_norm:
            for part in self.model.backbone.modules():
                if isinstance(part, private.BatchNorm):
                    part.eval()
        return self

    def _in_working_dtype(self, features: Tensor) -> Tensor:
        """Under CUDA's autocast a last LayerNorm returns float32, which would double the pool's work."""
        return features.to(precision(self.recipe, features.device) or torch.float32)

    def _autocast(self, device: torch.device) -> torch.autocast:
        dtype = precision(self.recipe, device)
        return torch.autocast(device.type, dtype, enabled=dtype is not None)


def precision(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """The dtype for autocast, or None for float32 throughout."""
    if not recipe.mixed_precision:
        return None
    if has_bfloat16(device):
        return torch.bfloat16
    return torch.float16 if device.type == "cuda" else None
