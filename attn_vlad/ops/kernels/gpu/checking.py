"""Before a variant's first use: compile it, and compare it with the reference on a small input."""

from threading import Thread

import torch
from torch import Tensor

from ... import stages
from ...operands import Inputs, Settings
from ..support import Fault
from ..variants import Formula, Variant, input_shapes, measure
from .plan import Plan

_SAMPLES = 2
# Whole tiles and a part of one, to which the layout's alignment is added. On a GPU there are enough of them for each
# loop to go round its pipeline's buffers; the interpreter has no pipelines.
_POSITIONS = {"cuda": 10 * 64 + 8, "cpu": 2 * 64 + 8}
# Relative errors. They are for a miscompiled kernel, and several times what rounding does to this input.
_TOLERANCE = {"descriptors": 0.02, "gradient": 0.08}


def find_fault(variant: Variant) -> Fault | None:
    """Why the variant cannot be used, or None."""
    outcome: list[Fault | BaseException | None] = []

    def attempt() -> None:
        try:
            outcome.append(_compare(variant))
        except BaseException as error:
            outcome.append(error)

    # A thread of its own starts without the caller's autocast, inference mode, dispatch modes and saved-tensor hooks.
    thread = Thread(target=attempt)
    thread.start()
    thread.join()
    (result,) = outcome
    if isinstance(result, torch.OutOfMemoryError):
        raise result  # It says nothing about the kernels.
    if isinstance(result, BaseException):
        return Fault("they failed to compile or launch", f"{type(result).__name__}: {str(result).strip()[-300:]}")
    return result


def _compare(variant: Variant) -> Fault | None:
    formula, generator = variant.formula, torch.Generator().manual_seed(0)
    inputs = _example(formula, _POSITIONS[variant.device.type] + variant.layout.align, generator)
    upstream = _random((_SAMPLES, formula.size), generator).to(formula.dtype())
    found = _by_kernels(variant, inputs, upstream)
    expected = _by_reference(formula, inputs, upstream)
    # Some gradients are sums that nearly cancel, and some are zero.
    floor = 0.02 * float(upstream.double().norm()) / formula.size**0.5 + 0.02 * max(
        float(value.norm()) for value in expected.values()
    )
    for name, value in expected.items():
        difference = float((found[name].cpu().double() - value).norm())
        if name == "descriptors":
            error, kind = difference / float(value.norm()), name
        else:
            error, kind = difference / (float(value.norm()) + floor), "gradient"
        if not error <= _TOLERANCE[kind]:
            subject = "output" if name == "descriptors" else f"gradient of {name}"
            return Fault(f"their {subject} differs from the reference", f"by {error:.0%}")
    return None


def _random(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _example(formula: Formula, positions: int, generator: torch.Generator) -> Inputs:
    """Inputs on the CPU, with x as [B,N,D], on which rounding does little."""
    dim = formula.dim
    shapes = input_shapes(formula, _SAMPLES, positions) | {"x": (_SAMPLES, positions, dim)}
    values = {name: _random(shape, generator) for name, shape in shapes.items()}
    # Positive descriptors and projections keep Z away from zero, where the signed root is steepest.
    values["x"] = (values["x"] + 1) / dim**0.5
    for name, value in values.items():
        if name == "mask":
            values[name] = value > -1
        elif name in ("weights", "assignments", "channel_gate"):
            values[name] = 2 * value.sigmoid()
        elif name == "dot_projection":
            values[name] = value.abs() / dim**0.5
        elif name in ("centroids", "covariance_projection"):
            values[name] = value / dim**0.5
        elif name in ("weight", "gate_weight"):
            values[name] = value - value.mean(1, keepdim=True) / 2
    return Inputs(**{name: value.to(formula.dtype(name)) for name, value in values.items()})


def _by_kernels(variant: Variant, inputs: Inputs, upstream: Tensor) -> dict[str, Tensor]:
    """Through the very binaries that the variant's real calls will launch."""
    layout, device = variant.layout, variant.device
    values = inputs.x.mT if layout.first else inputs.x
    storage = torch.empty(values.numel() + 1, dtype=values.dtype, device=device)
    x = (storage[:-1] if layout.aligned_start else storage[1:]).view(values.shape)
    sizes = measure(x, layout.first, layout.aligned_start)[1]
    plan = Plan(variant, sizes, 2 if variant.split else 1, x.to("meta"), layout.first)
    moved = Inputs(x, *(None if tensor is None else tensor.to(device) for tensor in inputs[1:]))
    # A first launch goes through Triton's JIT, and later ones straight to the kept binary. So the second pass counts,
    # and the first runs on zeros, lest it leave the right answer in memory.
    x.zero_()
    descriptors, saved = plan.forward(moved)
    if variant.formula.wanted:
        plan.backward(moved, saved, torch.zeros_like(descriptors))
    x.copy_(values)
    descriptors, saved = plan.forward(moved)
    found = {"descriptors": descriptors}
    if variant.formula.wanted:
        found |= dict(zip(Inputs._fields, plan.backward(moved, saved, upstream.to(device)), strict=True))
    if "x" in variant.formula.wanted and layout.first:
        found["x"] = found["x"].mT
    return found


def _by_reference(formula: Formula, inputs: Inputs, upstream: Tensor) -> dict[str, Tensor]:
    """On the CPU. This may be called from a backward pass, and a second one on that GPU would wait for it forever."""
    exact = {name: getattr(inputs, name) for name, _ in formula.dtypes}
    for name, value in exact.items():
        if value.is_floating_point():
            exact[name] = value.double().requires_grad_(name in formula.wanted)
    settings = Settings(
        formula.clusters, False, formula.normalize, formula.gate_descriptors, formula.eps, formula.branches
    )
    descriptors = stages.pool(Inputs(**exact), settings, "reference")
    expected = {"descriptors": descriptors.detach()}
    if wanted := sorted(formula.wanted):
        gradients = torch.autograd.grad(descriptors, [exact[name] for name in wanted], upstream.double())
        expected |= dict(zip(wanted, gradients, strict=True))
    return expected
