"""The op that layers call: a whole layer, by the kernels where they can run and else by PyTorch."""

from torch import Tensor

from . import kernels, stages
from .autograd import full_precision
from .dispatch import choose_backend
from .operands import Inputs, Settings


def pool(inputs: Inputs, settings: Settings, backend: str = "auto") -> Tensor:
    """The unit-length descriptors [B, size] in the dtype of x."""
    steps_backend = choose_backend(backend)
    if backend != "torch" and steps_backend != "reference":
        descriptors = kernels.pool(inputs, settings, required=backend == "triton")
        if descriptors is not None:
            return descriptors
    with full_precision(inputs.x):
        return stages.pool(inputs, settings, steps_backend)
