import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# Without a GPU the kernels run under Triton's interpreter, which must be chosen before Triton loads.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
# Some mirrors of the Hub set a timeout of years, which overflows in its HTTP client.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", "0")) > 600:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

from attn_vlad.backbones.base import BACKBONES
from attn_vlad.layers import POOLS
from attn_vlad.ops import fused, fused_normalize
from attn_vlad.ops.kernels import support

from .cases import count_calls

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


@pytest.fixture(autouse=True)
def _own_registries(monkeypatch):
    """What a test or a page of the docs registers ends with it."""
    for registry in (POOLS, BACKBONES):
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))


@pytest.fixture(scope="session")
def data_folder():
    if "ATTN_VLAD_DATA" not in os.environ:
        pytest.skip("ATTN_VLAD_DATA is not set")
    return Path(os.environ["ATTN_VLAD_DATA"]).resolve()


@pytest.fixture
def fused_calls(monkeypatch):
    """Counts the calls of the fused PyTorch backend by name."""
    return count_calls(monkeypatch, {"aggregate": fused, "normalize": fused_normalize})


@pytest.fixture
def default_path_calls(monkeypatch):
    """Counts the calls of this machine's fastest path for a plain layer on the CPU."""
    if not support.SUITS_CPU:
        return count_calls(monkeypatch, {"aggregate": fused})
    from attn_vlad.ops.kernels.cpu.plan import Plan

    counted, forward = Counter(), Plan.forward
    monkeypatch.setattr(Plan, "forward", lambda *call: counted.update(["forward"]) or forward(*call))
    return counted


@pytest.fixture(scope="session")
def photos():
    """Eight of scikit-image's real photos as uint8 pixels [8,3,224,224]."""
    from skimage import data

    names = ["astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "retina", "immunohistochemistry"]
    arrays = [getattr(data, name)() for name in names] + [data.stereo_motorcycle()[0]]
    tensors = (torch.tensor(array).permute(2, 0, 1)[None] for array in arrays)
    return torch.cat([torch.nn.functional.interpolate(t, (224, 224), mode="bilinear", antialias=True) for t in tensors])


@pytest.fixture(
    scope="session",
    params=[("resnet18", "layer3"), ("vit_small_patch14_dinov2.lvd142m", "value")],
    ids=["resnet", "dinov2"],
)
def real_features(request, photos):
    """A pretrained backbone's maps [8,D,h,w] of the photos."""
    from attn_vlad.backbones import create_backbone

    backbone = create_backbone(request.param[0], features=request.param[1]).eval()
    with torch.no_grad():
        return backbone(backbone.preprocessing.normalize(photos))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A small saved model without a vocabulary."""
    from .photos import tiny_model

    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder
