"""The CPU's kernels against the reference, and inside their tensors."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attn_vlad as av
from attn_vlad.ops.kernels.cpu import language

from ..cases import assert_same, cases, perturb, run
from .examples import PROCESSORS, fenced_buffers, fenced_copy, layer_and_maps, threads


@st.composite
def supported_cases(draw):
    case = draw(cases(max_dim=70, max_clusters=20, max_side=7, forms=("dot", "covariance")))
    case.options |= {"attention": draw(st.sampled_from(["spatial", None])), "spatial_target": "assignment"}
    case.samples = max(case.samples, 1)
    return case


@settings(max_examples=settings().max_examples // 4)
@given(case=supported_cases(), count=st.integers(1, 5), processor=st.sampled_from(PROCESSORS), x_grad=st.booleans())
def test_kernels_equal_the_reference_and_stay_inside_their_tensors(case, count, processor, x_grad, passes):
    layer, *inputs = case.build(torch.float32)
    expected = run(layer, "reference", *inputs, dtype=torch.float64, x_grad=x_grad)
    rounding = run(layer, "reference", *inputs, x_grad=x_grad)
    passes.clear()

    def call_fenced(layer, *inputs):
        for parameter in layer.parameters():
            parameter.data = fenced_copy(parameter.data)
        return layer(*inputs)

    with (
        threads(count),
        mock.patch.object(language, "PROCESSOR", processor),
        fenced_buffers(),
    ):
        found = run(layer, "auto", *map(fenced_copy, inputs), x_grad=x_grad, form=call_fenced)
    assert passes == {"forward": 2, "backward": 1}
    for name, value in expected.items():
        # Some gradients nearly cancel, so the measure is what float32 does to the reference.
        allowed = 1e-4 * (value.norm() + 0.1) + 10 * (rounding[name] - value).norm()
        assert (found[name] - value).norm() <= allowed, name


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("processor", PROCESSORS, ids=["avx2", "avx512"])
def test_every_option_at_once_over_several_tiles(count, processor, passes):
    layer = perturb(av.AttnVLAD(41, 17, num_ghosts=2, non_local_dim=9, eps=22))
    x, weights = torch.randn(2, 41, 25, 21), torch.rand(2, 25, 21)
    rows = layer(x, weights > 0.2, weights)[0, : 17 * 41].view(17, 41).norm(dim=1)
    assert 1 < (rows > 0.999 * rows.max()).sum() < 17, "some rows must be full, and some must fade"
    passes.clear()
    with (
        threads(count),
        mock.patch.object(language, "PROCESSOR", processor),
        fenced_buffers(),
    ):
        found = run(layer, "auto", x, weights > 0.2, weights)
    assert_same(found, run(layer, "reference", x, weights > 0.2, weights, dtype=torch.float64), 1e-4)
    assert passes == {"forward": 2, "backward": 1}


@pytest.mark.parametrize("normalize", [True, False])
def test_tokens_of_whole_vectors_are_used_where_they_lie(normalize, passes):
    layer = perturb(av.AttnVLAD(32, 16, non_local_dim=16, normalize_input=normalize), 0.05)
    x, mask = fenced_copy((torch.randn(2, 301, 48) / 4 + 0.125)[:, 1:, 16:]), torch.rand(2, 300) > 0.2
    x[~mask] = math.nan
    with fenced_buffers():
        assert_same(run(layer, "auto", x, mask), run(layer, "reference", x, mask, dtype=torch.float64), 1e-4)
    assert passes["backward"] == 1


@pytest.mark.parametrize("dim", [20, 32])
@pytest.mark.parametrize(
    ("dtype", "processor"),
    [(torch.bfloat16, PROCESSORS[0]), (torch.bfloat16, PROCESSORS[1]), (torch.float16, language.PROCESSOR)],
    ids=["bfloat16-avx2", "bfloat16-avx512", "float16"],
)
def test_narrow_features_and_weights_cost_at_most_their_own_precision(dtype, processor, dim, passes, monkeypatch):
    monkeypatch.setattr(language, "PROCESSOR", processor)
    layer, x = perturb(av.NetVLAD(dim, 3)).to(dtype), torch.randn(3, 11, dim, dtype=dtype)
    layer.assign.float()
    expected = run(layer, "reference", x, dtype=torch.float64)
    assert_same(run(layer, "auto", x), expected, torch.finfo(dtype).eps)
    assert passes["backward"] == 1


def test_real_features_at_a_sharp_assignment(real_features, passes):
    layer = av.AttnVLAD(real_features.shape[1], 16).init_from_data(real_features[:4])
    perturb(layer.spatial)  # A gate that is the same everywhere has no gradient in its bias.
    expected = run(layer, "reference", real_features[4:], dtype=torch.float64)
    assert_same(run(layer, "auto", real_features[4:]), expected, 1e-3)
    assert passes["backward"] == 1


def test_many_equal_positions_are_not_rounded_away():
    """As in a plain sky. Their roundings all go one way, and the residual is a small difference of large sums."""
    torch.manual_seed(1)
    x = 1 + 0.3 * torch.randn(1, 20_000, 20)
    layer = av.NetVLAD(20, 3).init_from_data(x[:, :500])
    x[:, 500:] = x[:, :1]
    exact = run(layer, "reference", x, dtype=torch.float64)
    with threads(1):
        assert (layer(x) - exact["output"]).norm() < 5e-4


def test_nan_spoils_its_own_sample_alone():
    layer, x = layer_and_maps()
    x[1, 7, 3, 2] = math.nan
    assert layer(x).isnan().float().mean(1).tolist() == [0, 1, 0]
