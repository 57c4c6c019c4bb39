"""The steps of a layer, each by the reference or by fused PyTorch ops, and the choice between the two."""

from collections.abc import Iterable
from typing import get_args

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from . import private, reference, registry
from .autograd import AggregateFunction, AttendFunction, NormalizeFunction, SecondMomentFunction
from .operands import Aggregate, Backend, Operands, Options, Residuals

_BACKENDS = get_args(Backend)
# There, `is_exporting` is true under plain `torch.compile` too.
_COMPILE_CLAIMS_EXPORT = torch.__version__ < "2.14"


def check_backend(backend: str) -> None:
    if backend not in _BACKENDS:
        raise ValueError(f"expected a backend among {_BACKENDS}, got {backend!r}")


def choose_backend(backend: str) -> str:
    """The backend that the steps take now: "reference" or "torch"."""
    check_backend(backend)
    return "reference" if backend == "reference" or _needs_plain_autograd() else "torch"


def aggregate(operands: Operands, options: Options, backend: str) -> Aggregate:
    """`reference.aggregate` on a backend from `choose_backend`. Call it with autocast off."""
    if backend == "reference":
        return reference.aggregate(operands, options)
    if not _needs_gradient(operands):
        return registry.aggregate(operands, options)
    sums, mass, *positions = AggregateFunction.apply(options, *operands)
    return Aggregate(sums, mass, *(positions or [mass.new_empty(0)] * 2))


def normalize(residuals: Residuals, eps: float, dtype: torch.dtype, backend: str) -> Tensor:
    """`reference.normalize` on a backend from `choose_backend`. Call it with autocast off."""
    if backend == "reference":
        return reference.normalize(residuals, eps, dtype)
    if not _needs_gradient(residuals):
        return registry.normalize(residuals, eps, dtype)
    return NormalizeFunction.apply(eps, dtype, *residuals)


def second_moment(columns: Tensor, weights: Tensor, backend: str) -> Tensor:
    """`reference.second_moment`. Call it with autocast off."""
    if backend == "reference" or not _needs_gradient((columns, weights)):
        return reference.second_moment(columns, weights)
    return SecondMomentFunction.apply(columns, weights)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    """`reference.attend` over the keys that `mask` [B,N] keeps. The fast backends build no [N,N] tensor."""
    # Finite, so that a fully masked sample gives no NaN.
    key_bias = None if mask is None else torch.where(mask[:, None], 0.0, -1e30).to(keys.dtype)
    if backend == "reference" or keys.numel() == 0:
        return reference.attend(queries, keys, values, key_bias)
    # Flash attention needs one width for all three, and on a GPU a multiple of 8.
    width = -(-max(keys.shape[2], values.shape[2]) // 8) * 8
    q, k, v = (pad(part, (0, width - part.shape[2])).contiguous()[:, None] for part in (queries, keys, values))
    attended = scaled_dot_product_attention(q, k, v, None if key_bias is None else key_bias[:, None], scale=1.0)
    attended = attended[:, 0, :, : values.shape[2]]
    if torch.compiler.is_compiling() or not attended.requires_grad:
        return attended
    return AttendFunction.apply(attended, queries, keys, values, key_bias)


def _needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _needs_plain_autograd() -> bool:
    """Export and tracing must record standard ops; `torch.func` and forward mode need their derivative rules."""
    exporting = torch.compiler.is_exporting() and not (_COMPILE_CLAIMS_EXPORT and torch.compiler.is_dynamo_compiling())
    return exporting or torch.jit.is_tracing() or private.is_transforming()
