"""The spatial and channel gates. Both start at exactly 1 and stay between 0 and 2."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .. import ops
from ..ops import reference
from .inputs import Descriptors, Layout, check_count, check_layout, flatten
from .recorded import Resettable
from .weights import ZeroLinear, linear_weights


class SpatialAttention(Resettable):
    """A learnt weight from 0 to 2 for each position of [B,D,H,W], [B,D,T,H,W] or [B,N,D]: 2·sigmoid(u·L2(x_n) + b).

    A following `NetVLAD` undoes the weights, since it scales each descriptor to unit length. Pass it
    `weights=module.gate(x)` instead, or build it with `normalize_input=False`.

    Examples:
        >>> features, attention = torch.randn(2, 32, 7, 7), av.SpatialAttention(32)
        >>> attention.gate(features).shape
        torch.Size([2, 7, 7])
        >>> av.NetVLAD(32, 8)(features, weights=attention.gate(features)).shape
        torch.Size([2, 256])
    """

    def __init__(self, dim: int, *, normalize_input: bool = True, layout: Layout = "auto") -> None:
        super().__init__()
        check_count("dim", dim)
        check_layout(layout)
        self.dim, self.normalize_input, self.layout = dim, normalize_input, layout
        self.score = ZeroLinear(dim, 1)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x times its gate, in the shape of x. Masked positions become zero."""
        local = flatten(x, self.dim, self.layout, mask)
        kept = local.zeroed()
        return local.unflatten(kept * self._gate(kept))

    def gate(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The weights, in the shape of x without D."""
        local = flatten(x, self.dim, self.layout, mask)
        return local.unflatten(self._gate(local.zeroed())[..., 0])

    def _gate(self, x: Tensor) -> Tensor:
        with ops.full_precision(x):
            descriptors = x.to(ops.wide(x.dtype))
            descriptors = reference.unit(descriptors) if self.normalize_input else descriptors
            return reference.gate(_apply(self.score, descriptors)).to(x.dtype)


class ChannelAttention(Resettable):
    """A learnt weight from 0 to 2 for each channel of [B,D,H,W], [B,D,T,H,W] or [B,N,D]: 2·sigmoid(MLP(mean of x)).

    The mean is over a sample's positions. The MLP's hidden layer has D / `reduction` units, and at least 8.

    Examples:
        >>> features, attention = torch.randn(2, 32, 7, 7), av.ChannelAttention(32)
        >>> attention(features).shape, attention.gate(features).shape
        (torch.Size([2, 32, 7, 7]), torch.Size([2, 32]))
    """

    def __init__(self, dim: int, *, reduction: int = 16, layout: Layout = "auto") -> None:
        super().__init__()
        check_count("dim", dim)
        check_count("reduction", reduction)
        check_layout(layout)
        self.dim, self.layout = dim, layout
        hidden = max(8, dim // reduction)
        self.squeeze = nn.Linear(dim, hidden)
        self.excite = ZeroLinear(hidden, dim)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """x times its gate, in the shape of x. Masked positions stay out of the mean, and become zero."""
        local = flatten(x, self.dim, self.layout, mask)
        return local.unflatten(local.zeroed() * self.gate(x, mask)[:, None])

    def gate(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The weights [B,D]."""
        local = flatten(x, self.dim, self.layout, mask)
        with ops.full_precision(x):
            return self.wide_gate(local, ops.choose_backend("auto")).to(x.dtype)

    def wide_gate(self, local: Descriptors, backend: str) -> Tensor:
        """The weights [B,D] in float32 or wider. Call it with autocast off."""
        mean = masked_mean(local.x, local.mask, backend)
        return reference.gate(_apply(self.excite, _apply(self.squeeze, mean).relu()))


def masked_mean(x: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    """The mean [B,D] of x [B,N,D] over the positions that `mask` [B,N] keeps, or 0 if there are none."""
    dtype = ops.wide(x.dtype)
    if mask is None:
        # Sums accumulate in float32 anyway, and naming a dtype copies x; only a float16 result could overflow.
        total = x.sum(1, dtype=dtype if x.dtype == torch.float16 or backend == "reference" else None)
        return total.to(dtype) / max(x.shape[1], 1)
    # A single cluster takes every position whole, and the op skips masked values without a copy of x.
    operands = ops.Operands(x, x.new_zeros(1, x.shape[2], dtype=dtype), mask=mask)
    with ops.full_precision(x):
        result = ops.aggregate(operands, ops.Options(clusters=1, normalize=False), backend)
    return result.sums[:, 0] / result.mass.clamp_min(1)


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x)` in the dtype of x."""
    weight, bias = linear_weights(layer, "each layer of a gate")
    return linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
