"""Labelled files as tensors for training. Augmentation draws from torch's global generator."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.transforms import v2

from ..backbones import Preprocessing
from .images import PhotoError, read_image
from .splits import Labelled
from .videos import read_frames

Item = tuple[Tensor, Tensor | None]
"""One input without its batch axis, and its frame mask [T] if it is a clip."""


class Samples(Protocol):
    labels: Tensor

    def __len__(self) -> int: ...

    def load(self, index: int, augment: bool) -> Item:
        """Raises `PhotoError` for a broken file."""


class Images:
    """uint8 pixels [C,H,W]: a random crop of at least `min_crop` of the area, mirrored half the time, or the centre."""

    def __init__(self, data: Labelled, preprocessing: Preprocessing, min_crop: float = 0.35) -> None:
        self.files, self.labels = data.files, data.labels
        size = preprocessing.size
        # Enough pixels for the smallest crop.
        self._decoding = preprocessing.resized([round(side / min_crop**0.5) for side in size])
        self._grey = len(preprocessing.mean) == 1
        self._transforms: dict[bool, Any] = {
            True: v2.Compose([v2.RandomResizedCrop(size, (min_crop, 1)), v2.RandomHorizontalFlip()]),
            False: partial(_centre, size=list(size)),
        }

    def __len__(self) -> int:
        return len(self.files)

    def load(self, index: int, augment: bool) -> Item:
        image = self._transforms[augment](read_image(self.files[index], self._decoding)[0])
        return v2.functional.pil_to_tensor(image.convert("L") if self._grey else image), None


class Clips(Images):
    """uint8 pixels [C,T,H,W] of `frames` frames of each video, all cropped alike. Short videos are masked.

    The frames are spread over the video, unless they are to be `consecutive`.
    """

    def __init__(
        self,
        data: Labelled,
        preprocessing: Preprocessing,
        frames: int,
        min_crop: float = 0.35,
        consecutive: bool = False,
    ) -> None:
        super().__init__(data, preprocessing, min_crop)
        self._frames, self._consecutive = frames, consecutive

    def load(self, index: int, augment: bool) -> Item:
        phase = float(torch.rand(())) if augment else 0.5
        clip = read_frames(self.files[index], self._frames, phase, self._consecutive)
        clip = self._transforms[augment](clip)
        clip = (v2.functional.rgb_to_grayscale(clip) if self._grey else clip).transpose(0, 1)
        return pad(clip, (0, 0, 0, 0, 0, self._frames - clip.shape[1])), torch.arange(self._frames) < clip.shape[1]


class Features:
    """What `Model.local_features` gave for each sample, held in memory. Training on them skips the backbone."""

    def __init__(self, features: Tensor, masks: Tensor | None, labels: Tensor) -> None:
        self.features, self.masks, self.labels = features, masks, labels
        self.absent: set[int] = set()  # Samples whose files were broken.

    def __len__(self) -> int:
        return len(self.features)

    def load(self, index: int, augment: bool) -> Item:
        if index in self.absent:
            raise PhotoError
        return self.features[index], None if self.masks is None else self.masks[index]


def each_readable(samples: Samples, most: int, generator: torch.Generator) -> Iterator[Item]:
    """Up to `most` random samples, unaugmented. Broken files are left for the training loop to name."""
    for number in torch.randperm(len(samples), generator=generator)[:most].tolist():
        with suppress(PhotoError):
            yield samples.load(number, False)


def _centre(image: Any, size: list[int]) -> Any:
    """The usual 87.5% of the largest middle part that has the proportions of `size`."""
    height, width = v2.functional.get_size(image)
    shorter = max(size[0] / height, size[1] / width) * min(height, width) / 0.875
    return v2.functional.center_crop(v2.functional.resize(image, [round(shorter)]), size)
