"""The kernels run on a GPU if there is one, and else under Triton's interpreter."""

import sys
from collections import Counter

import pytest
import torch

if sys.platform != "linux":
    pytest.skip("Triton runs on Linux", allow_module_level=True)

from attn_vlad.ops.kernels import planner, support, traced
from attn_vlad.ops.kernels.gpu import launching

from . import interpreter
from .examples import GPU


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Counts the launches by kernel. New tensors are filled with NaN, so an element that no kernel writes fails."""
    counted, launch = Counter(), launching.Launch.__call__

    def count(self, workspace):
        counted[self.kernel.__name__] += 1
        launch(self, workspace)

    monkeypatch.setattr(launching.Launch, "__call__", count)
    for name in ("_routes", "_faults"):
        monkeypatch.setattr(planner, name, {})
    monkeypatch.setattr(planner, "_warned", set())
    monkeypatch.setattr(traced, "_unsaved", set())
    if not GPU:
        interpreter.mend(monkeypatch)
        interpreter.round_like_a_gpu(monkeypatch)
        interpreter.check_bounds(monkeypatch)
        interpreter.call_quickly(monkeypatch)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield counted
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def unchecked(monkeypatch):
    """No check before a variant's first use: its launches would be counted, and it would speak before the test."""
    monkeypatch.setattr(planner, "_find_fault", lambda variant: None)


@pytest.fixture
def auto_takes_kernels(monkeypatch):
    monkeypatch.setattr(support, "run_on", lambda x: True)
