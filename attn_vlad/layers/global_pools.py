"""Average and generalised-mean pooling, with the calling convention of the VLAD layers."""

import torch
from torch import Tensor, nn

from .. import ops
from .attention import masked_mean
from .inputs import Descriptors, Layout, check_layout, flatten
from .pooling import Pooling, register_pool


@register_pool("avg")
class AveragePool(Pooling):
    """The mean [B,D] over all unmasked positions."""

    def __init__(self, dim: int, *, layout: Layout = "auto") -> None:
        super().__init__(dim)
        check_layout(layout)
        self.out_features, self.layout = dim, layout

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        local = flatten(x, self.dim, self.layout, mask)
        with ops.full_precision(x):
            return self._pool(local).to(x.dtype)

    def _pool(self, local: Descriptors) -> Tensor:
        return masked_mean(local.x, local.mask, ops.choose_backend("auto"))


@register_pool("gem")
class GeM(AveragePool):
    """The generalised mean (Radenović et al., 2018) with a learnt exponent. It ignores negative values."""

    def __init__(self, dim: int, *, layout: Layout = "auto") -> None:
        super().__init__(dim, layout=layout)
        self.exponent = nn.Parameter(torch.tensor([3.0]))

    def _pool(self, local: Descriptors) -> Tensor:
        x = local.zeroed().to(ops.wide(local.x.dtype))
        exponent = self.exponent.to(x.dtype)
        mean = masked_mean(x.clamp_min(1e-6).pow(exponent), local.mask, ops.choose_backend("auto"))
        return mean.clamp_min(1e-30).pow(1 / exponent)
