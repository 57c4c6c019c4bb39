"""The kernels under `torch.compile`: one opaque op forward and one backward, which plan their calls at run time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import stages
from ..autograd import full_precision
from ..operands import Inputs, Settings, as_positions
from ..registry import custom_op, present_only, spread
from . import support
from .cpu import buffers as cpu_buffers
from .gpu import buffers as gpu_buffers
from .planner import find_route
from .variants import Formula, dense_like

_INPUTS = len(Inputs._fields)
_FORMS = ("dot", "covariance")
# Where a forward pass has taken the PyTorch path, it has saved nothing that the backward kernels could read.
_unsaved: set[Formula] = set()
_CALL = "Tensor?[] tensors, int[] flags, float[] numbers, bool[] wanted"


def pool_traced(inputs: Inputs, settings: Settings, wanted: tuple[bool, ...], required: bool) -> Tensor | None:
    """See `function.pool`."""
    if support.uses_triton(inputs.x, required):
        obstacle = support.obstacle(inputs, settings, inputs.x.device)
        if obstacle is not None and required:
            raise RuntimeError(f'backend="triton" {obstacle}')
        if obstacle is not None or support.leaves_to_pytorch(inputs):
            return None
    elif not support.fits_cpu_kernels(inputs, settings):
        return None
    flags = [required, settings.clusters, settings.channels_first, settings.normalize, settings.gate_descriptors]
    flags = [int(flag) for flag in flags] + [_FORMS.index(form) for form, _ in settings.branches]
    numbers = [settings.eps] + [weight for _, weight in settings.branches]
    if any(wanted):
        # Dynamo refuses a function that gets one tensor twice, as it would with tied weights.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs[1:]]
        return _TracedPool.apply(flags, numbers, list(wanted), inputs.x, *views)
    return _forward_op(list(inputs), flags, numbers, list(wanted))[0]


def backward_by_reference(
    inputs: Inputs, settings: Settings, wanted: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """The gradients where kernels turn out to be faulty too late for the PyTorch path to save what it needs."""
    leaves = {name: tensor for name, tensor, is_wanted in zip(Inputs._fields, inputs, wanted, strict=True) if is_wanted}

    def formula(replaced: dict[str, Tensor]) -> Tensor:
        return stages.pool(inputs._replace(**replaced), settings, "reference")

    with full_precision(upstream):
        (gradients,) = torch.func.vjp(formula, leaves)[1](upstream)
    return [
        _empty_gradient(inputs, settings, name).copy_(gradients[name]) if name in leaves else None
        for name in Inputs._fields
    ]


class _TracedPool(Function):
    @staticmethod
    def forward(ctx: Any, flags: list[int], numbers: list[float], wanted: list[bool], *tensors: Any) -> Tensor:
        descriptors, *saved = _forward_op(list(tensors), flags, numbers, wanted)
        ctx.save_for_backward(*tensors, *saved)
        ctx.flags, ctx.numbers, ctx.wanted = flags, numbers, wanted
        return descriptors

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        gradients = _backward_op(tensors[:_INPUTS], ctx.flags, ctx.numbers, ctx.wanted, tensors[_INPUTS:], upstream)
        return None, None, None, *spread(gradients, ctx.wanted)


def _unpack(tensors: list, flags: list, numbers: list) -> tuple[Inputs, Settings, bool]:
    required, clusters, channels_first, normalize, gate_descriptors, *forms = flags
    branches = tuple((_FORMS[form], weight) for form, weight in zip(forms, numbers[1:], strict=True))
    settings = Settings(
        int(clusters), bool(channels_first), bool(normalize), bool(gate_descriptors), numbers[0], branches
    )
    return Inputs(*tensors), settings, bool(required)


def _empty_results(inputs: Inputs, settings: Settings, required: bool, wanted: list) -> list[Tensor]:
    """Storage for the descriptors, and for what the backward pass needs."""
    x, formula = as_positions(inputs.x, settings.channels_first), Formula.of(inputs, settings, tuple(wanted))
    describe = gpu_buffers.saved if support.uses_triton(x, required) else cpu_buffers.saved
    saved = describe(formula, x.shape[0], x.shape[1]).values()
    return [x.new_empty(x.shape[0], formula.size), *(x.new_empty(shape, dtype=dtype) for shape, dtype in saved)]


def _empty_gradient(inputs: Inputs, settings: Settings, name: str) -> Tensor:
    tensor = getattr(inputs, name)
    return dense_like(tensor, settings.channels_first) if name == "x" else tensor.new_empty(tensor.shape)


@custom_op("pool", f"({_CALL}) -> Tensor[]")
def _forward_op(tensors: list, flags: list, numbers: list, wanted: list) -> list[Tensor]:
    inputs, settings, required = _unpack(tensors, flags, numbers)
    route = find_route(inputs, settings, tuple(wanted), required)
    if route.plan is not None:
        descriptors, saved = route.plan.forward(route.readable(inputs))
        return [descriptors, *saved]
    _unsaved.add(Formula.of(inputs, settings, tuple(wanted)))
    with torch.no_grad(), full_precision(inputs.x):
        return [stages.pool(inputs, settings, "torch"), *_empty_results(inputs, settings, required, wanted)[1:]]


@_forward_op.register_fake
def _(tensors: list, flags: list, numbers: list, wanted: list) -> list[Tensor]:
    return _empty_results(*_unpack(tensors, flags, numbers), wanted)


@custom_op("pool_backward", f"({_CALL}, Tensor[] saved, Tensor upstream) -> Tensor[]")
def _backward_op(
    tensors: list, flags: list, numbers: list, wanted: list, saved: list, upstream: Tensor
) -> list[Tensor]:
    inputs, settings, required = _unpack(tensors, flags, numbers)
    route = find_route(inputs, settings, tuple(wanted), required)
    if route.plan is None or (_unsaved and Formula.of(inputs, settings, tuple(wanted)) in _unsaved):
        return present_only(backward_by_reference(inputs, settings, wanted, upstream))
    return present_only(route.plan.backward(route.readable(inputs), saved, upstream))


@_backward_op.register_fake
def _(tensors: list, flags: list, numbers: list, wanted: list, saved: list, upstream: Tensor) -> list[Tensor]:
    inputs, settings, _ = _unpack(tensors, flags, numbers)
    names = [name for name, is_wanted in zip(Inputs._fields, wanted, strict=True) if is_wanted]
    return [_empty_gradient(inputs, settings, name) for name in names]
