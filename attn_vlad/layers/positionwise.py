"""Stock layers on descriptors [B,N,C]: by the fastest route on a CPU, and with masks."""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from ..ops import products


def transform(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear`. Where oneDNN is the faster library, a 1×1 convolution leads to it, also when compiled."""
    if products.ONEDNN_IS_FASTER and rows.is_cpu and rows.ndim == 3 and not torch.compiler.is_exporting():
        return conv2d(rows[:, :, None].permute(0, 3, 1, 2), weight[..., None, None], bias)[..., 0].mT
    return linear(rows, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return transform(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    """On a CPU, uniform numbers come three times as fast as torch's Bernoulli ones."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not input.is_cpu or not 0 < self.p < 1 or torch.compiler.is_exporting():
            return super().forward(input)
        draw = _dropout_factors_op if torch.compiler.is_compiling() else _dropout_factors
        return input * draw(torch.empty(input.shape, dtype=torch.float32, device="cpu"), self.p).to(input.dtype)


def _dropout_factors(like: Tensor, share: float) -> Tensor:
    return torch.rand_like(like).ge_(share).div_(1 - share)


# Hidden from Inductor, whose own generator and boolean masks are several times as slow on a CPU.
_dropout_factors_op = torch.library.custom_op(
    "attn_vlad::dropout_factors", _dropout_factors, mutates_args=(), tags=[torch.Tag.nondeterministic_seeded]
)
_dropout_factors_op.register_fake(lambda like, share: torch.empty_like(like))


def batch_norm(norm: nn.Module, x: Tensor, mask: Tensor | None) -> Tensor:
    """A `BatchNorm1d` on x [B,N,C]. Masked positions stay out of its statistics, and come out finite if they were."""
    if mask is None or not norm.training:
        return norm(x.flatten(0, 1)).view(x.shape)
    used = norm(x[mask])
    return used.new_zeros(x.shape).index_put((mask,), used)
