"""Running a backbone on images or on padded clips, for local features with the channels last."""

import torch
from torch import Tensor

from ..backbones import Backbone
from ..layers.inputs import as_bool


def local_features(
    backbone: Backbone, x: Tensor, mask: Tensor | None, with_class_token: bool
) -> tuple[Tensor, Tensor | None]:
    """The features [B,(T,)h,w,D] or [B,(T,)N,D], and their mask [B,T].

    `with_class_token` adds a last row to each map, which repeats that token. Whatever caches or moves the features
    then takes the token along, and `split_class_token` parts them again.
    """
    _check(backbone, x, mask)
    mask = None if mask is None else as_bool(mask)
    if x.ndim == 4:
        return _run(backbone, x, with_class_token), None
    if backbone.takes_clips:
        if mask is None:
            return _run(backbone, x, with_class_token), None
        features = _run(backbone, torch.where(mask[:, None, :, None, None], x, 0), with_class_token)
        if features.ndim == 3:
            return features, None  # Tokens mix all frames, so the padding stays black frames.
        return features, backbone.frame_mask(mask, features.shape[1])
    frames = x.transpose(1, 2)
    if mask is None or (torch.compiler.is_compiling() and not backbone.training):
        frames = frames if mask is None else torch.where(mask[..., None, None, None], frames, 0)
        return _run(backbone, _interleaved(frames.flatten(0, 1)), with_class_token).unflatten(0, frames.shape[:2]), mask
    # Padding stays out of the backbone, and so out of its batch statistics.
    used = _run(backbone, _interleaved(frames[mask]), with_class_token)
    return used.new_zeros(*mask.shape, *used.shape[1:]).index_put((mask,), used), mask


def split_class_token(features: Tensor) -> tuple[Tensor, Tensor]:
    """The maps [...,h,w,D] and their class tokens [...,D], from features [...,h+1,w,D]."""
    return features[..., :-1, :, :], features[..., -1, 0, :]


def _run(backbone: Backbone, x: Tensor, with_class_token: bool) -> Tensor:
    if not with_class_token:
        features = backbone(x)
        return features if features.ndim == 3 else features.movedim(1, -1)
    maps, tokens = backbone(x, with_class_token=True)
    return torch.cat([maps.movedim(1, -1), tokens[:, None, None].expand(-1, 1, maps.shape[3], -1)], 1)


def _interleaved(frames: Tensor) -> Tensor:
    """Convolutions and pooling run faster with the channels adjacent in memory."""
    return frames.contiguous(memory_format=torch.channels_last)


def _check(backbone: Backbone, x: Tensor, mask: Tensor | None) -> None:
    channels = len(backbone.preprocessing.mean)
    ranks = (5,) if backbone.takes_clips else (4, 5)
    if x.ndim not in ranks or x.shape[1] != channels:
        images = "" if backbone.takes_clips else f"images [B,{channels},H,W] or "
        raise ValueError(f"expected {images}clips [B,{channels},T,H,W], got shape {list(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"expected floating-point input, got {x.dtype}; see `model.preprocessing.normalize`")
    if mask is not None and (x.ndim != 5 or mask.shape != (x.shape[0], x.shape[2]) or mask.is_floating_point()):
        raise ValueError(
            f"expected a bool mask [B,T] beside clips [B,C,T,H,W], got {mask.dtype} {list(mask.shape)} "
            f"beside {list(x.shape)}"
        )
