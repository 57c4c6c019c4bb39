"""PCA with whitening, as a module."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn

from .. import ops
from ..ops import reference
from .inputs import check_count
from .pca import principal_components
from .recorded import Resettable


class Whitening(Resettable):
    """Shortens descriptors from [..., in_features] to unit vectors [..., out_features]. Build one with `fit`.

    It centres them, projects them onto their principal axes, and evens out the variances along those axes.

    Examples:
        >>> descriptors = torch.randn(100, 256)
        >>> whitening = av.Whitening.fit(descriptors, 16)
        >>> whitening(descriptors).shape
        torch.Size([100, 16])
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(torch.eye(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def reset_parameters(self) -> None:
        nn.init.eye_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, descriptors: Tensor) -> Tensor:
        """L2(weight·descriptors + bias): [..., in_features] to [..., out_features], in the dtype of the input."""
        if descriptors.shape[-1] != self.in_features:
            raise ValueError(
                f"expected {self.in_features} values on the last axis, got shape {list(descriptors.shape)}"
            )
        with ops.full_precision(descriptors):
            dtype = ops.wide(descriptors.dtype)
            projected = nn.functional.linear(descriptors.to(dtype), self.weight.to(dtype), self.bias.to(dtype))
            return reference.unit(projected).to(descriptors.dtype)

    @classmethod
    @torch.no_grad()
    def fit(cls, descriptors: Tensor | Iterable[Tensor], out_features: int, *, shrinkage: float | None = None) -> Self:
        """Fit to `descriptors` [n, in_features], or to batches of them, with n > out_features.

        Each principal axis is divided by the root of (1 − shrinkage)·its variance + shrinkage·the largest variance.
        So 0 whitens fully and 1 is plain PCA. The default is √(out_features / n): a small sample estimates the
        lesser variances badly, and dividing by them amplifies noise.
        """
        data = torch.as_tensor(descriptors) if hasattr(descriptors, "shape") else torch.cat(list(descriptors))
        check_count("out_features", out_features)
        if data.ndim != 2 or not data.is_floating_point():
            raise ValueError(f"expected floating-point descriptors [n, features], got {data.dtype} {list(data.shape)}")
        count, size = data.shape
        if out_features > min(count - 1, size):
            raise ValueError(
                f"expected more than {out_features} descriptors of at least {out_features} values for "
                f"out_features={out_features}, got {count} of {size}"
            )
        shrinkage = (out_features / count) ** 0.5 if shrinkage is None else shrinkage
        if not 0 <= shrinkage <= 1:
            raise ValueError(f"expected a shrinkage between 0 and 1, got {shrinkage}")

        with ops.full_precision(data):
            mean = data.mean(0, dtype=ops.wide(data.dtype))
            if not mean.isfinite().all():
                raise ValueError("expected finite descriptors, got NaN or infinity")
            variances, axes = principal_components(data - mean, out_features)
            if not variances[0] > 0:
                raise ValueError("expected descriptors that differ, got copies of one")
            axes *= ((1 - shrinkage) * variances / variances[0] + shrinkage).clamp_min(1e-9).rsqrt()[:, None]
            return cls.from_weights(axes, -(axes @ mean))

    @classmethod
    def from_weights(cls, weight: Tensor, bias: Tensor) -> Self:
        """The module that holds `weight` [out_features, in_features] and `bias` [out_features] themselves."""
        module = cls(1, 1)
        module.out_features, module.in_features = weight.shape
        module.weight, module.bias = nn.Parameter(weight), nn.Parameter(bias)
        return module

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"
