"""A photo's local features in two bits per value. They need no vocabulary, so a new one can be fitted from them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, embedding, pad

# What 448 positions of 384 channels take.
MAX_VALUES = 180_000

# The best four levels for a unit Gaussian (Lloyd and Max), enlarged so that decoding does not shrink a patch.
_LEVELS = torch.tensor([-1.51, -0.453, 0.453, 1.51]) / 0.883
_THRESHOLD = 0.98
_SHIFTS = torch.tensor([0, 2, 4, 6])
_BYTE_TO_VALUES = _LEVELS[torch.arange(256)[:, None] >> _SHIFTS & 3]


def shrink(features: Tensor) -> Tensor:
    """Features [h,w,D], averaged onto a coarser grid if they have more than MAX_VALUES."""
    if features.numel() <= MAX_VALUES:
        return features
    factor = (MAX_VALUES / features.numel()) ** 0.5
    grid = [max(1, int(side * factor)) for side in features.shape[:2]]
    if features.is_mps:  # It pools only to grids that divide the map.
        features = features.cpu()
    return adaptive_avg_pool2d(features.permute(2, 0, 1), (grid[0], grid[1])).permute(1, 2, 0)


def pack(features: Tensor) -> bytes:
    """Features [h,w,D] as bytes. docs/formats.md gives the layout."""
    rows = features.flatten(0, 1).float()
    mean = rows.mean(0)
    rows = rows - mean
    channel_scale = rows.square().mean(0).sqrt()
    rows /= channel_scale.clamp_min(1e-20)
    patch_scale = torch.linalg.vector_norm(rows, dim=1) / rows.shape[1] ** 0.5
    limit = _THRESHOLD * patch_scale[:, None]
    codes = (rows > -limit).byte() + (rows > 0).byte() + (rows > limit).byte()
    quads = pad(codes.flatten(), (0, -codes.numel() % 4)).cpu().numpy().view("<u4")
    packed = (quads | quads >> 6 | quads >> 12 | quads >> 18).astype(np.uint8)
    scales = torch.cat([mean, channel_scale, patch_scale]).bfloat16().view(torch.int16).cpu().numpy()
    return np.array(features.shape, "<u4").tobytes() + scales.astype("<i2").tobytes() + packed.tobytes()


def unpack(data: bytes, centred: bool = False) -> Tensor:
    """The features [h,w,D] that `pack` was given, roughly; with `centred`, less their mean."""
    height, width, dim = np.frombuffer(data, "<u4", 3).tolist()
    count = height * width
    scales = np.frombuffer(data, "<i2", 2 * dim + count, 12)
    mean, channel_scale, patch_scale = torch.tensor(scales).view(torch.bfloat16).float().split([dim, dim, count])
    packed = torch.from_numpy(np.frombuffer(data, np.uint8, offset=12 + scales.nbytes).astype(np.int32))
    rows = embedding(packed, _BYTE_TO_VALUES).flatten()[: count * dim].view(count, dim)
    rows.mul_(patch_scale[:, None]).mul_(channel_scale)
    return (rows if centred else rows.add_(mean)).view(height, width, dim)
