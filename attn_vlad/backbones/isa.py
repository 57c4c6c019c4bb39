"""Stacked convolutional ISA (Le et al., 2011): local descriptors that are learnt without labels."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool3d, conv3d

from ..layers import Whitening
from ..layers.inputs import Batches, check_count, each_batch
from ..layers.vocabulary import sample_rows
from ..ops import full_precision
from .base import Backbone, ImageSize, Preprocessing, as_size
from .subspaces import fit_subspaces, pair_norms

# Pixels, and frames, between two positions of the first layer.
_STRIDE = 4
# Damps the weakest principal axes, which hold mostly compression noise.
_SHRINKAGE = 1e-4


class StackedISA(Backbone):
    """A backbone that learns without labels, by independent subspace analysis: clips [B,3,T,H,W] to [B,D,t,h,w].

    The frames must be consecutive. With `frames=1` it takes images [B,3,H,W] to maps [B,D,h,w]. Call `fit` before
    building a model on it. A descriptor covers `window` (frames, rows, columns): 2×2×2 patches of the first layer, or
    2×2 in an image. Descriptors lie 8 pixels and 4 frames apart.

    Args:
        frames: the length of the first layer's grey patches.
        side: their height and width.
        filters: each layer's number of filters. A pair of them gives one channel, so D is half their sum.
        drop: the share of the training positions that lie under the threshold, and are left out of the pooling.
        image_size: as in `create_model`.

    Examples:
        >>> images = torch.rand(8, 3, 28, 28)
        >>> isa = av.StackedISA(frames=1, side=8, filters=(16, 8)).fit(images, steps=2)
        >>> isa(images).shape
        torch.Size([8, 12, 3, 3])
    """

    activity_quantiles: Tensor
    """[101]: the first layer's mean response at each percentile of the training positions. NaN before `fit`."""

    def __init__(
        self,
        frames: int = 10,
        side: int = 16,
        filters: Sequence[int] = (300, 200),
        drop: float = 0.0,
        *,
        image_size: ImageSize = 120,
    ) -> None:
        super().__init__()
        check_count("frames", frames)
        check_count("side", side, least=2)
        self.takes_clips, self.drop = frames > 1, drop
        # How many of the first layer's patches the second one sees, in time and in space.
        reach = (2, 2, 2) if self.takes_clips else (1, 2, 2)
        limits = (frames * side**2 - 1, filters[0] * 2 * reach[0])
        if len(filters) != 2 or any(n % 2 or not 0 < n <= limit for n, limit in zip(filters, limits, strict=True)):
            raise ValueError(f"expected two even numbers of filters, of at most {limits}, got {tuple(filters)}")
        window_frames = frames + _STRIDE if self.takes_clips else frames
        self.window = (window_frames, side + _STRIDE, side + _STRIDE)
        self.example_frames = self.window[0] + _STRIDE
        self.first = nn.Conv3d(1, filters[0], (frames, side, side), _STRIDE, bias=False)
        self.second = nn.Conv3d(filters[0] // 2, filters[1], reach, (1, 2, 2))
        self.register_buffer("activity_quantiles", torch.full((101,), torch.nan))
        self.dim = sum(filters) // 2
        self.position_axes = 3 if self.takes_clips else 2
        self.preprocessing = Preprocessing((0.0,) * 3, (1.0,) * 3, as_size(image_size), multiple=self.window[1])

    @property
    def drop(self) -> float:
        return self._percentile / 100

    @drop.setter
    def drop(self, share: float) -> None:
        if not 0 <= share < 1:
            raise ValueError(f"expected drop from 0 to under 1, got {share}")
        self._percentile = round(100 * share)

    @property
    def config(self) -> dict[str, Any]:
        frames, side, _ = self.first.kernel_size
        filters = [self.first.out_channels, self.second.out_channels]
        options = {"frames": frames, "side": side, "filters": filters, "drop": self.drop}
        return {"kind": "isa", "name": "stacked_isa", "features": None, "options": options}

    def forward(self, x: Tensor) -> Tensor:
        """Both layers' responses [B,D,t,h,w] or [B,D,h,w], to clips or images with values from 0 to 1."""
        first = self.first_responses(self._grey(x))
        second = pair_norms(self.second(first))
        both = torch.cat([avg_pool3d(first.float(), self.second.kernel_size, self.second.stride).to(second), second], 1)
        return both if self.takes_clips else both[:, :, 0]

    def first_responses(self, grey: Tensor) -> Tensor:
        """The first layer's pair norms [B,F/2,t,h,w] of grey clips [B,1,T,H,W]."""
        # Half precision would drown faint patterns in the rounding of a patch's mean.
        with full_precision(grey):
            return pair_norms(conv3d(grey.float(), self.first.weight.float(), stride=_STRIDE)).to(grey.dtype)

    def lower_precision(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32  # Whitening filters cancel large values, which rounding would undo.

    def check_ready(self) -> None:
        if self.activity_quantiles.isnan().any():
            raise ValueError("this StackedISA has no filters yet; call its fit() on your clips or images first")

    def frame_mask(self, mask: Tensor, length: int) -> Tensor:
        # A window that reaches into the padding would see a cut to black.
        return mask.unfold(1, self.window[0], _STRIDE).all(2)

    def informative(self, features: Tensor) -> Tensor | None:
        if not self._percentile:
            return None
        return features[..., : self.second.in_channels].mean(-1) >= self.activity_quantiles[self._percentile]

    @torch.no_grad()
    def fit(self, batches: Batches, *, patches: int = 50_000, steps: int = 100, seed: int = 0) -> Self:
        """Learn both layers, one after the other, from a uniform sample of windows. Returns the backbone.

        Args:
            batches: clips [B,3,T,H,W] or images [B,3,H,W], as uint8 or as floats from 0 to 1. Give one batch, or an
                iterable of batches or of (x, mask) tuples.
            patches: the size of the sample, which bounds the memory.
            steps: the steps of gradient descent in each layer. With 0 the filters are random orthonormal ones.
            seed: the same seed and data give the same filters.
        """
        check_count("steps", steps, least=0)
        generator = torch.Generator().manual_seed(seed)
        sample = sample_rows((self._windows(*batch, generator) for batch in each_batch(batches)), patches, seed)
        least = max(self.first.out_channels, self.second.out_channels)
        if len(sample) <= least:
            raise ValueError(f"expected more than {least} patches of {self.window} to learn from, got {len(sample)}")
        windows = sample.view(-1, 1, *self.window)
        with full_precision(windows):
            frames, rows, columns = self.first.kernel_size
            corners = windows[..., :frames, :rows, :columns].flatten(1) / 255
            # Filters learnt from patches without their mean have none either, so they ignore the brightness.
            weight, _ = _fit_layer(corners.sub_(corners.mean(1, keepdim=True)), self.first, steps, generator)
            self.first.weight.copy_((weight - weight.mean(1, keepdim=True)).view_as(self.first.weight))
            responses = torch.cat([self.first_responses(part / 255).flatten(1) for part in windows.split(1024)])
            weight, bias = _fit_layer(responses, self.second, steps, generator)
        self.second.load_state_dict({"weight": weight.view_as(self.second.weight), "bias": bias})
        self.activity_quantiles.copy_(responses.mean(1).quantile(torch.linspace(0, 1, 101).to(responses)))
        return self

    def _grey(self, x: Tensor) -> Tensor:
        """[B,1,T,H,W]"""
        clips = x if self.takes_clips else x[:, :, None]
        if clips.ndim != 5 or any(side < least for side, least in zip(clips.shape[2:], self.window, strict=True)):
            expected = "clips [B,3,T,H,W]" if self.takes_clips else "images [B,3,H,W]"
            least = self.window if self.takes_clips else self.window[1:]
            raise ValueError(f"expected {expected} of at least {list(least)}, got shape {list(x.shape)}")
        return clips.mean(1, keepdim=True)

    def _windows(self, x: Tensor, mask: Tensor | None, generator: torch.Generator) -> Tensor:
        """uint8 windows [n, frames·rows·columns] at random places, about four times as many as would tile the clips."""
        device = self.first.weight.device
        if x.is_floating_point() and not ((x >= 0) & (x <= 1)).all():
            raise ValueError("expected uint8 pixels, or floats from 0 to 1 without further normalisation")
        windows = self._grey(x.to(device) * (255.0 if x.is_floating_point() else 1.0))[:, 0].round().byte()
        count = 4 * windows.numel() // torch.Size(self.window).numel()
        for axis, side in enumerate(self.window, 1):
            windows = windows.unfold(axis, side, 1)
        places = [torch.randint(size, (count,), generator=generator).to(device) for size in windows.shape[:4]]
        if mask is not None:
            whole = mask.to(device).unfold(1, self.window[0], 1).all(2)[places[0], places[1]]
            places = [place[whole] for place in places]
        return windows[tuple(places)].flatten(1)


def _fit_layer(patches: Tensor, layer: nn.Conv3d, steps: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The weight [F,size] and bias [F] that whiten `patches` [n,size] and then apply the learnt filters."""
    whitening = Whitening.fit(patches, layer.out_channels, shrinkage=_SHRINKAGE)
    white = torch.addmm(whitening.bias, patches, whitening.weight.T)
    scale = white[:, 0].std().reciprocal()
    filters = fit_subspaces(white.mul_(scale), steps, generator) * scale
    return filters @ whitening.weight, filters @ whitening.bias
