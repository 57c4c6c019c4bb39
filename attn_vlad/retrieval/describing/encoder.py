"""Photos to local features and descriptors, as fast as the device allows."""

import hashlib
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from ...data.images import PhotoError
from ...models import Model
from ...models.fitting import fit_to_sample
from ...ops import has_bfloat16
from . import patches
from .default_model import SHARPNESS
from .encoded import Encoded, Input
from .loading import CHUNK, Loaded, chunks, load_chunks

# Of one batch. Some imported models take photos at their full size.
_BATCH_VALUES = 32 * 3 * 512 * 512
_LEAST_GPU_READERS = 8


class Encodes(Protocol):
    def encode(
        self, photos: Iterable[Input], keep_features: bool = False, keep_patches: bool = True
    ) -> Iterator[list[Encoded | PhotoError]]: ...


def pooling_of(model: Model) -> nn.Module:
    """The parts of `model` that a vocabulary sets."""
    return nn.ModuleDict({name: part for name in ("reduce", "pool") if (part := getattr(model, name)) is not None})


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, or a GPU if there is one."""
    if name is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device {name} cannot be used: {str(error).splitlines()[0]}") from error
    return probe.device


def _trimmed(photo: Encoded, keep_features: bool, keep_patches: bool) -> Encoded:
    features = photo.features if keep_features else None
    return replace(photo, features=features, patches=photo.patches if keep_patches else None)


class Encoder:
    """Takes over `model`. Its backbone runs in bfloat16 where the hardware has that, unless `full_precision`."""

    def __init__(self, model: Model, device: torch.device, full_precision: bool = False) -> None:
        self.fits_vocabulary = model.pool.needs_fitting
        self.device = device
        dtype = torch.bfloat16 if not full_precision and has_bfloat16(device) else torch.float32
        self.model = model.eval().to(device, torch.float32)
        self.dtype = model.backbone.lower_precision(dtype)
        self.vocabulary: bytes | None = None
        self.vocabulary_hash: bytes | None = None
        # A GPU computes while the next chunks decode. A CPU is faster doing one after the other.
        self.chunks_ahead = 0 if device.type == "cpu" else 2
        self._readers = torch.get_num_threads()
        if device.type != "cpu":  # torchrun gives each process one thread, which could not feed a GPU.
            self._readers = max(self._readers, min(_LEAST_GPU_READERS, os.cpu_count() or 1))
        self._batch = torch.get_num_threads() if device.type == "cpu" else CHUNK

    def use_vocabulary(self, vocabulary: bytes | None) -> None:
        if vocabulary is not None and vocabulary != self.vocabulary:
            pooling_of(self.model).load_state_dict(load(vocabulary))
            self._record(vocabulary)

    def fit_vocabulary(self, sample: Tensor, seed: int) -> bytes:
        """Fit the pooling to local descriptors [n,D], and return its weights."""
        # One small photo may have fewer positions than there are clusters.
        sample = sample.repeat(math.ceil(self.model.pool.least_descriptors / len(sample)), 1)
        fit_to_sample(self.model, sample.to(self.device), seed, SHARPNESS)
        vocabulary = save({name: value.cpu() for name, value in pooling_of(self.model).state_dict().items()})
        self._record(vocabulary)
        return vocabulary

    def encode(
        self, photos: Iterable[Input], keep_features: bool = False, keep_patches: bool = True
    ) -> Iterator[list[Encoded | PhotoError]]:
        """Chunk by chunk, each photo's encoding or the reason that it has none."""
        encode_batch = partial(self._encode_batch, keep_features=keep_features, keep_patches=keep_patches)
        for chunk in load_chunks(photos, self.model.preprocessing, self._readers, self.chunks_ahead):
            loaded = [item for item in chunk if isinstance(item, Loaded)]
            encoded_now = iter(self._by_shape(encode_batch, loaded, lambda item: item.pixels.values))
            encoded_before = iter(self.refreshed([item for item in chunk if isinstance(item, Encoded)]))
            results: list[Encoded | PhotoError] = []
            for item in chunk:
                if isinstance(item, Loaded):
                    results.append(next(encoded_now))
                elif isinstance(item, Encoded):
                    results.append(_trimmed(next(encoded_before), keep_features, keep_patches))
                else:
                    results.append(item)
            yield results

    def refreshed(self, photos: Sequence[Encoded]) -> list[Encoded]:
        """`photos`, with descriptors from the current vocabulary."""
        features = {p: p.features for p in photos if p.vocabulary != self.vocabulary_hash and p.features is not None}
        fresh = {
            photo: replace(photo, descriptor=descriptor, vocabulary=self.vocabulary_hash)
            for photo, descriptor in zip(features, self.describe(list(features.values())), strict=True)
        }
        return [fresh.get(photo, photo) for photo in photos]

    @torch.no_grad()
    def describe(self, features: Sequence[Tensor]) -> Tensor:
        """Descriptors [n, size] on the CPU, from features [h,w,D] of any sizes."""
        described = self._by_shape(lambda batch: self._describe(torch.stack(batch).to(self.device)).cpu(), features)
        return torch.stack(described) if described else torch.empty(0, self.model.descriptor_size)

    def _record(self, vocabulary: bytes) -> None:
        self.vocabulary, self.vocabulary_hash = vocabulary, hashlib.sha256(vocabulary).digest()

    def _describe(self, features: Tensor) -> Tensor:
        if self.device.type != "cuda" or features.dtype != torch.bfloat16:
            return self.model.describe_features(features.float())
        # The kernels read the features as they are. Autocast is for the float32 weights of the model's other parts.
        with torch.autocast("cuda", torch.bfloat16):
            return self.model.describe_features(features).float()

    @torch.no_grad()
    def _encode_batch(self, batch: list[Loaded], keep_features: bool, keep_patches: bool) -> list[Encoded | PhotoError]:
        """The device is waited for only when all its work is queued, and never for a single photo of the batch."""
        features = self._features(self._sent(batch)).contiguous()
        on_device = self._describe(features)
        packed = self._pack(features) if keep_patches else [None] * len(batch)
        descriptors = on_device.cpu().numpy()
        kept = [local.clone() for local in features.cpu()] if keep_features else [None] * len(batch)
        peaks = np.abs(descriptors).max(1)
        results: list[Encoded | PhotoError] = []
        for item, descriptor, peak, own_patches, local in zip(batch, descriptors, peaks, packed, kept, strict=True):
            if 0 < peak < math.inf:
                size, vector = item.pixels.original_size, torch.from_numpy(descriptor.copy())
                encoded = Encoded(size, vector, own_patches, local, item.origin, item.digest, self.vocabulary_hash)
                results.append(encoded)
            else:
                fault = "finds nothing in it to describe" if peak == 0 else "gives NaN for it"
                results.append(PhotoError(f"{item.origin.file if item.origin else 'a frame'}: the model {fault}"))
        return results

    def _sent(self, batch: list[Loaded]) -> Tensor:
        """The pixels [B,C,H,W] on the device."""
        first, is_pinned = batch[0].pixels.values, self.device.type == "cuda"
        # Decoders give channels last, so this order copies whole rows.
        shape = (len(batch), *first.shape[1:], len(first))
        pixels = torch.empty(shape, dtype=first.dtype, device="cpu", pin_memory=is_pinned)
        # Not by torch, whose threads would first wait for the readers' cores, and then spin on them.
        np.stack([item.pixels.values.numpy().transpose(1, 2, 0) for item in batch], out=pixels.numpy())
        return pixels.to(self.device, non_blocking=is_pinned).permute(0, 3, 1, 2).contiguous()

    def _pack(self, features: Tensor) -> Sequence[bytes | None]:
        grids = self.model.patches(features)
        # A later vocabulary is fitted from the stored patches, so then none may be merged.
        if not self.fits_vocabulary and grids[0].numel() > patches.MAX_VALUES:
            grids = torch.stack([patches.shrink(grid.float()) for grid in grids])
        return patches.pack_all(grids)

    def _features(self, pixels: Tensor) -> Tensor:
        features, _ = self.model.local_features(self.model.preprocessing.normalize(pixels).to(self.dtype))
        if features.ndim == 4:
            return features
        rows = max(1, round(math.sqrt(features.shape[1] * pixels.shape[2] / pixels.shape[3])))
        if features.shape[1] % rows:  # The tokens form no grid of the photo's shape.
            rows = 1
        return features.unflatten(1, (rows, -1))

    def _by_shape[T, R](
        self, function: Callable[[list[T]], Iterable[R]], items: Sequence[T], tensor: Callable[[T], Any] = lambda x: x
    ) -> list[R]:
        """`function` on batches of items whose `tensor` has one shape, with the results in the items' order."""
        groups, results = defaultdict(list), dict[int, R]()
        for index, item in enumerate(items):
            groups[tensor(item).shape].append(index)
        for shape, group in groups.items():
            for batch in chunks(group, min(self._batch, max(1, _BATCH_VALUES // shape.numel()))):
                results.update(zip(batch, function([items[index] for index in batch]), strict=True))
        return [results[index] for index in range(len(items))]
