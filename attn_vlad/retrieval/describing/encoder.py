"""Photos to local features and descriptors, as fast as the device allows."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from ...data.images import Photo, PhotoError, Pixels, is_file, load_pixels
from ...models import Model
from ...models.fitting import fit_to_sample
from ...ops import has_bfloat16
from . import patches
from .default_model import SHARPNESS

T = TypeVar("T")

# Photos between two commits, and so the most work that a crash loses.
CHUNK = 32
# Of one batch. Some imported models take photos at their full size.
_BATCH_VALUES = 32 * 3 * 512 * 512


class Encoded(NamedTuple):
    original_size: tuple[int, int]
    digest: bytes | None
    """Of the file's content."""
    patches: bytes
    descriptor: Tensor
    features: Tensor | None
    """[h,w,D], kept while the vocabulary may still change."""


def pooling_of(model: Model) -> nn.Module:
    """The parts of `model` that a vocabulary sets."""
    return nn.ModuleDict({name: part for name in ("reduce", "pool") if (part := getattr(model, name)) is not None})


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:16]


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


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


class Encoder:
    """Takes over `model`. Its backbone runs in bfloat16 where the hardware has that, unless `full_precision`."""

    def __init__(self, model: Model, device: torch.device, full_precision: bool = False) -> None:
        self.fits_vocabulary = model.pool.needs_fitting
        self.device = device
        dtype = torch.bfloat16 if not full_precision and has_bfloat16(device) else torch.float32
        self.model = model.eval().to(device, torch.float32)
        self.dtype = model.backbone.lower_precision(dtype)
        self.vocabulary: bytes | None = None
        self._batch = torch.get_num_threads() if device.type == "cpu" else CHUNK

    def use_vocabulary(self, vocabulary: bytes | None) -> None:
        if vocabulary is not None and vocabulary != self.vocabulary:
            pooling_of(self.model).load_state_dict(load(vocabulary))
            self.vocabulary = vocabulary

    def fit_vocabulary(self, sample: Tensor, seed: int) -> bytes:
        """Fit the pooling to local descriptors [n,D], and return its weights."""
        # One small photo may have fewer positions than there are clusters.
        sample = sample.repeat(math.ceil(self.model.pool.least_descriptors / len(sample)), 1)
        fit_to_sample(self.model, sample.to(self.device), seed, SHARPNESS)
        self.vocabulary = save({name: value.cpu() for name, value in pooling_of(self.model).state_dict().items()})
        return self.vocabulary

    def encode(self, photos: Iterable[Photo], keep_features: bool = False) -> Iterator[list[Encoded | PhotoError]]:
        """Chunk by chunk, each photo's encoding or the reason that it has none."""
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            waiting = []
            for chunk in chunks(photos, CHUNK):
                waiting.append(pool.map(self._load, chunk))
                # A GPU computes while the next chunk decodes. A CPU is faster doing one after the other.
                if len(waiting) > (self.device.type != "cpu"):
                    yield self._encode_chunk(list(waiting.pop(0)), keep_features)
            for loaded in waiting:
                yield self._encode_chunk(list(loaded), keep_features)

    @torch.no_grad()
    def describe(self, features: Sequence[Tensor]) -> Tensor:
        """Descriptors [n, size] on the CPU, from features [h,w,D] of any sizes."""
        described = self._by_shape(self._describe, features)
        return torch.stack(described) if described else torch.empty(0, self.model.descriptor_size)

    def _describe(self, features: Tensor) -> Tensor:
        if self.device.type != "cuda" or features.dtype != torch.bfloat16:
            return self.model.describe_features(features.float()).cpu()
        # The kernels read the features as they are. Autocast is for the float32 weights of the model's other parts.
        with torch.autocast("cuda", torch.bfloat16):
            return self.model.describe_features(features).float().cpu()

    def _load(self, photo: Photo) -> tuple[Photo, Pixels, bytes | None] | PhotoError:
        try:
            pixels = load_pixels(photo, self.model.preprocessing)
            return photo, pixels, file_digest(Path(photo)) if is_file(photo) else None  # type: ignore[arg-type]
        except PhotoError as error:
            return error
        except OSError as error:
            return PhotoError(f"{photo}: {error.strerror}")

    @torch.no_grad()
    def _encode_chunk(self, loaded: list, keep_features: bool) -> list[Encoded | PhotoError]:
        good = [index for index, item in enumerate(loaded) if not isinstance(item, PhotoError)]
        features = self._by_shape(self._features, [loaded[index][1].values for index in good])
        for index, local, descriptor in zip(good, features, self.describe(features), strict=True):
            photo, pixels, digest = loaded[index]
            if not descriptor.isfinite().all() or not descriptor.any():
                fault = "gives NaN for it" if descriptor.any() else "finds nothing in it to describe"
                loaded[index] = PhotoError(f"{photo if is_file(photo) else 'a frame'}: the model {fault}")
                continue
            # A later vocabulary is fitted from the stored patches, so then none may be merged.
            grid = self.model.patches(local)
            packed = patches.pack(grid if self.fits_vocabulary else patches.shrink(grid.float()))
            kept = local.to("cpu", copy=True) if keep_features else None
            loaded[index] = Encoded(pixels.original_size, digest, packed, descriptor.clone(), kept)
        return loaded

    def _features(self, pixels: Tensor) -> Tensor:
        features, _ = self.model.local_features(self.model.preprocessing.normalize(pixels).to(self.dtype))
        if features.ndim == 4:
            return features
        rows = max(1, round(math.sqrt(features.shape[1] * pixels.shape[2] / pixels.shape[3])))
        return features.unflatten(1, (rows if features.shape[1] % rows == 0 else 1, -1))

    def _by_shape(self, function: Callable[[Tensor], Tensor], items: Sequence[Tensor]) -> list[Tensor]:
        """`function` on batches of equally shaped items, with the results in the items' order."""
        groups, results = defaultdict(list), dict[int, Tensor]()
        for index, item in enumerate(items):
            groups[item.shape].append(index)
        for group in groups.values():
            size = min(self._batch, max(1, _BATCH_VALUES // items[group[0]].numel()))
            for batch in chunks(group, size):
                stacked = torch.stack([items[index] for index in batch]).to(self.device)
                results.update(zip(batch, function(stacked), strict=True))
        return [results[index] for index in range(len(items))]
