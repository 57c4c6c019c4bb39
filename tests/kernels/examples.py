"""The device, inputs and chips of the kernels' tests."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from attn_vlad.ops.kernels import planner
from attn_vlad.ops.kernels.gpu import tuning

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
# The interpreter computes in NumPy, which warns of the divisions by zero that `tl.where` discards.
numpy_warnings = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def clustered(samples, positions, dim, kinds=12, spread=0.6):
    """Tokens like real features: a shared mean, a few tight kinds, and not every kind in every sample."""
    centres = 1 + torch.randn(kinds, dim)
    chosen = (torch.arange(samples)[:, None] * 3 + torch.randint(kinds // 2, (samples, positions))) % kinds
    return (8 * (centres[chosen] + spread * torch.randn(samples, positions, dim))).to(DEVICE)


@contextmanager
def processors(count):
    """A chip with this many multiprocessors. With many, a small batch splits its samples among programs."""
    chip = tuning.chip(torch.device(DEVICE))._replace(processors=count)
    with mock.patch.object(tuning, "chip", return_value=chip), mock.patch.object(planner, "_routes", {}):
        yield
