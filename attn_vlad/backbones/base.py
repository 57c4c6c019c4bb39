"""What every backbone offers: local descriptors, and a record of the images that it expects."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

ImageSize = int | tuple[int, int] | list[int]


class UnsupportedModelError(ValueError):
    """The model's local descriptors cannot be identified with certainty."""


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes a model's input: resized, scaled to [0,1], minus `mean`, over `std`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: tuple[int, ...]
    """Height and width."""
    resize: Literal["area", "stretch"] = "area"
    """"stretch" resizes to `size`. "area" keeps the aspect ratio, at as many pixels as `size` has."""
    multiple: int = 1
    """With "area", both sides are multiples of this."""
    use_exif: bool = True
    """Turn a photo upright as its EXIF tag says."""

    def __post_init__(self) -> None:
        for name in ("mean", "std", "size"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The input size for a photo of this size. Beyond 8:1, a panorama is squeezed."""
        if self.resize == "stretch":
            return self.size[0], self.size[1]
        cells = self.size[0] * self.size[1] / self.multiple**2
        ratio = min(8, max(height, width) / min(height, width))
        short = max(1, round((cells / ratio) ** 0.5))
        long = short if height == width else max(short, round(cells / short))
        rows, columns = (short, long) if height <= width else (long, short)
        return rows * self.multiple, columns * self.multiple

    def normalize(self, pixels: Tensor) -> Tensor:
        """uint8 pixels [B,C,...] as the float32 tensor that the model takes."""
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
    config_is_guessed: bool = False
    """The network came ready-made, so `config` may miss how it was built."""

    def record_shape(self, output: Tensor) -> None:
        """Set `dim` and `position_axes` from one output."""
        self.dim, self.position_axes = output.shape[2 if output.ndim == 3 else 1], output.ndim - 2

    def example(self, size: tuple[int, ...] | None = None) -> Tensor:
        """A fixed random batch of one input."""
        frames = (16,) if self.takes_clips else ()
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
