"""Labelled files as tensors for training. Augmentation draws from torch's global generator."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol, Self

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad
from torchvision.transforms import v2

from ..backbones import Backbone, Preprocessing
from .images import PhotoError, load_pixels, read_image
from .labelled import Labelled
from .videos import read_frames

type Item = tuple[Tensor, Tensor | None]
"""One input without its batch axis, and its frame mask [T] if it is a clip."""

_PLACE_COLOUR = 0.4


class Samples(Protocol):
    """A data set as `train` takes it. Any class with these members will do.

    Examples:
        >>> class Noise:
        ...     labels = torch.arange(100) % 10
        ...
        ...     def __len__(self):
        ...         return len(self.labels)
        ...
        ...     def load(self, index, augment):
        ...         return torch.randint(256, (3, 32, 32), dtype=torch.uint8), None
    """

    labels: Tensor
    """Classes [n], positions [n,2] in metres, or those and headings [n,3] in degrees."""

    def __len__(self) -> int: ...

    def load(self, index: int, augment: bool) -> Item:
        """uint8 pixels [C,H,W] and None, or a clip [C,T,H,W] and its mask [T]. A broken file raises `PhotoError`."""


class Images:
    """uint8 pixels [C,H,W]: a random crop of at least `min_crop` of the area, or unaugmented the centre.

    Args:
        data: the files and their labels, such as one of `classification_splits`.
        preprocessing: the model's, which gives the size.
        min_crop: the least share of the photo's area that a random crop keeps.
        mirror: half of the crops. By default all but places are, since a mirrored place is another place.
        colour: how far brightness, contrast and saturation vary, and hue by a quarter of it. By default only those of
            places do.
        rand_augment: the magnitude of torchvision's RandAugment, up to 30, or 0 for none.

    Examples:
        >>> from pathlib import Path
        >>> from PIL import Image
        >>> from attn_vlad.data.samples import Images
        >>> from attn_vlad.data.splits import Labelled
        >>> Image.new("RGB", (640, 480)).save("cat.jpg")
        >>> data = Labelled([Path("cat.jpg")], torch.tensor([0]), ["cat"])
        >>> model = av.create_model("five_conv", "avg", pretrained=False, image_size=64)
        >>> pixels, _ = Images(data, model.preprocessing).load(0, augment=True)
        >>> pixels.shape
        torch.Size([3, 64, 64])
    """

    def __init__(
        self,
        data: Labelled,
        preprocessing: Preprocessing,
        min_crop: float = 0.35,
        *,
        mirror: bool | None = None,
        colour: float | None = None,
        rand_augment: int = 0,
    ) -> None:
        self.files, self.labels, self.classes = data.files, data.labels, data.classes
        if mirror is None:
            mirror = not data.are_places
        if colour is None:
            colour = _PLACE_COLOUR if data.are_places else 0.0
        if not (0 < min_crop <= 1 and 0 <= colour <= 1 and 0 <= rand_augment <= 30):
            raise ValueError(
                "expected min_crop in (0,1], colour in [0,1] and rand_augment in [0,30], "
                f"got {min_crop}, {colour} and {rand_augment}"
            )
        self.augmentation = {"min_crop": min_crop, "mirror": mirror, "colour": colour, "rand_augment": rand_augment}
        size = preprocessing.size
        # Enough pixels for the smallest crop.
        self._decoding = preprocessing.resized([round(side / min_crop**0.5) for side in size])
        self._grey = len(preprocessing.mean) == 1
        aspect = size[1] / size[0]
        self._crop = v2.RandomResizedCrop(size, (min_crop, 1), (3 / 4 * aspect, 4 / 3 * aspect))
        self._size, self._mirror = list(size), mirror
        self._effects: list[v2.Transform] = []
        if rand_augment:
            self._effects.append(v2.RandAugment(magnitude=rand_augment, interpolation=v2.InterpolationMode.BILINEAR))
        if colour:
            self._effects.append(v2.ColorJitter(colour, colour, colour, colour / 4))

    def __len__(self) -> int:
        return len(self.files)

    def load(self, index: int, augment: bool) -> Item:
        image = read_image(self.files[index], self._decoding)[0]
        pixels = self._augmented(image) if augment else v2.functional.pil_to_tensor(_centre(image, self._size))
        return (v2.functional.rgb_to_grayscale(pixels) if self._grey else pixels), None

    def _augmented(self, source: Image.Image | Tensor) -> Tensor:
        """An image, or frames [T,C,H,W] all alike. Torch resizes uint8 faster, and Pillow is faster at the effects."""
        is_image = isinstance(source, Image.Image)
        part = v2.functional.crop(source, **self._crop.make_params([source]))
        pixels = v2.functional.resize(v2.functional.pil_to_tensor(part) if is_image else part, self._size)
        if self._mirror and torch.rand(1) < 0.5:
            pixels = pixels.flip(-1)
        if not self._effects:
            return pixels
        result = v2.functional.to_pil_image(pixels) if is_image else pixels
        for effect in self._effects:
            result = effect(result)
        return v2.functional.pil_to_tensor(result) if is_image else result


class WholePhotos:
    """For validation: uint8 pixels [C,H,W] of each whole photo, at the size at which an index takes it.

    It takes the `data` and the `preprocessing` of `Images`. Photos of other proportions get another H and W.
    """

    def __init__(self, data: Labelled, preprocessing: Preprocessing) -> None:
        self.files, self.labels, self._preprocessing = data.files, data.labels, preprocessing

    def __len__(self) -> int:
        return len(self.files)

    def load(self, index: int, augment: bool) -> Item:
        if augment:
            raise ValueError("whole photos differ in size, so they serve validation alone; train on Images")
        pixels = load_pixels(self.files[index], self._preprocessing).values
        return (pixels.round().clamp(0, 255).byte() if pixels.is_floating_point() else pixels), None


class Clips(Images):
    """uint8 pixels [C,T,H,W] of `frames` frames of each video, all cropped alike. Short videos are masked.

    Args:
        data: the videos and their labels, such as one of `ucf101_splits`.
        preprocessing: the model's, which gives the size.
        frames: T.
        min_crop: as for `Images`.
        consecutive: take one run of frames. Otherwise they are spread over the video.
        test_clips: validation averages its outputs over this many clips of each video.
        **augmentation: the other keywords of `Images`.
    """

    def __init__(
        self,
        data: Labelled,
        preprocessing: Preprocessing,
        frames: int,
        min_crop: float = 0.35,
        consecutive: bool = False,
        *,
        test_clips: int = 1,
        **augmentation: Any,
    ) -> None:
        super().__init__(data, preprocessing, min_crop, **augmentation)
        if min(frames, test_clips) < 1:
            raise ValueError(f"expected at least one frame and one test clip, got {frames} and {test_clips}")
        self._frames, self._consecutive, self._test_clips, self._phase = frames, consecutive, test_clips, 0.5

    def views(self) -> Iterator[Self]:
        """A copy for each test clip. Their unaugmented clips lie evenly in time."""
        for number in range(self._test_clips):
            view = copy.copy(self)
            view._phase = (number + 0.5) / self._test_clips
            yield view

    def load(self, index: int, augment: bool) -> Item:
        phase = float(torch.rand(())) if augment else self._phase
        clip = read_frames(self.files[index], self._frames, phase, self._consecutive)
        clip = self._augmented(clip) if augment else _centre(clip, self._size)
        clip = (v2.functional.rgb_to_grayscale(clip) if self._grey else clip).transpose(0, 1)
        found = clip.shape[1]
        return pad(clip, (0, 0, 0, 0, 0, self._frames - found)), torch.arange(self._frames) < found


class Features:
    """What `Model.local_features` gave for each sample, held in memory. Training on them skips the backbone.

    Args:
        features: floats [n,...], stacked as `Model.local_features` gives them.
        masks: the frame masks [n,T] of clips, or None.
        labels: as in `Samples`.
    """

    def __init__(self, features: Tensor, masks: Tensor | None, labels: Tensor) -> None:
        self.features, self.masks, self.labels = features, masks, labels
        self.absent: set[int] = set()  # Samples whose files were broken.

    def __len__(self) -> int:
        return len(self.features)

    def load(self, index: int, augment: bool) -> Item:
        if index in self.absent:
            raise PhotoError
        return self.features[index], None if self.masks is None else self.masks[index]


def default_frames(backbone: Backbone) -> int:
    return backbone.example_frames if backbone.takes_clips else 8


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
