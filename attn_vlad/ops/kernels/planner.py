"""Finding the plan for a call, or the reason that there is none."""

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..operands import Inputs, Settings
from . import support
from .gpu import tuning
from .support import Fault
from .variants import Formula, Sizes, Variant, choose_precision, dense_like, input_shapes, is_readable, measure

if TYPE_CHECKING:
    from .cpu.plan import Plan as CpuPlan
    from .gpu.plan import Plan

# Photos of any size bring new shapes for ever. A plan takes under a millisecond to make again.
_MAX_PLANS = 1024


class Route(NamedTuple):
    """How calls of one shape run."""

    plan: "Plan | CpuPlan | None"
    copies_x: bool = False
    """The kernels cannot read x where it lies."""
    refusal: str | None = None
    """Why there is no plan, unless the call is one that the kernels always leave to PyTorch."""

    def readable(self, inputs: Inputs) -> Inputs:
        if not self.copies_x:
            return inputs
        assert self.plan is not None
        return inputs._replace(x=self.plan.empty_like_x().copy_(inputs.x))


_routes: dict[Any, Route] = {}
_faults: dict[Variant, Fault | None] = {}
_warned: set[str] = set()


def find_route(inputs: Inputs, settings: Settings, wanted: tuple[bool, ...], required: bool) -> Route:
    """`wanted` marks the inputs whose gradients will be asked for. If `required`, a refusal is an error."""
    x = inputs.x
    uses_triton = support.uses_triton(x, required)
    allow_tf32 = uses_triton and x.dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    threads = None if uses_triton else torch.get_num_threads()
    parts = [None if tensor is None else (tensor.dtype, tensor.shape, tensor.get_device()) for tensor in inputs]
    key = (settings, wanted, x.stride(), x.device, x.data_ptr() % 16 == 0, allow_tf32, threads, *parts)
    route = _routes.get(key)
    if route is None:
        if uses_triton:
            route, is_final = _make_gpu_route(inputs, settings, wanted, allow_tf32, required)
        else:
            route, is_final = _make_cpu_route(inputs, settings, wanted), True
        if is_final:
            if len(_routes) >= _MAX_PLANS:
                _routes.clear()
            _routes[key] = route
    if required and route.refusal is not None:
        raise RuntimeError(f'backend="triton" {route.refusal}')
    return route


def _make_cpu_route(inputs: Inputs, settings: Settings, wanted: tuple[bool, ...]) -> Route:
    if not support.fits_cpu_kernels(inputs, settings):
        return Route(None)
    like_x, copies_x = _as_it_will_be_read(inputs.x, settings)
    layout, sizes = measure(like_x, settings.channels_first, aligned_start=False)
    formula = Formula.of(inputs, settings, wanted)
    _check_inputs(inputs, formula, sizes)
    try:
        from .cpu.plan import Plan

        return Route(Plan(formula, layout.first, sizes, like_x, settings.channels_first), copies_x)
    except (ImportError, OSError) as error:  # No llvmlite, or a system that forbids new machine code.
        _warn_once(Fault("LLVM failed to load", str(error)))
        return Route(None)


def _make_gpu_route(
    inputs: Inputs, settings: Settings, wanted: tuple[bool, ...], allow_tf32: bool, required: bool
) -> tuple[Route, bool]:
    """The route, and whether later calls may take it too."""
    x = inputs.x
    if (obstacle := support.obstacle(inputs, settings, x.device)) is not None:
        return Route(None, refusal=obstacle), True
    if support.leaves_to_pytorch(inputs):
        return Route(None), True

    like_x, copies_x = _as_it_will_be_read(x, settings)
    layout, sizes = measure(like_x, settings.channels_first, copies_x or x.data_ptr() % 16 == 0)
    formula = Formula.of(inputs, settings, wanted)
    _check_inputs(inputs, formula, sizes)
    tiles = tuning.ceil_div(sizes.positions, tuning.tile_positions(formula))
    splits = tuning.splits_per_sample(formula, sizes.samples, tiles, tuning.chip(x.device))
    variant = Variant(formula, layout, choose_precision(x.dtype, allow_tf32), splits > 1, x.device)

    if variant not in _faults:
        if not _is_capturing(x.device):
            _faults[variant] = _find_fault(variant)
        elif not required:
            return Route(None), False
    if (fault := _faults.get(variant)) is not None:
        if not required:
            _warn_once(fault)
        return Route(None, refusal=f"cannot use its kernels: {fault}"), not required

    from .gpu.plan import Plan

    return Route(Plan(variant, sizes, splits, like_x, settings.channels_first), copies_x), variant in _faults


def _as_it_will_be_read(x: Tensor, settings: Settings) -> tuple[Tensor, bool]:
    """A tensor without data in the memory order that the kernels will get, and whether that takes a copy of x."""
    like_x = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
    if is_readable(like_x, settings.channels_first):
        return like_x, False
    return dense_like(like_x, settings.channels_first), True


def _check_inputs(inputs: Inputs, formula: Formula, sizes: Sizes) -> None:
    """A kernel would read past the end of a tensor that is too small, or from another device, without a word."""
    if formula.choices < formula.clusters:
        raise ValueError(f"expected a row of weight for each of {formula.clusters} clusters, got {formula.choices}")
    for name, shape in input_shapes(formula, sizes.samples, sizes.positions).items():
        tensor = getattr(inputs, name)
        if tensor.shape != shape or tensor.device != inputs.x.device:
            raise ValueError(
                f"expected {name} of shape {list(shape)} on {inputs.x.device}, "
                f"got {list(tensor.shape)} on {tensor.device}"
            )


def _find_fault(variant: Variant) -> Fault | None:
    try:
        from .gpu.checking import find_fault
    except ImportError as error:
        return Fault("Triton failed to load", str(error))
    return find_fault(variant)


def _is_capturing(device: torch.device) -> bool:
    """A check waits for its result, which would ruin a CUDA graph's capture."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _warn_once(fault: Fault) -> None:
    if fault.cause not in _warned:
        _warned.add(fault.cause)
        warnings.warn(f"attn_vlad takes its slower PyTorch path instead of its kernels: {fault}", stacklevel=2)
