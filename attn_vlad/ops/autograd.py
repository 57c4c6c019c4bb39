"""The fused ops as differentiable functions. A backward pass that is itself differentiated runs the reference."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import private, reference, registry
from .operands import Operands, Options, Residuals
from .products import product


def full_precision(x: Tensor) -> AbstractContextManager:
    """A context in which autocast is off on x's device."""
    device = x.device.type
    enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if enabled else nullcontext()


class AggregateFunction(Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *tensors: Any) -> tuple[Tensor, ...]:
        result = registry.aggregate(Operands(*tensors), options._replace(keep_positions=True))
        ctx.save_for_backward(result.scores, result.norms, *tensors)
        ctx.options = options
        return tuple(result) if options.keep_positions else (result.sums, result.mass)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        scores, norms, *tensors = ctx.saved_tensors
        needs = list(ctx.needs_input_grad[1:])
        with full_precision(scores):
            if needs_reference(upstream[0]):
                grads = differentiate(lambda *t: reference.aggregate(Operands(*t), ctx.options), tensors, upstream)
            else:
                d_results = [*upstream, None, None][:4]
                grads = registry.aggregate_backward(Operands(*tensors), ctx.options, [scores, norms], d_results, needs)
        return None, *grads


class NormalizeFunction(Function):
    @staticmethod
    def forward(ctx: Any, eps: float, dtype: torch.dtype, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.eps, ctx.dtype = eps, dtype
        return registry.normalize(Residuals(*tensors), eps, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        with full_precision(upstream):
            if needs_reference(upstream):
                grads = differentiate(
                    lambda *t: [reference.normalize(Residuals(*t), ctx.eps, ctx.dtype)], tensors, [upstream]
                )
            else:
                grads = registry.normalize_backward(Residuals(*tensors), ctx.eps, upstream)
        return None, None, *grads


class AttendFunction(Function):
    """Passes on the result of PyTorch's flash attention, whose own backward pass has no derivative."""

    @staticmethod
    def forward(ctx: Any, attended: Tensor, *tensors: Any) -> Tensor:
        ctx.save_for_backward(*tensors)
        return attended.view_as(attended)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return None, *differentiate(lambda *t: [reference.attend(*t)], ctx.saved_tensors, [upstream])
        return upstream, None, None, None, None


class SecondMomentFunction(Function):
    """The result is symmetric, so its backward pass needs one product where autograd would run two."""

    @staticmethod
    def forward(ctx: Any, columns: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(columns, weights)
        return reference.second_moment(columns, weights)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        columns, weights = ctx.saved_tensors
        with full_precision(columns):
            both = upstream + upstream.mT
            if needs_reference(upstream) or torch.compiler.is_compiling():
                d_columns = both @ columns
                return d_columns * weights[:, None], (d_columns * columns).sum(1) / 2
            d_columns = product(both, columns)
            d_weights = (d_columns * columns).sum(1).div_(2)
            return d_columns.mul_(weights[:, None]), d_weights


def needs_reference(upstream: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, or batched as by `jacobian(vectorize=True)`."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or private.is_batched(upstream)


@torch.enable_grad()
def differentiate(
    formula: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor | None], upstream: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradient of each of `tensors`, itself differentiable."""
    # Fresh views, or a tensor that was computed from another (a gate from x) would be counted twice.
    views = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    wanted = {index: view for index, view in enumerate(views) if view is not None and view.requires_grad}
    pairs = [pair for pair in zip(formula(*views), upstream, strict=False) if pair[0].requires_grad]
    outputs, d_outputs = zip(*pairs, strict=True)
    grads = torch.autograd.grad(outputs, list(wanted.values()), d_outputs, create_graph=True, allow_unused=True)
    found = dict(zip(wanted, grads, strict=True))
    return [found.get(index) for index in range(len(views))]
