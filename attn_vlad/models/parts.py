"""The two linear parts of a model: the reduction before its pool, and the classifier after it."""

import torch
from torch import Tensor, nn

from ..layers.fittable import Fittable
from ..layers.pca import principal_axes


class Reduction(nn.Linear, Fittable):
    """A projection of local descriptors to fewer channels, which starts at their principal axes once it is fitted."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)
        self.needs_fitting = True

    @torch.no_grad()
    def fit(self, sample: Tensor) -> Tensor:
        """Fit to `sample` [n, in_features], and return it reduced. Rows beyond the sample's rank stay random."""
        mean = sample.mean(0)
        weight = self.weight.to(sample, copy=True)
        axes = principal_axes(sample - mean, self.out_features)
        weight[: len(axes)] = axes
        self.weight.copy_(weight)
        self.bias.copy_(-weight @ mean)
        self.needs_fitting = False
        return (sample - mean) @ weight.T


class Head(nn.Linear, Fittable):
    """A linear classifier on vectors less their `centre`. Pooled vectors share a large mean, which slows learning."""

    centre: Tensor

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes)
        self.register_buffer("centre", torch.zeros(in_features))

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)
        for centre in self.buffers():
            centre.zero_()
        self.needs_fitting = True

    def forward(self, input: Tensor, dropout: float = 0.0) -> Tensor:
        return super().forward(nn.functional.dropout(input - self.centre, dropout, self.training))
