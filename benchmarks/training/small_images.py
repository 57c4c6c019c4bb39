"""Small images in memory, so that a small network on two cores does not wait for PNG files."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

import attn_vlad as av
from attn_vlad.data import splits
from attn_vlad.data.images import load_pixels

from .accuracy_data import rank_in_class

_SHIFT = 3


class SmallImages:
    """uint8 pixels [3,side,side], augmented by a shift of up to three pixels and mirroring."""

    def __init__(self, data: splits.Labelled, side: int = 32) -> None:
        self.labels, self._side = data.labels, side
        rule = av.Preprocessing((0,) * 3, (1,) * 3, (side, side), "stretch")
        self.pixels = torch.stack([load_pixels(file, rule).values for file in data.files])
        self._padded = pad(self.pixels, [_SHIFT] * 4, "reflect")

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, index: int, augment: bool) -> tuple[Tensor, None]:
        if not augment:
            return self.pixels[index], None
        top, left, mirror = torch.randint(2 * _SHIFT + 1, (3,)).tolist()
        crop = self._padded[index, :, top : top + self._side, left : left + self._side]
        return crop.flip(2) if mirror % 2 else crop, None


def cifar(root: Path, training: int, validation: int, test: int) -> list[SmallImages]:
    """That many images, equally from each class. The first two sets are parts of the training folder."""
    first, second = splits.classification_splits(root)
    classes = len(first.classes)
    rank, end = rank_in_class(first) * classes, training + validation
    parts = (first.where(rank < training), first.where((rank >= training) & (rank < end)))
    return [SmallImages(part) for part in (*parts, second.where(rank_in_class(second) * classes < test))]
