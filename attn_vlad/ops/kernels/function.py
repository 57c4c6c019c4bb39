"""The kernels as one autograd function."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import private, stages
from ..autograd import differentiate, full_precision, needs_reference
from ..operands import Inputs, Settings
from .planner import find_route
from .traced import backward_by_reference, pool_traced

_INPUTS = len(Inputs._fields)
_NO_GRADIENTS = (False,) * _INPUTS
# Subclasses, such as fake and distributed tensors, have no memory of their own for a kernel to read.
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


def pool(inputs: Inputs, settings: Settings, required: bool) -> Tensor | None:
    """`stages.pool` by the kernels, or None if the call is PyTorch's. If `required`, an obstacle is an error."""
    wanted: tuple[bool, ...] = _NO_GRADIENTS
    if torch.is_grad_enabled():
        wanted = tuple([tensor is not None and tensor.requires_grad for tensor in inputs])
    if torch.compiler.is_compiling():
        return pool_traced(inputs, settings, wanted, required)
    if not _PLAIN.issuperset(map(type, inputs)) or private.is_recording_ops():
        return None
    route = find_route(inputs, settings, wanted, required)
    if route.plan is None:
        return None
    if wanted == _NO_GRADIENTS:
        return route.plan.forward(route.readable(inputs))[0]
    return _Pool.apply(route, settings, (wanted, required), *inputs)


class _Pool(Function):
    @staticmethod
    def forward(ctx: Any, route: Any, settings: Settings, request: tuple, *tensors: Any) -> Tensor:
        descriptors, saved = route.plan.forward(route.readable(Inputs(*tensors)))
        ctx.save_for_backward(*tensors, *saved)
        x = tensors[0]
        ctx.call = route, settings, request, (x.stride(), x.data_ptr() % 16), _kinds([*tensors, *saved])
        return descriptors

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        route, settings, (wanted, required), memory, kinds = ctx.call
        tensors = ctx.saved_tensors
        inputs, saved = Inputs(*tensors[:_INPUTS]), tensors[_INPUTS:]
        if needs_reference(upstream):
            with full_precision(upstream):
                gradients = differentiate(
                    lambda *t: [stages.pool(Inputs(*t), settings, "reference")], inputs, [upstream]
                )
            return None, None, None, *gradients
        if _kinds(tensors) != kinds:
            raise RuntimeError(
                "expected a layer's tensors to keep their dtype, shape and device between the forward and the backward "
                "pass; was the layer converted or moved, or does a hook on saved tensors not restore them?"
            )
        # Hooks on saved tensors, such as `save_on_cpu`, may hand x back in another memory order.
        if (inputs.x.stride(), inputs.x.data_ptr() % 16) != memory:
            route = find_route(inputs, settings, wanted, required)
        if route.plan is None:
            return None, None, None, *backward_by_reference(inputs, settings, wanted, upstream)
        # The zeros that `sgn` gives, or a subclass that wraps its data, as a collective's pending result does.
        if not upstream.data_ptr():
            upstream = torch.empty(upstream.shape, dtype=upstream.dtype, device=upstream.device).copy_(upstream)
        return None, None, None, *route.plan.backward(route.readable(inputs), saved, upstream)


def _kinds(tensors: Iterable[Tensor | None]) -> list[tuple]:
    """What a plan takes on trust. With other tensors, its kernels would read and write past their ends."""
    return [(tensor.dtype, tensor.shape, tensor.get_device()) for tensor in tensors if tensor is not None]
