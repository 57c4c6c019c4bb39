"""Histograms of oriented gradients (Dalal and Triggs, 2005) for a whole batch on any device."""

import math

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, normalize, pad

from ..layers.devices import off_mps

_SIDE, _CELLS, _ORIENTATIONS = 32, 4, 9


def hog(pixels: Tensor) -> Tensor:
    """Unit vectors [B, 4·4·9] of images [B,C,H,W] at 32×32, cell by cell, as the root of their histograms."""
    grey = adaptive_avg_pool2d(off_mps(pixels.float().mean(1)), _SIDE).to(pixels.device)
    down = pad(grey[:, 2:] - grey[:, :-2], (0, 0, 1, 1))
    right = pad(grey[:, :, 2:] - grey[:, :, :-2], (1, 1))
    bins = (torch.atan2(down, right) * (_ORIENTATIONS / math.pi)).floor().long() % _ORIENTATIONS
    votes = grey.new_zeros(len(grey), _ORIENTATIONS, _SIDE, _SIDE)
    votes.scatter_(1, bins[:, None], torch.hypot(down, right)[:, None])
    return normalize(adaptive_avg_pool2d(votes, _CELLS).permute(0, 2, 3, 1).flatten(1).sqrt())
