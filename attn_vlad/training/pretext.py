"""Self-supervised objectives: they alter each batch, and the model must tell how."""

import itertools
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..data.samples import Samples, each_readable
from ..layers.kmeans import kmeans
from .hog import hog
from .objectives import shuffled_batches

_ORDERS = torch.tensor(list(itertools.permutations(range(3))))
_IMAGES_FOR_CLUSTERS = 2048


class Pretext(ABC):
    """Cross-entropy for each of several heads, which are slices of the model's one. It reads no label.

    The model needs `num_classes` outputs, and square RGB images. A subclass sets `heads` and gives `pose`.

    Examples:
        >>> from attn_vlad.training import Pretext
        >>> class UpsideDown(Pretext):
        ...     heads = {"upside down": 2}
        ...
        ...     def pose(self, pixels, generator):
        ...         flips = torch.randint(2, (len(pixels), 1), generator=generator).to(pixels.device)
        ...         return torch.where(flips[:, :, None, None] == 1, pixels.flip(2), pixels), flips
        >>> UpsideDown().num_classes
        2
    """

    heads: dict[str, int]
    """Each head's name in the metrics, and its number of classes."""

    @property
    def num_classes(self) -> int:
        """The outputs that the model needs."""
        return sum(self.heads.values())

    @abstractmethod
    def pose(self, pixels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """From uint8 pixels [B,3,S,S]: the altered pixels, and each head's target [B,heads]."""

    def batches(self, labels: Tensor, size: int, generator: torch.Generator) -> list[Tensor]:
        return shuffled_batches(len(labels), size, generator)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([cross_entropy(*head) for head in self._each_head(outputs, labels)]).sum()

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        hits = (logits.argmax(1) == targets for logits, targets in self._each_head(outputs, labels))
        return {name: 100 * float(hit.double().mean()) for name, hit in zip(self.heads, hits, strict=True)}

    def _each_head(self, outputs: Tensor, targets: Tensor) -> list[tuple[Tensor, Tensor]]:
        if outputs.shape[1] != self.num_classes:
            raise ValueError(f"expected a model with num_classes={self.num_classes}, got {outputs.shape[1]} outputs")
        return list(zip(outputs.split(list(self.heads.values()), 1), targets.unbind(1), strict=True))


class Rotation(Pretext):
    """Which of four quarter turns was made (Gidaris et al., 2018).

    Examples:
        >>> from attn_vlad.training import Rotation
        >>> turned, turns = Rotation().pose(torch.zeros(8, 3, 32, 32, dtype=torch.uint8), torch.Generator())
        >>> turned.shape, turns.shape
        (torch.Size([8, 3, 32, 32]), torch.Size([8, 1]))
    """

    def __init__(self) -> None:
        self.heads = {"rotation": 4}

    def pose(self, pixels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        turns = _draw(4, pixels, generator)
        return _turned(pixels, turns), turns[:, None]


class RotationAndColour(Pretext):
    """Which of 4 turns × 6 orders of the channels was made, and in which cluster the unaltered image's HOG lies.

    Args:
        samples: images, to some of which the clusters are fitted by k-means.
        clusters: how many, if there are as many images.
        seed: of that choice and of k-means.

    Examples:
        >>> from attn_vlad.data.samples import Features
        >>> from attn_vlad.training import RotationAndColour
        >>> pixels = torch.randint(256, (16, 3, 32, 32), dtype=torch.uint8)
        >>> RotationAndColour(Features(pixels, None, torch.zeros(16)), clusters=4).heads
        {'rotation and colour': 24, 'HOG cluster': 4}
    """

    def __init__(self, samples: Samples, clusters: int = 64, seed: int = 0) -> None:
        images = [x for x, _ in each_readable(samples, _IMAGES_FOR_CLUSTERS, torch.Generator().manual_seed(seed))]
        if not images:
            raise ValueError("expected at least one readable image to fit the HOG clusters to")
        clusters = min(clusters, len(images))
        self.heads = {"rotation and colour": 24, "HOG cluster": clusters}
        self.centres = kmeans(torch.cat([hog(part) for part in torch.stack(images).split(64)]), clusters, seed)

    def pose(self, pixels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        turns, orders = _draw(4, pixels, generator), _draw(6, pixels, generator)
        altered = _reordered(_turned(pixels, turns), orders)
        clusters = torch.cdist(hog(pixels), self.centres.to(pixels.device)).argmin(1)
        return altered, torch.stack([6 * turns + orders, clusters], 1)


class MixedRotations(Pretext):
    """Two images are turned, reordered in colour, scaled in brightness and averaged. Which two turns were made?

    An average does not show which image came first. So the first is defined as the one with more contrast, and it gets
    the larger brightness factor, which keeps the two from ever being level.

    Examples:
        >>> from attn_vlad.training import MixedRotations
        >>> av.create_model("five_conv", "avg", MixedRotations().num_classes, pretrained=False).num_classes
        16
    """

    _STRONG, _WEAK, _SPREAD = 1.1, 0.6, 0.3

    def __init__(self) -> None:
        self.heads = {"pair of rotations": 16}

    def pose(self, pixels: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        own = torch.arange(len(pixels), device=pixels.device)
        partner = own.roll(1)
        contrast = torch.cat([_contrast(part) for part in pixels.split(16)])
        leads = contrast >= contrast[partner]
        first, second = torch.where(leads, own, partner), torch.where(leads, partner, own)
        mixed, target = torch.zeros_like(pixels, dtype=torch.float32), torch.zeros_like(own)
        for images, least in ((first, self._STRONG), (second, self._WEAK)):
            turns, orders = _draw(4, pixels, generator), _draw(6, pixels, generator)
            brightness = least + self._SPREAD * torch.rand(len(pixels), 1, 1, 1, generator=generator)
            mixed.addcmul_(_reordered(_turned(pixels[images], turns), orders), brightness.to(pixels.device), value=0.5)
            target = 4 * target + turns
        return mixed.round_().clamp_max_(255).byte(), target[:, None]


def _contrast(pixels: Tensor) -> Tensor:
    """Each image's variance, summed over its channels. `var` itself is several times slower on a CPU."""
    values = pixels.flatten(2).float()
    return values.sub_(values.mean(2, keepdim=True)).square_().sum((1, 2))


def _draw(choices: int, pixels: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randint(choices, (len(pixels),), generator=generator).to(pixels.device)


def _turned(pixels: Tensor, turns: Tensor) -> Tensor:
    if pixels.ndim != 4 or pixels.shape[1] != 3 or pixels.shape[2] != pixels.shape[3]:
        raise ValueError(f"expected square RGB images [B,3,S,S], got shape {list(pixels.shape)}")
    result = pixels.clone()
    for count in (1, 2, 3):
        result[turns == count] = pixels[turns == count].rot90(count, (2, 3))
    return result


def _reordered(pixels: Tensor, orders: Tensor) -> Tensor:
    return pixels[torch.arange(len(pixels), device=pixels.device)[:, None], _ORDERS.to(pixels.device)[orders]]
