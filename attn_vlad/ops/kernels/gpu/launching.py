"""Launching a kernel with little Python: its arguments are looked up by name, and its binary is kept."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from triton.runtime import driver

from .tuning import Tiles

Workspace = dict[str, Any]
"""Every tensor of one call by name, and its "stream"."""


class Launch:
    """One kernel with its grid, numbers and constants. Call it with a workspace, on the tensors' device.

    The kept binary is right for every later workspace of the same plan, which fixes all that Triton specialises on: the
    numbers, each tensor's dtype and whether it is None, and the alignment of x. All other tensors are aligned.
    """

    def __init__(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        values: Mapping[str, Any],
        sources: Mapping[str, str],
        tiles: Tiles,
    ) -> None:
        """A parameter is in `values`, or else names a tensor: by `sources`, or by its own name. Tensors come first."""
        self.kernel, self.grid = kernel, (*grid, 1, 1)[:3]
        self.tensor_names = [sources.get(name, name) for name in kernel.arg_names if name not in values]
        self.values = tuple(values[name] for name in kernel.arg_names[len(self.tensor_names) :])
        self.options = {"num_warps": tiles.warps, "num_stages": tiles.stages, "maxnreg": tiles.registers}
        self.options["enable_fp_fusion"] = True  # Left open, Triton 3.9 warns, and 3.10 turns it off.
        self._tensors = itemgetter(*self.tensor_names)
        self._kept: Callable[..., None] | None = None

    def __call__(self, workspace: Workspace) -> None:
        if self._kept is not None:
            self._kept(*self._tensors(workspace), *self.values, stream=workspace["stream"])
            return
        binary = self.kernel[self.grid](*self._tensors(workspace), *self.values, **self.options)
        if binary is not None:  # The interpreter makes none.
            self._kept = binary[self.grid]


def current_stream(device: torch.device) -> int | None:
    """Looked up once for all launches of a pass."""
    return driver.active.get_current_stream(device.index) if device.type == "cuda" else None


def aligned(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy of it, without gaps and at a multiple of 16 bytes."""
    if not tensor.is_contiguous():
        return tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor
