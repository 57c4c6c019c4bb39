"""The three forms in which FAISS holds descriptors, by the size of the collection."""

import math
from abc import ABC, abstractmethod
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...layers import Whitening
from ...ops.products import product
from .faiss_index import FaissIndex

# Photos beyond which only trained codes are fast enough.
TRAINED_FROM = 100_000
# Values beyond which float32 descriptors give way: to their signs (128 MB), or to trained codes (512 MB).
SIGNS_FROM_VALUES, _TRAINED_FROM_VALUES = 32_000_000, 128_000_000
# The signs of fewer values than this tell photos apart too poorly.
SIGNS_LEAST_SIZE = 4096
_REDUCED_SIZE = 1024


class Codes(ABC):
    """Turns descriptors, and the directions of queries, into what a FAISS index takes."""

    candidates: int
    """How many photos FAISS proposes at least. Their stored descriptors put them in order."""
    sample_size = 0

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights

    @classmethod
    @abstractmethod
    def start(cls, index: FaissIndex, sample: Tensor) -> Self:
        """Set up an empty `index` for descriptors like `sample` [≤sample_size, size]."""

    @abstractmethod
    def of_descriptors(self, descriptors: Tensor) -> np.ndarray: ...

    @abstractmethod
    def of_directions(self, directions: Tensor) -> np.ndarray: ...


class Floats(Codes):
    """The descriptors themselves."""

    candidates = 50

    @classmethod
    def start(cls, index: FaissIndex, sample: Tensor) -> Self:
        index.start_floats(sample.shape[1])
        return cls(torch.empty(0))

    def of_descriptors(self, descriptors: Tensor) -> np.ndarray:
        return descriptors.numpy()

    def of_directions(self, directions: Tensor) -> np.ndarray:
        return directions.numpy()


class Signs(Codes):
    """One bit for each value: whether it lies above `weights` [size]. They need no training, so no stream waits."""

    candidates = 200
    sample_size = 512

    @classmethod
    def start(cls, index: FaissIndex, sample: Tensor) -> Self:
        index.start_bits(8 * math.ceil(sample.shape[1] / 8))
        return cls(sample.mean(0))

    def of_descriptors(self, descriptors: Tensor) -> np.ndarray:
        return np.packbits(descriptors.numpy() > self.weights.numpy(), axis=1)

    def of_directions(self, directions: Tensor) -> np.ndarray:
        return np.packbits(directions.numpy() > 0, axis=1)


class Trained(Codes):
    """PCA to 1,024 values, a rotation that evens out their variances, and two bits for each.

    `weights` is [size + 1, reduced]: the last row is a bias.
    """

    candidates = 100
    sample_size = 4096

    @classmethod
    def start(cls, index: FaissIndex, sample: Tensor) -> Self:
        reduced = min(_REDUCED_SIZE, len(sample) // 2, sample.shape[1])
        pca = Whitening.fit(sample, reduced, shrinkage=1).requires_grad_(False)
        width = 4 * math.ceil(reduced / 4)
        rotation = torch.linalg.qr(torch.randn(width, width, generator=torch.Generator().manual_seed(0))).Q[:reduced]
        codes = cls(torch.cat([pca.weight.T, pca.bias[None]]) @ rotation)
        index.start_trained(codes.of_descriptors(sample))
        return codes

    def of_descriptors(self, descriptors: Tensor) -> np.ndarray:
        return normalize(product(descriptors, self.weights[None, :-1])[0] + self.weights[-1]).numpy()

    def of_directions(self, directions: Tensor) -> np.ndarray:
        return normalize(product(directions, self.weights[None, :-1])[0]).numpy()


def codes_for(count: int, size: int) -> type[Codes]:
    """The form for `count` descriptors of `size` values."""
    if count > TRAINED_FROM:
        return Trained
    if size >= SIGNS_LEAST_SIZE:
        return Signs if count * size > SIGNS_FROM_VALUES else Floats
    return Trained if count * size > _TRAINED_FROM_VALUES else Floats
