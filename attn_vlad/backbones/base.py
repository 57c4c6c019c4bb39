"""What every backbone offers: local descriptors, and a record of the images that it expects."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from ..layers.inputs import check_choice, check_count

ImageSize = int | tuple[int, int] | list[int]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HEAD_OUTPUTS = ("pre_logits", "logits")
"""Values of `features` that give a classifier's last hidden layer, or its output."""


class UnsupportedModelError(ValueError):
    """The model's local descriptors cannot be identified with certainty."""


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes a model's input: resized, scaled to [0,1], minus `mean`, over `std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, ...]
    """Height and width."""
    resize: Literal["area", "stretch", "keep"] = "area"
    """"stretch" resizes to `size`. "area" keeps the aspect ratio, at as many pixels as `size` has. "keep" only shrinks
    a photo to `max_side`; `size` then serves training alone."""
    multiple: int = 1
    """With "area", both sides are multiples of this; with "keep", at least this."""
    use_exif: bool = True
    """Turn a photo upright as its EXIF tag says."""
    max_side: int = 4096
    resampling: Literal["fast", "pillow_bilinear", "torch_bilinear", "opencv_area"] = "fast"
    """"fast" is bicubic, after decoding a JPEG at a reduced scale. The rest give other projects' pixels exactly."""

    def __post_init__(self) -> None:
        for name in ("mean", "std", "size"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        finite = all(map(math.isfinite, self.mean + self.std))
        if not self.mean or len(self.std) not in (1, len(self.mean)) or not finite or 0 in self.std:
            raise ValueError(f"expected a mean and a non-zero std for each channel, got {self.mean} and {self.std}")
        as_size(list(self.size))
        check_count("multiple", self.multiple)
        if not self.max_side >= 1:
            raise ValueError(f"expected a max_side of at least 1, got {self.max_side}")
        check_choice("use_exif", self.use_exif, (True, False))
        check_choice("resize", self.resize, ("area", "stretch", "keep"))
        check_choice("resampling", self.resampling, ("fast", "pillow_bilinear", "torch_bilinear", "opencv_area"))

    def resized(self, size: ImageSize) -> Self:
        """The same rule for another `size`."""
        return replace(self, size=as_size(size), resize="area" if self.resize == "keep" else self.resize)

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The input size for a photo of this size. Beyond 8:1, a panorama is squeezed."""
        if self.resize == "stretch":
            return self.size[0], self.size[1]
        if self.resize == "keep":
            scale = min(1.0, self.max_side / max(height, width))
            return max(self.multiple, round(height * scale)), max(self.multiple, round(width * scale))
        cells = self.size[0] * self.size[1] / self.multiple**2
        ratio = min(8, max(height, width) / min(height, width))
        short = max(1, round((cells / ratio) ** 0.5))
        long = short if height == width else max(short, round(cells / short))
        rows, columns = (short, long) if height <= width else (long, short)
        return rows * self.multiple, columns * self.multiple

    def normalize(self, pixels: Tensor) -> Tensor:
        """Pixels [B,C,...] from 0 to 255, as the float32 tensor that the model takes."""
        shape = (-1, *[1] * (pixels.ndim - 2))
        mean, std = (torch.tensor(values, device=pixels.device).view(shape) for values in (self.mean, self.std))
        return torch.addcmul(-mean / std, pixels.float(), 1 / (255 * std))


class Backbone(nn.Module):
    """Images [B,C,H,W] to a map [B,D,h,w] or tokens [B,N,D]. With `takes_clips`, each gains an axis T."""

    dim: int
    preprocessing: Preprocessing
    config: dict[str, Any]
    """What `build_backbone` needs to make this network again."""
    position_axes: int
    """How many axes of the output are positions: 1 for tokens, 2 for a map, 3 for a clip's map."""
    takes_clips: bool = False
    example_frames: int = 16
    fixed_size: bool = False
    """It takes the height and width of `preprocessing.size` alone."""
    came_ready_made: bool = False
    """The network was built by the user, with the user's own classes, or from another party's config."""
    _built_as: str | None = None

    origin: int | None = None
    """A checksum of the weights as `load_model` read them, which tells two starts of a training run apart."""

    @property
    def config_is_guessed(self) -> bool:
        """Whether `config` may miss how the network was built, or a later change such as another stride."""
        return self.came_ready_made or self._built_as not in (None, repr(self))

    def lower_precision(self, dtype: torch.dtype) -> torch.dtype:
        """Cast the weights that bear `dtype`, and return the dtype that inputs should then have."""
        self.to(dtype)
        return dtype

    def for_size(self, size: ImageSize) -> Self:
        """A backbone that shares these weights, with its pre-processing for another size."""
        rule = self.preprocessing.resized(size)
        if self.fixed_size and rule.size != self.preprocessing.size:
            raise ValueError(f"this backbone takes the size {self.preprocessing.size} alone, got image_size={size}")
        if min(rule.size) < rule.multiple:
            raise ValueError(f"expected an image_size of at least {rule.multiple} for this backbone, got {size}")
        twin = copy.copy(self)
        twin.preprocessing = rule
        return twin

    def check_ready(self) -> None:
        """Raise unless a model may be built on this backbone."""

    def frame_mask(self, mask: Tensor, length: int) -> Tensor:
        """With `takes_clips`: the mask [B,length] of the output's frames, from that of the input's [B,T]."""
        # As `adaptive_max_pool1d`, which would fix T in an exported graph.
        total = mask.shape[1]
        frames, parts = (torch.arange(count, device=mask.device) for count in (total, length))
        overlaps = ((frames + 1) * length > parts[:, None] * total) & (frames * length < (parts[:, None] + 1) * total)
        return (mask[:, None] & overlaps).any(2)

    def informative(self, features: Tensor) -> Tensor | None:
        """The mask [B,...] of the positions of `features` [B,...,D] that are worth pooling, or None for all."""
        return None

    def record_shape(self, output: Tensor) -> None:
        """Set `dim` and `position_axes` from one output of the finished network."""
        self._built_as = repr(self)
        self.dim, self.position_axes = output.shape[2 if output.ndim == 3 else 1], output.ndim - 2

    def example(self, size: tuple[int, ...] | None = None) -> Tensor:
        """A fixed random batch of one input."""
        frames = (self.example_frames,) if self.takes_clips else ()
        shape = (1, len(self.preprocessing.mean), *frames, *(size or self.preprocessing.size))
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(next(self.parameters()))


def as_size(size: ImageSize) -> tuple[int, int]:
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"expected image_size as a positive integer or (height, width), got {size!r}")
    return sides[0], sides[1]


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and afterwards each of its parts back in its own mode."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        module.train(modes[0][1])
        for part, training in modes:
            part.training = training


def first_convolution(network: nn.Module) -> nn.Conv2d | nn.Conv3d | None:
    return next((part for part in network.modules() if isinstance(part, nn.Conv2d | nn.Conv3d)), None)


def channel_statistics(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """An RGB mean or deviation, for a network that takes `channels`."""
    return tuple(values) if len(values) == channels else (sum(values) / len(values),) * channels
