"""A photo's local features in two bits per value. They need no vocabulary, so a new one can be fitted from them."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pad

# What 448 positions of 384 channels take.
MAX_VALUES = 180_000

# The best four levels for a unit Gaussian (Lloyd and Max), enlarged so that decoding does not shrink a patch.
_LEVELS = torch.tensor([-1.51, -0.453, 0.453, 1.51]) / 0.883
_THRESHOLD = 0.98
_HEADER = 12  # Bytes.
_SHIFTS = torch.tensor([0, 2, 4, 6])
_BYTE_TO_VALUES = _LEVELS[torch.arange(256)[:, None] >> _SHIFTS & 3].numpy()


def shrink(features: Tensor) -> Tensor:
    """Features [h,w,D], averaged onto a coarser grid if they have more than MAX_VALUES."""
    if features.numel() <= MAX_VALUES:
        return features
    factor = (MAX_VALUES / features.numel()) ** 0.5
    grid = [max(1, int(side * factor)) for side in features.shape[:2]]
    if features.is_mps:  # It pools only to grids that divide the map.
        features = features.cpu()
    return adaptive_avg_pool2d(features.permute(2, 0, 1), (grid[0], grid[1])).permute(1, 2, 0)


def pack_all(features: Tensor) -> list[bytes]:
    """Each of the maps [B,h,w,D] as bytes, packed on their device. docs/formats.md gives the layout."""
    rows = features.flatten(1, 2).float()
    mean = rows.mean(1, keepdim=True)
    rows = rows - mean
    channel_scale = rows.square().mean(1, keepdim=True).sqrt()
    rows /= channel_scale.clamp_min(1e-20)
    patch_scale = torch.linalg.vector_norm(rows, dim=2) / rows.shape[2] ** 0.5
    limit = _THRESHOLD * patch_scale[..., None]
    codes = (rows > -limit).view(torch.uint8) + (rows > 0).view(torch.uint8) + (rows > limit).view(torch.uint8)
    codes = codes.flatten(1)
    quads = pad(codes, (0, -codes.shape[1] % 4)).view(torch.int32)
    packed = (quads | quads >> 6 | quads >> 12 | quads >> 18).to(torch.uint8)
    scales = torch.cat([mean[:, 0], channel_scale[:, 0], patch_scale], 1).bfloat16().view(torch.uint8)
    header = np.array(features.shape[1:], "<u4").tobytes()
    return [header + row.tobytes() for row in torch.cat([scales, packed], 1).cpu().numpy()]


def unpack(data: bytes) -> Tensor:
    """The features [h,w,D] that were packed, roughly."""
    levels, mean, channel_scale, patch_scale = _read(data)
    return levels.mul_(patch_scale.view(*levels.shape[:2], 1)).mul_(channel_scale).add_(mean)


def standardised(data: bytes) -> Tensor:
    """The features [h,w,D] less each channel's mean and over its deviation, each patch up to a factor."""
    levels, _, channel_scale, _ = _read(data)
    # A constant channel has codes too, which would make all photos alike.
    return levels if channel_scale.all() else levels.mul_(channel_scale > 0)


def standardised_together(packed: Sequence[bytes], device: torch.device) -> Tensor:
    """`standardised` [B,h,w,D] for maps of one shape. They go to `device` packed, at a sixteenth of the size."""
    height, width, dim = shape_of(packed[0])
    count = height * width
    data = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8).view(len(packed), -1).to(device)
    scales_end = _HEADER + 2 * (2 * dim + count)
    channel_scale = data[:, _HEADER + 2 * dim : _HEADER + 4 * dim].flatten().view(torch.bfloat16).view(-1, 1, 1, dim)
    levels = _byte_to_values(device)[data[:, scales_end:].int()].flatten(1)[:, : count * dim]
    return levels.unflatten(1, (height, width, dim)) * (channel_scale > 0)


def shape_of(data: bytes) -> tuple[int, ...]:
    """h, w and D."""
    return tuple(np.frombuffer(data, "<u4", 3).tolist())


@cache
def _byte_to_values(device: torch.device) -> Tensor:
    return torch.from_numpy(_BYTE_TO_VALUES).to(device)


def _read(data: bytes) -> tuple[Tensor, ...]:
    """The levels [h,w,D], the channels' means [D] and scales [D], and the patches' scales [h·w]."""
    height, width, dim = shape_of(data)
    count = height * width
    scales = np.frombuffer(data, "<i2", 2 * dim + count, _HEADER)
    levels = _BYTE_TO_VALUES.take(np.frombuffer(data, np.uint8, offset=_HEADER + scales.nbytes), axis=0)
    grid = torch.from_numpy(levels.ravel()[: count * dim].reshape(height, width, dim))
    return grid, *torch.tensor(scales).view(torch.bfloat16).float().split([dim, dim, count])
