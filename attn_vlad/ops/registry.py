"""The fast backends behind `torch.library` ops, so that `torch.compile` and CUDA graphs keep them."""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from . import fused, fused_normalize
from .operands import Aggregate, Operands, Options, Residuals, empty_aggregate, empty_descriptor, empty_gradient

Tensors = list[Tensor | None]


def _implementation(backend: str, pytorch: ModuleType) -> ModuleType:
    return import_module(".kernels", __package__) if backend == "triton" else pytorch


def aggregate(operands: Operands, options: Options, backend: str) -> Aggregate:
    if torch.compiler.is_compiling():
        return Aggregate(*_aggregate_op(list(operands), [int(option) for option in options], backend))
    return _implementation(backend, fused).aggregate(operands, options)


def aggregate_backward(
    operands: Operands, options: Options, saved: list[Tensor], upstream: Tensors, needs: list[bool], backend: str
) -> Tensors:
    if torch.compiler.is_compiling():
        flags = [int(option) for option in options]
        return _spread(_aggregate_backward_op(list(operands), flags, saved, upstream, needs, backend), needs)
    return _implementation(backend, fused).aggregate_backward(operands, options, *saved, upstream, needs)


def normalize(residuals: Residuals, eps: float, dtype: torch.dtype, backend: str) -> Tensor:
    if torch.compiler.is_compiling():
        return _normalize_op(list(residuals), eps, dtype, backend)
    return _implementation(backend, fused_normalize).normalize(residuals, eps, dtype)


def normalize_backward(residuals: Residuals, eps: float, upstream: Tensor, backend: str) -> Tensors:
    if torch.compiler.is_compiling():
        present = [tensor is not None for tensor in residuals]
        return _spread(_normalize_backward_op(list(residuals), eps, upstream, backend), present)
    return _implementation(backend, fused_normalize).normalize_backward(residuals, eps, upstream)


def _spread(present: list[Tensor], marks: list[bool]) -> Tensors:
    """An op cannot return None, so it returns only the marked tensors."""
    return [present[sum(marks[:index])] if mark else None for index, mark in enumerate(marks)]


def _present(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _op(name: str, schema: str) -> Any:
    return torch.library.custom_op(f"attn_vlad::{name}", mutates_args=(), schema=schema)


@_op("aggregate", "(Tensor?[] operands, int[] options, str backend) -> Tensor[]")
def _aggregate_op(operands: list, options: list, backend: str) -> list[Tensor]:
    return list(_implementation(backend, fused).aggregate(Operands(*operands), Options(*options)))


@_aggregate_op.register_fake
def _(operands: list, options: list, backend: str) -> list[Tensor]:
    return list(empty_aggregate(Operands(*operands), Options(*options)))


@_op(
    "aggregate_backward",
    "(Tensor?[] operands, int[] options, Tensor[] saved, Tensor?[] upstream, bool[] needs, str backend) -> Tensor[]",
)
def _aggregate_backward_op(
    operands: list, options: list, saved: list, upstream: list, needs: list, backend: str
) -> list:
    backward = _implementation(backend, fused).aggregate_backward
    return _present(backward(Operands(*operands), Options(*options), *saved, upstream, needs))


@_aggregate_backward_op.register_fake
def _(operands: list, options: list, saved: list, upstream: list, needs: list, backend: str) -> list[Tensor]:
    return [
        operand.new_empty(operand.shape) if index else empty_gradient(operand)
        for index, operand in enumerate(operands)
        if needs[index]
    ]


@_op("normalize", "(Tensor?[] residuals, float eps, ScalarType dtype, str backend) -> Tensor")
def _normalize_op(residuals: list, eps: float, dtype: torch.dtype, backend: str) -> Tensor:
    return _implementation(backend, fused_normalize).normalize(Residuals(*residuals), eps, dtype)


@_normalize_op.register_fake
def _(residuals: list, eps: float, dtype: torch.dtype, backend: str) -> Tensor:
    return empty_descriptor(Residuals(*residuals), dtype)


@_op("normalize_backward", "(Tensor?[] residuals, float eps, Tensor upstream, str backend) -> Tensor[]")
def _normalize_backward_op(residuals: list, eps: float, upstream: Tensor, backend: str) -> list[Tensor]:
    grads = _implementation(backend, fused_normalize).normalize_backward(Residuals(*residuals), eps, upstream)
    return [grad.contiguous() for grad in _present(grads)]


@_normalize_backward_op.register_fake
def _(residuals: list, eps: float, upstream: Tensor, backend: str) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in _present(residuals)]
