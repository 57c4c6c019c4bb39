"""Low precision on real features, and inputs at the edge of the formula."""

import copy

import pytest
import torch
from torch.nn.functional import cosine_similarity

import attn_vlad as av

from .cases import LAYERS, perturb, run


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_low_precision_stays_close_to_float64(name, dtype, real_features):
    x = real_features
    layer = perturb(LAYERS[name](x.shape[1], 32).init_from_data(x), 1e-3)
    exact = run(layer, "reference", x, dtype=torch.float64)
    with torch.autocast("cpu", dtype):
        mixed = run(layer, "auto", x.to(dtype))
        assert torch.equal(layer(x), run(layer, "auto", x)["output"])
    for found in (mixed, run(layer, "auto", x, dtype=dtype)):
        assert found["output"].dtype == dtype
        assert all(value.isfinite().all() for value in found.values())
        assert cosine_similarity(found["output"].double(), exact["output"]).min() > 0.999
    assert cosine_similarity(mixed["x"].double().flatten(), exact["x"].flatten(), dim=0) > 0.99


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("backend", ["reference", "torch", "auto"])
def test_degenerate_samples_give_finite_half_precision_results(name, backend):
    x, mask = torch.randn(4, 6, 8), torch.ones(4, 6, dtype=torch.bool)
    x[0], x[1, :3], x[2], mask[2] = 0, 0, torch.nan, False
    x[3] *= 2e4  # Its squares overflow float16.
    layer = LAYERS[name](8, 16, alpha=300)  # More clusters than descriptors, and sharp: most stay empty.
    found = run(layer, backend, x, mask, dtype=torch.float16)
    assert all(value.isfinite().all() for value in found.values())
    assert not found["output"][2].any()
    torch.testing.assert_close(found["output"][[0, 1, 3]].float().norm(dim=1), torch.ones(3), atol=2e-3, rtol=0)


def test_a_nearly_empty_cluster_fades_unless_eps_says_otherwise():
    layer = av.NetVLAD(2, 2, bias=False)
    with torch.no_grad():
        layer.assign.weight.copy_(20 * torch.eye(2))
    strict = copy.deepcopy(layer)
    strict.eps = 1e-12
    x = torch.tensor([[[1.0, 0.0]]])
    assert layer(x)[0, 2:].norm() < 0.01
    torch.testing.assert_close(strict(x)[0, 2:].norm(), torch.tensor(0.5).sqrt())


@pytest.mark.parametrize("name", LAYERS)
def test_nan_at_a_used_position_spoils_only_its_own_sample(name):
    x = torch.randn(2, 5, 8)
    x[0, 0, 0] = torch.nan
    y = LAYERS[name](8, 4)(x)
    assert y[0].isnan().any()
    assert y[1].isfinite().all()


@pytest.mark.parametrize("name", LAYERS)
def test_no_positions_give_zeros(name):
    assert not run(LAYERS[name](8, 4), "torch", torch.randn(2, 0, 8))["output"].any()


@pytest.mark.parametrize("backend", ["reference", "torch", "auto"])
@pytest.mark.parametrize("eps", [1e-6, 1e-12])
def test_one_descriptor_and_an_empty_cluster_in_half_precision(backend, eps):
    layer, x = av.NetVLAD(2, 2, bias=False, eps=eps, backend=backend).half(), torch.tensor([[[1.0, 0]]]).half()
    layer.load_state_dict({"assign.weight": 30 * torch.eye(2), "centroids": torch.tensor([[0.5, 0], [0, 0.5]])})
    y = layer(x.requires_grad_())
    y.sum().backward()
    assert all(value.isfinite().all() for value in (y, x.grad, layer.centroids.grad, layer.assign.weight.grad))
    assert y[0, 0] > 0.9
