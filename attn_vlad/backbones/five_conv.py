"""A small network for training from scratch."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from .base import IMAGENET_MEAN, IMAGENET_STD

FIVE_CONV = "five_conv"


class FiveConv(nn.Module):
    """Five 3×3 convolutions, each with ReLU and 2×2 max-pooling. It has the methods of a timm model."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 256), in_chans: int = 3) -> None:
        super().__init__()
        self.stages = nn.Sequential()
        for inputs, outputs in pairwise([in_chans, *widths]):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
            # The two commute, and ReLU has a quarter of the work after the pooling.
            self.stages.append(nn.Sequential(convolution, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()))
        self.num_features = widths[-1]
        self.feature_info = [{"module": f"stages.{n}", "num_chs": width} for n, width in enumerate(widths)]
        self.pretrained_cfg = {
            "architecture": FIVE_CONV,
            "input_size": (in_chans, 32, 32),
            "mean": IMAGENET_MEAN,
            "std": IMAGENET_STD,
        }

    def forward_features(self, images: Tensor) -> Tensor:
        return self.stages(images)

    def forward_intermediates(self, images: Tensor, indices: list[int], **_: Any) -> list[Tensor]:
        wanted, maps = [index % len(self.stages) for index in indices], [images]
        for stage in self.stages[: max(wanted) + 1]:
            maps.append(stage(maps[-1]))
        return [maps[index + 1] for index in wanted]
