"""The fused PyTorch ops behind `torch.library`, so that `torch.compile` keeps them."""

from typing import Any

import torch
from torch import Tensor

from . import fused, fused_normalize
from .operands import Aggregate, Operands, Options, Residuals, empty_aggregate, empty_descriptor, empty_gradient

Tensors = list[Tensor | None]


def aggregate(operands: Operands, options: Options) -> Aggregate:
    if torch.compiler.is_compiling():
        return Aggregate(*_aggregate_op(list(operands), [int(option) for option in options]))
    return fused.aggregate(operands, options)


def aggregate_backward(
    operands: Operands, options: Options, saved: list[Tensor], upstream: Tensors, needs: list[bool]
) -> Tensors:
    if torch.compiler.is_compiling():
        flags = [int(option) for option in options]
        return spread(_aggregate_backward_op(list(operands), flags, saved, upstream, needs), needs)
    scores, norms = saved
    return fused.aggregate_backward(operands, options, scores, norms, upstream, needs)


def normalize(residuals: Residuals, eps: float, dtype: torch.dtype) -> Tensor:
    if torch.compiler.is_compiling():
        return _normalize_op(list(residuals), eps, dtype)
    return fused_normalize.normalize(residuals, eps, dtype)


def normalize_backward(residuals: Residuals, eps: float, upstream: Tensor) -> Tensors:
    if torch.compiler.is_compiling():
        present = [tensor is not None for tensor in residuals]
        return spread(_normalize_backward_op(list(residuals), eps, upstream), present)
    return fused_normalize.normalize_backward(residuals, eps, upstream)


def spread(present: list[Tensor], marks: list[bool]) -> Tensors:
    """An op cannot return None, so it returns only the marked tensors."""
    tensors: Tensors = [None] * len(marks)
    places = [place for place, is_marked in enumerate(marks) if is_marked]
    for place, tensor in zip(places, present, strict=True):
        tensors[place] = tensor
    return tensors


def present_only(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def custom_op(name: str, schema: str) -> Any:
    return torch.library.custom_op(f"attn_vlad::{name}", mutates_args=(), schema=schema)


@custom_op("aggregate", "(Tensor?[] operands, int[] options) -> Tensor[]")
def _aggregate_op(operands: list, options: list) -> list[Tensor]:
    return list(fused.aggregate(Operands(*operands), Options(*options)))


@_aggregate_op.register_fake
def _(operands: list, options: list) -> list[Tensor]:
    return list(empty_aggregate(Operands(*operands), Options(*options)))


@custom_op(
    "aggregate_backward",
    "(Tensor?[] operands, int[] options, Tensor[] saved, Tensor?[] upstream, bool[] needs) -> Tensor[]",
)
def _aggregate_backward_op(operands: list, options: list, saved: list, upstream: list, needs: list) -> list:
    scores, norms = saved
    return present_only(
        fused.aggregate_backward(Operands(*operands), Options(*options), scores, norms, upstream, needs)
    )


@_aggregate_backward_op.register_fake
def _(operands: list, options: list, saved: list, upstream: list, needs: list) -> list[Tensor]:
    return [
        operand.new_empty(operand.shape) if index else empty_gradient(operand)
        for index, operand in enumerate(operands)
        if needs[index]
    ]


@custom_op("normalize", "(Tensor?[] residuals, float eps, ScalarType dtype) -> Tensor")
def _normalize_op(residuals: list, eps: float, dtype: torch.dtype) -> Tensor:
    return fused_normalize.normalize(Residuals(*residuals), eps, dtype)


@_normalize_op.register_fake
def _(residuals: list, eps: float, dtype: torch.dtype) -> Tensor:
    return empty_descriptor(Residuals(*residuals), dtype)


@custom_op("normalize_backward", "(Tensor?[] residuals, float eps, Tensor upstream) -> Tensor[]")
def _normalize_backward_op(residuals: list, eps: float, upstream: Tensor) -> list[Tensor]:
    grads = fused_normalize.normalize_backward(Residuals(*residuals), eps, upstream)
    return [grad.contiguous() for grad in present_only(grads)]


@_normalize_backward_op.register_fake
def _(residuals: list, eps: float, upstream: Tensor) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in present_only(residuals)]
