"""The CPU's kernels are tested where they can run."""

from collections import Counter

import pytest

from attn_vlad.ops.kernels import planner, support

if not support.SUITS_CPU:
    pytest.skip("the CPU's kernels are for Linux on x86-64", allow_module_level=True)


from attn_vlad.ops.kernels.cpu import plan


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Counts the kernels' forward and backward passes."""
    counted, original = Counter(), plan.Plan._run

    def count(self, kernel, *arguments):
        counted["forward" if kernel is self._forward else "backward"] += 1
        original(self, kernel, *arguments)

    monkeypatch.setattr(plan.Plan, "_run", count)
    monkeypatch.setattr(planner, "_routes", {})
    monkeypatch.setattr(planner, "_warned", set())
    return counted
