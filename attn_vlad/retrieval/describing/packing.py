"""`patches.pack` for a whole batch, on its device. Only the finished bytes come to the CPU."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .patches import _THRESHOLD


def pack_all(features: Tensor) -> list[bytes]:
    """Each of the maps [B,h,w,D] as bytes. docs/formats.md gives the layout."""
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
