"""Comparing descriptors by what sets them apart within one collection. The stored descriptors stay as they are."""

from typing import Self

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import normalize

from ...layers.pca import principal_components
from ...ops.products import product

SAMPLE_SIZE = 512
# Among few photos the strongest axes are the classes or the places themselves, so each axis needs this many.
_PHOTOS_PER_AXIS = 32
# The mean of a few photos is mostly those photos themselves. At this many, half of it is removed.
_HALF_TRUST = 32
# A collection of near-copies has almost no variance beyond its first axes, which must not vanish for that.
_LEAST_SCALE = 0.25


class Adaptation:
    """Cosines after removing a collection's mean and shortening its strongest axes.

    `centre` is [size]. `axes` [a,size] are orthogonal; each loses its squared length as a share of its variance.
    """

    def __init__(self, centre: Tensor, axes: Tensor) -> None:
        self.centre, self._axes = centre, axes

    @classmethod
    def fit(cls, sample: Tensor) -> Self:
        """From descriptors [n,size]. The axes are whitened half-way, which keeps more right answers than in full."""
        count, size = sample.shape
        sample = normalize(sample)
        mean = sample.mean(0)
        centre = mean * count / (count + _HALF_TRUST)
        damped = min(count // _PHOTOS_PER_AXIS, size // 16)
        if damped == 0:
            return cls(centre, sample[:0])
        variances, axes = principal_components(sample.sub_(mean), damped + 1)
        variances = variances.clamp_min(1e-12)
        scales = (variances[-1] / variances[:-1]).pow(0.25).clamp_min(_LEAST_SCALE)
        return cls(centre, axes[:-1] * (1 - scales.square()).sqrt()[:, None])

    def to(self, device: torch.device) -> Self:
        return type(self)(self.centre.to(device), self._axes.to(device))

    def directions(self, queries: Tensor) -> Tensor:
        """For `queries` [n,size], vectors whose product with a centred descriptor, over its length, is the score."""
        centred = normalize(queries) - self.centre
        along = centred @ self._axes.T
        return (centred - along @ self._axes) / _lengths(centred, along)[:, None]

    def scores(self, directions: Tensor, descriptors: Tensor) -> Tensor:
        """Cosines [m,n] of `descriptors` [m,size], which are overwritten, with the queries' `directions` [n,size]."""
        # A descriptor made from stored patches is longer than 1, to make up for their noise.
        gains = vector_norm(descriptors, dim=1).clamp_min(1e-12)
        centred = descriptors.div_(gains[:, None]).sub_(self.centre)
        along = product(centred, self._axes.T[None])[0]
        return (centred @ directions.T) * (gains / _lengths(centred, along))[:, None]


def _lengths(centred: Tensor, along: Tensor) -> Tensor:
    return (vector_norm(centred, dim=1).square() - along.square().sum(1)).clamp_min(1e-12).sqrt()
