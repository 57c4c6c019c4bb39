"""Where the kernels can run, and on which layers."""

import os
import sys
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from ..operands import Inputs, Settings

MAX_DIM, MAX_CHOICES = 4096, 256
# A branch's [d,d] matrices must fit in one program's registers.
MAX_WIDTH = 64

_CPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.bool)
_HAS_TRITON = find_spec("triton") is not None
# Elsewhere the CPU's kernels have not been tried, and Apple's own products would beat them.
SUITS_CPU = (
    sys.platform == "linux"
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and torch.backends.openmp.is_available()
)


class Fault(NamedTuple):
    """Why kernels that suit a call cannot be used."""

    cause: str
    """The same for all variants that one thing spoils, such as a missing C compiler."""
    detail: str

    def __str__(self) -> str:
        return f"{self.cause} ({self.detail})"


def run_on(x: Tensor) -> bool:
    """Whether x is on the kind of device that Triton's kernels are for. `obstacle` looks closer."""
    return x.is_cuda


def uses_triton(x: Tensor, required: bool) -> bool:
    """Otherwise the call is for the CPU's kernels, if for any."""
    return required or run_on(x)


def fits_cpu_kernels(inputs: Inputs, settings: Settings) -> bool:
    if not (SUITS_CPU and inputs.x.is_cpu) or inputs.x.numel() == 0:
        return False
    if any(tensor is not None and tensor.dtype not in _CPU_DTYPES for tensor in inputs):
        return False
    gates_descriptors = settings.gate_descriptors and inputs.gate_weight is not None
    lacking = (inputs.assignments, inputs.channel_gate, inputs.softmax_projection)
    return not gates_descriptors and all(tensor is None for tensor in lacking)


def obstacle(inputs: Inputs, settings: Settings, device: torch.device) -> str | None:
    """Why Triton's kernels cannot take this call, or None."""
    if not _HAS_TRITON:
        return "needs Triton, which comes with the CUDA builds of torch on Linux"
    if not _is_ampere_or_later(device) and os.environ.get("TRITON_INTERPRET") != "1":
        return f"needs an NVIDIA GPU of the Ampere generation or later, got x on {device}"
    dim = inputs.x.shape[1 if settings.channels_first else -1]
    choices = settings.clusters if inputs.weight is None else inputs.weight.shape[0]
    if inputs.x.dtype == torch.float64 or dim > MAX_DIM or choices > MAX_CHOICES:
        return (
            f"takes float16, bfloat16 or float32, D ≤ {MAX_DIM} and K+G ≤ {MAX_CHOICES}, "
            f"got {inputs.x.dtype}, D={dim} and K+G={choices}"
        )
    return None


def leaves_to_pytorch(inputs: Inputs) -> bool:
    """Whether the call takes the PyTorch path on any backend, since there are no kernels for it."""
    return inputs.softmax_projection is not None or branch_width(inputs) > MAX_WIDTH or inputs.x.numel() == 0


def branch_width(inputs: Inputs) -> int:
    """d, which the branches share; 0 without any."""
    if inputs.covariance_projection is not None:
        return inputs.covariance_projection.shape[0]
    return 0 if inputs.dot_projection is None else inputs.dot_projection.shape[0] // 2


def _is_ampere_or_later(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] >= 8
