"""All uses of what PyTorch does not promise to keep. `tests/test_private.py` fails when one of them changes."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
"""The only class that all batch norms share: of every rank, lazy, synchronised, and timm's."""

PICKLED_TENSOR = ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
PICKLED_PARAMETER = "torch._utils._rebuild_parameter"
"""What a saved file calls to make each. We only compare these names; `tests/test_importing.py` reads such a file."""


def is_transforming() -> bool:
    """Whether `torch.func` or forward mode is at work. Both need ops with derivative rules, and neither says so."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` stands for several, as in the backward pass of `jacobian(vectorize=True)`."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def is_recording_ops() -> bool:
    """Whether `make_fx` is tracing, or new tensors are fake. Either sees PyTorch's ops alone, and not a kernel."""
    keys, mode_of = torch._C._TorchDispatchModeKey, torch._C._get_dispatch_mode
    return mode_of(keys.PROXY) is not None or mode_of(keys.FAKE) is not None


def all_children(module: torch.nn.Module) -> list[tuple[str, Any]]:
    """`named_children` would leave out a module that occurs a second time."""
    return list(module._modules.items())


def onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows` [...,K] times `weight` [N,K] transposed. No public op sends a float32 product to oneDNN."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")


def openmp() -> ctypes.CDLL:
    """The OpenMP that PyTorch is linked to. Threads of our own would compete with its threads, which wait busily."""
    return ctypes.CDLL(torch._C.__file__)
