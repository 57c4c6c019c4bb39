"""The two ops on the kernels. No kernel uses atomics, so results repeat bit for bit."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from .. import fused, fused_normalize
from ..operands import (
    Aggregate,
    Operands,
    Options,
    Residuals,
    empty_aggregate,
    empty_descriptor,
    empty_gradient,
    is_channels_first,
)
from . import plans
from .backward import backward_kernel
from .forward import assign_kernel, sum_kernel
from .normalization import normalize_backward_kernel, normalize_kernel
from .tiles import INTERPRETED


def aggregate(operands: Operands, options: Options) -> Aggregate:
    """See `reference.aggregate`."""
    _check(operands.x, options.choices)
    if operands.x.numel() == 0:
        return fused.aggregate(operands, options)
    result = empty_aggregate(operands, options)
    operands, layout = _prepare(operands)
    samples, positions, dim = operands.x.shape
    on, kind = plans.chip(operands.x.device), layout["PRECISION"]

    tiles = plans.one_pass_tiles(dim, options.choices, kind, on) if not _projects(operands, options) else None
    if tiles is not None:
        span, spans = plans.split(cdiv(positions, tiles.BLOCK_N), on.processors // samples)
        # Each span writes its own [K,D] sums, which short spans do not repay.
        tiles = tiles if spans == 1 or span * tiles.BLOCK_N >= 256 else None
    if tiles is None:
        tiles = plans.assign_tiles(options.choices, kind, samples * cdiv(positions, 64) < on.processors)
        span, spans = 1, cdiv(positions, tiles.BLOCK_N)
        sums, shares = None, _empty_coefficients(operands.x, options.clusters, spans * tiles.BLOCK_N, kind)
    else:
        sums, shares = _parts(result.sums, spans), None
    mass = _parts(result.mass, spans)
    kept = (result.scores, result.norms) if options.keep_positions else (None, None)
    _launch(assign_kernel, samples * spans)(
        *operands, sums, mass, shares, *kept, span=span, spans=spans, padded=0 if shares is None else shares.shape[2],
        **layout, **_constants(operands, options), **tiles._asdict(),
    )  # fmt: skip
    _add_parts(mass, result.mass)
    if shares is not None:
        _weighted_sum(shares, operands, layout, result.sums)
    elif sums is not None:
        _add_parts(sums, result.sums)
    return result


def aggregate_backward(
    operands: Operands, options: Options, scores: Tensor, norms: Tensor, upstream: list[Any], needs: list[bool]
) -> list[Tensor | None]:
    """See `fused.aggregate_backward`."""
    if operands.x.numel() == 0:
        return fused.aggregate_backward(operands, options, scores, norms, upstream, needs)
    wanted = dict(zip(Operands._fields, needs, strict=True))
    d_x = empty_gradient(operands.x) if wanted["x"] else None
    operands, layout = _prepare(operands)
    x, new = operands.x, operands.weight.new_empty
    samples, positions, dim = x.shape
    kind, choices = layout["PRECISION"], options.choices
    tiles = plans.backward_tiles(choices, kind, samples * cdiv(positions, 64) < plans.chip(x.device).processors)
    count = cdiv(positions, tiles.BLOCK_N)

    # Hooks on saved tensors, such as `save_on_cpu`, may hand them back in another memory order.
    scores, norms = scores.contiguous() if layout["FIRST"] else scores.mT.contiguous().mT, norms.contiguous()
    d_sums, d_mass, d_scores, d_norms = upstream
    given = (None, None) if d_scores is None else (torch.empty_like(scores).copy_(d_scores), d_norms.contiguous())
    coefficients = _empty_coefficients(x, len(operands.weight), count * tiles.BLOCK_N, kind)
    d_biases = new(samples * count, choices + 1)
    d_channel_gate = new(samples, count, dim) if wanted["channel_gate"] else None
    d_weights = new(samples, positions) if wanted["weights"] else None
    _launch(backward_kernel, samples * count)(
        *operands, scores, norms, d_sums.contiguous(), d_mass.contiguous(), *given,
        d_x, coefficients, d_biases, d_channel_gate, d_weights, tiles=count, padded=coefficients.shape[2],
        **layout, **_constants(operands, options), **tiles._asdict(),
    )  # fmt: skip
    return [
        d_x,
        _weighted_sum(coefficients, operands, layout, new(1, *operands.weight.shape))[0] if wanted["weight"] else None,
        d_biases[:, :choices].sum(0) if wanted["bias"] else None,
        d_biases[:, choices:].sum(0) if wanted["gate_bias"] else None,
        None if d_channel_gate is None else d_channel_gate.sum(1),
        d_weights,
        None,
    ]


def normalize(residuals: Residuals, eps: float, dtype: torch.dtype) -> Tensor:
    """See `reference.normalize`."""
    _check(residuals.sums, residuals.sums.shape[1])
    descriptor = empty_descriptor(residuals, dtype)
    _launch(normalize_kernel, len(descriptor))(*_dense(residuals), descriptor, eps, **_residual_sizes(residuals))
    return descriptor


def normalize_backward(residuals: Residuals, eps: float, upstream: Tensor) -> list[Tensor | None]:
    """See `fused_normalize.normalize_backward`."""
    sums, mass, _, tail = residuals
    d_sums, d_mass = sums.new_empty(sums.shape), mass.new_empty(mass.shape)
    d_tail = None if tail is None else tail.new_empty(tail.shape)
    _launch(normalize_backward_kernel, len(sums))(
        *_dense(residuals), upstream.contiguous(), d_sums, d_mass, d_tail, eps, **_residual_sizes(residuals)
    )
    return [d_sums, d_mass, fused_normalize.centroid_gradient(mass, d_sums), d_tail]


def _check(x: Tensor, choices: int) -> None:
    if not INTERPRETED and not (
        x.is_cuda and torch.version.cuda and torch.cuda.get_device_capability(x.device)[0] >= 8
    ):
        raise RuntimeError(
            f'backend="triton" needs an NVIDIA GPU of the Ampere generation or later, got x on {x.device}'
        )
    if x.dtype == torch.float64 or x.shape[2] > plans.MAX_DIM or choices > plans.MAX_CHOICES:
        raise RuntimeError(
            f'backend="triton" takes float16, bfloat16 or float32, D ≤ {plans.MAX_DIM} and K+G ≤ {plans.MAX_CHOICES}, '
            f"got {x.dtype}, D={x.shape[2]} and K+G={choices}"
        )


def _launch(kernel: Any, programs: int) -> Callable[..., None]:
    def run(first: Tensor, *arguments: Any, **named: Any) -> None:
        # Triton launches on the current device, whichever the tensors are on.
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            if programs:
                kernel[(programs,)](first, *arguments, **named)

    return run


def _dense(tensors: Any) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _prepare(operands: Operands) -> tuple[Operands, dict[str, Any]]:
    """The operands as the kernels read them, and the arguments that describe x."""
    x = operands.x if 1 in operands.x.stride()[1:] else operands.x.contiguous()
    first = is_channels_first(x)
    stride = x.stride(2 if first else 1)
    return Operands(x, *_dense(operands[1:])), {
        "positions": x.shape[1],
        "sample_stride": x.stride(0),
        "stride": stride,
        "DIM": x.shape[2],
        "FIRST": first,
        "ALIGN": math.gcd(8, x.stride(0), stride, x.shape[1] if first else 8),
        "PRECISION": plans.precision(x.dtype),
    }


def _projects(operands: Operands, options: Options) -> bool:
    return len(operands.weight) > options.choices + (operands.gate_bias is not None)


def _constants(operands: Operands, options: Options) -> dict[str, Any]:
    return {
        "CLUSTERS": options.clusters,
        "CHOICES": options.choices,
        "ROWS": len(operands.weight),
        "NORMALIZE": bool(options.normalize),
        "GATE_DESCRIPTORS": bool(options.gate_descriptors),
    }


def _residual_sizes(residuals: Residuals) -> dict[str, int]:
    _, clusters, dim = residuals.sums.shape
    width = next_power_of_2(dim)
    return {
        "DIM": dim,
        "CLUSTERS": clusters,
        "TAIL": 0 if residuals.tail is None else residuals.tail.shape[1],
        "BLOCK_K": min(next_power_of_2(clusters), 8192 // width),
        "BLOCK_D": width,
        "num_warps": 8,
    }


def _empty_coefficients(x: Tensor, rows: int, padded: int, kind: str) -> Tensor:
    return x.new_empty(len(x), rows, padded, dtype=torch.bfloat16 if kind == "bf16" else torch.float32)


def _parts(total: Tensor, count: int) -> Tensor:
    """Storage [B,count,...] for the parts of `total` [B,...]. A single part is `total` itself."""
    return total if count == 1 else total.new_empty(len(total), count, *total.shape[1:])


def _add_parts(parts: Tensor, total: Tensor) -> None:
    if parts is not total:
        torch.sum(parts, 1, out=total)


def _weighted_sum(coefficients: Tensor, operands: Operands, layout: dict[str, Any], total: Tensor) -> Tensor:
    """Fill `total` with `coefficients` times the gated x: per sample if it is [B,R,D], over all if it is [1,R,D]."""
    x, tiles = operands.x, plans.sum_tiles(layout["PRECISION"])
    samples, rows, padded = coefficients.shape
    blocks = cdiv(rows, tiles.BLOCK_K) * cdiv(x.shape[2], tiles.BLOCK_D)
    room = 2 * plans.chip(x.device).processors // blocks
    group, groups = plans.split(samples, samples if len(total) == samples else room)
    span, spans = plans.split(cdiv(padded, tiles.BLOCK_N), room // groups)
    parts = _parts(total, groups * spans // len(total))
    _launch(sum_kernel, blocks * groups * spans)(
        x, operands.channel_gate, operands.mask, coefficients, parts,
        span=span, spans=spans, padded=padded, samples=samples, group=group, ROWS=rows, **layout, **tiles._asdict(),
    )  # fmt: skip
    _add_parts(parts, total)
    return total
