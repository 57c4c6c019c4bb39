"""What every backbone offers: local descriptors, and a record of the images that it expects."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor, nn

from ..layers.inputs import check_choice, check_count
from ..layers.recorded import Recorded
from ..ops import products
from ..registry import Registry

type ImageSize = int | tuple[int, int] | list[int]
Resampling = Literal[
    "fast", "pillow_bilinear", "torch_bilinear", "torch_bilinear_aliased", "torch_bicubic", "opencv_area"
]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
HEAD_OUTPUTS = ("pre_logits", "logits")
"""Values of `features` that give a classifier's last hidden layer, or its output."""


class UnsupportedModelError(ValueError):
    """The model's local descriptors cannot be identified with certainty."""


def as_size(size: ImageSize) -> tuple[int, int]:
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"expected image_size as a positive integer or (height, width), got {size!r}")
    return sides[0], sides[1]


@dataclass(frozen=True)
class Preprocessing:
    """How a photo becomes a model's input [C,H,W]: resized, scaled to run from 0 to 1, minus `mean`, over `std`.

    Every model has one as `model.preprocessing`, and `read_photo` applies it.

    Examples:
        >>> rule = av.Preprocessing(mean=(0.5,) * 3, std=(0.5,) * 3, size=(224, 224), multiple=32)
        >>> rule.size_for(480, 640)
        (192, 256)
        >>> rule.normalize(torch.tensor([[0, 102, 255]]))  # One pixel.
        tensor([[-1.0000, -0.2000,  1.0000]])
    """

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
    resampling: Resampling = "fast"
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
        check_choice("resampling", self.resampling, get_args(Resampling))

    def resized(self, size: ImageSize) -> Self:
        """The same rule for another `size`."""
        return replace(self, size=as_size(size), resize="area" if self.resize == "keep" else self.resize)

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        """The input's (height, width) for a photo of this size. Beyond 8:1, a panorama is squeezed."""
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
        mean, std = torch.tensor(self.mean).view(shape), torch.tensor(self.std).view(shape)
        # A blocking copy would wait for all that the GPU has queued.
        shift, scale = (values.to(pixels.device, non_blocking=True) for values in (-mean / std, 1 / (255 * std)))
        return torch.addcmul(shift, pixels.float(), scale)


class Backbone(Recorded):
    """A source of features: images [B,C,H,W] to a map [B,D,h,w] or tokens [B,N,D].

    A subclass must give only `forward`. With `takes_clips`, its input and its map each gain an axis T.

    Examples:
        >>> class Patches(av.Backbone):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.embed = torch.nn.Conv2d(3, 32, 16, stride=16)
        ...
        ...     def forward(self, images):
        ...         return self.embed(images)
        >>> av.create_model(Patches(), pool="avg")(torch.randn(2, 3, 64, 64)).shape
        torch.Size([2, 32])
    """

    dim: int
    """D. It and `position_axes` are found by a trial if the subclass does not set them."""
    position_axes: int
    """How many axes of the output are positions: 1 for tokens, 2 for a map, 3 for a clip's map."""
    preprocessing: Preprocessing = Preprocessing(IMAGENET_MEAN, IMAGENET_STD, (224, 224), multiple=32)
    has_class_token: bool = False
    """`forward(images, with_class_token=True)` gives the map and that token [B,D]."""
    takes_clips: bool = False
    example_frames: int = 16
    fixed_size: bool = False
    """It takes the height and width of `preprocessing.size` alone."""
    came_ready_made: bool = False
    """The network was built by the user, with the user's own classes, or from another party's config."""
    _built_as: str | None = None

    origin: int | None = None
    """A checksum of the weights as `load_model` read them, which tells two starts of a training run apart."""

    def __init__(self) -> None:
        super().__init__()

    @cached_property
    def config(self) -> dict[str, Any]:
        """What `build_backbone` needs to make this network again. An unregistered backbone has no name."""
        options = {name: value for name, value in self.arguments.items() if name != "pretrained"}
        return {"kind": "registered", "name": BACKBONES.name_of(type(self)), "features": None, "options": options}

    def _constructed(self) -> None:
        # One that describes itself has no use for them, and they may hold a whole network.
        if "config" in vars(self):
            self.arguments = {}

    def networks(self) -> list["Backbone"]:
        """The backbones that this one consists of."""
        return [self]

    def like_weights(self) -> Tensor:
        """A tensor with the dtype and device that inputs should have."""
        floats = (tensor for tensor in chain(self.parameters(), self.buffers()) if tensor.is_floating_point())
        return next(floats, torch.empty(0))

    def find_shape(self) -> None:
        """Set `dim` and `position_axes` by a trial input, unless the subclass has set them."""
        if not hasattr(self, "dim") or not hasattr(self, "position_axes"):
            with evaluating(self), torch.no_grad():
                output = self(self.example())
            if not isinstance(output, Tensor) or output.ndim not in (3, 4, 5):
                found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
                raise UnsupportedModelError(f"expected a map [B,D,h,w] or tokens [B,N,D] of the backbone, got {found}")
            self.record_shape(output)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Give the weights and buffers those of a new, untrained backbone."""
        # For parts that were added to the network later, which a new one lacks.
        for part in reversed(list(self.modules())[1:]):
            if callable(reset := getattr(part, "reset_parameters", None)):
                reset()
        with torch.device("cpu"), torch.enable_grad():
            new = self._untrained()
        values = dict(chain(new.named_parameters(), new.named_buffers()))
        for name, tensor in chain(self.named_parameters(), self.named_buffers()):
            if name in values and values[name].shape == tensor.shape:
                tensor.copy_(values[name])

    def _untrained(self) -> nn.Module:
        """A new backbone like this one. Nothing is downloaded."""
        untrained = {"pretrained": False} if "pretrained" in self.arguments else {}
        return type(self)(**self.arguments | untrained)

    def no_weight_decay(self) -> set[str]:
        """The names of parameters that must not decay, such as a transformer's position embedding."""
        named: list[Any] = [(name, part) for name, part in self.named_children() if hasattr(part, "no_weight_decay")]
        return {f"{name}.{inner}" for name, part in named for inner in part.no_weight_decay()}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute the activations in the backward pass, instead of keeping them, in the parts that can."""
        parts: list[Any] = [part for part in self.children() if hasattr(part, "set_grad_checkpointing")]
        if enable and not parts:
            raise NotImplementedError(f"{type(self).__name__} has no gradient checkpointing; timm's backbones do")
        for part in parts:
            part.set_grad_checkpointing(enable)

    @property
    def config_is_guessed(self) -> bool:
        """Whether `config` may miss how the network was built, or a later change such as another stride."""
        is_foreign = self.came_ready_made or self.config["kind"] == "registered"
        return is_foreign or self._built_as not in (None, repr(self))

    def lower_precision(self, dtype: torch.dtype) -> torch.dtype:
        """Cast the weights that bear `dtype`, and return the dtype that inputs should then have."""
        self.to(dtype)
        if dtype == torch.bfloat16 and products.ONEDNN_IS_FASTER and self.like_weights().is_cpu:
            # Here timm's fused attention goes through MKL, and takes twice as long as its plain form through oneDNN.
            for part in self.modules():
                if hasattr(part, "fused_attn"):
                    part.fused_attn = False  # type: ignore[assignment]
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
        return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(self.like_weights())


BACKBONES = Registry("backbone", Backbone)


def register_backbone[Subclass: type](name: str) -> Callable[[Subclass], Subclass]:
    """A decorator that gives a `Backbone` subclass the name that models are built, saved and loaded by.

    If its constructor has the argument `pretrained`, it gets that of `create_model`, and False when a model is loaded.

    Examples:
        >>> @av.register_backbone("thumbnail")
        ... class Thumbnail(av.Backbone):
        ...     def forward(self, images):
        ...         return torch.nn.functional.avg_pool2d(images, 16)
        >>> av.create_model("thumbnail", pool="avg").descriptor_size
        3
    """
    return BACKBONES.register(name)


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
