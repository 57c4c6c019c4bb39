"""Mixup and CutMix, by torchvision."""

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from .recipe import Recipe


def mixed(pixels: Tensor, labels: Tensor, classes: int, recipe: Recipe, seed: int) -> tuple[Tensor, Tensor]:
    """From uint8 images or clips and their classes [B]: each mixed with its neighbour, and their shares [B,classes]."""
    if not len(pixels):
        return pixels, labels
    kinds = ((v2.MixUp, recipe.mixup), (v2.CutMix, recipe.cutmix))
    mix = v2.RandomChoice([kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)  # The same in all processes.
        result, shares = mix((tv_tensors.Video if pixels.ndim == 5 else tv_tensors.Image)(pixels.float()), labels)
    return result.as_subclass(Tensor).round().byte(), shares
