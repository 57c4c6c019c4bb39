import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from attn_vlad.ops import fused, fused_normalize

settings.register_profile(
    "quick", max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_folder():
    if "ATTN_VLAD_DATA" not in os.environ:
        pytest.skip("ATTN_VLAD_DATA is not set")
    return Path(os.environ["ATTN_VLAD_DATA"])


@pytest.fixture
def fused_calls(monkeypatch):
    """Counts the calls of the fused PyTorch backend by name."""
    calls = Counter()

    def spy(module, name):
        original = getattr(module, name)

        def counted(*args):
            calls[name] += 1
            return original(*args)

        monkeypatch.setattr(module, name, counted)

    for module, name in ((fused, "aggregate"), (fused_normalize, "normalize")):
        spy(module, name)
        spy(module, f"{name}_backward")
    return calls
