"""The kernels' outputs and gradients against the reference."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cosine_similarity, normalize

import attn_vlad as av
from attn_vlad import ops
from benchmarks.layers import baselines

from ..cases import LAYERS, assert_same, cases, perturb, run
from .examples import DEVICE, GPU, clustered, needs_gpu, numpy_warnings, processors

pytestmark = [numpy_warnings, pytest.mark.usefixtures("unchecked")]
KERNEL_CASES = cases(max_dim=70, max_clusters=9, max_side=6, forms=("dot", "covariance")).filter(lambda c: c.samples)


# On a GPU every example compiles its own kernels.
@settings(max_examples=12 if GPU else settings().max_examples // 2)
@given(case=KERNEL_CASES, count=st.sampled_from([1, 4, 64]), x_grad=st.booleans())
def test_kernels_equal_reference_in_outputs_and_gradients(case, count, x_grad, launches):
    layer, *inputs = case.build(torch.float32, DEVICE)
    layer.eps = max(layer.eps, 1e-2)  # A residual near eps amplifies float32's rounding by 1/eps.
    launches.clear()
    with processors(count):
        found = run(layer, "triton", *inputs, x_grad=x_grad)
    assert_same(found, run(layer, "reference", *inputs, dtype=torch.float64, x_grad=x_grad), 2e-3, floor=0.1)
    assert (launches["assign"], launches["assign_backward"]) == (2, 1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("netvlad", (4, 150, 96, 24), True),
        ("ghost", (2, 600, 128, 16), False),
        ("attn-dot", (2, 530, 200, 20), True),
        ("attn-defaults", (3, 70, 96, 70), False),
        ("attn-covariance", (3, 49, 130, 16), True),
        ("ghost", (3, 100, 72, 254), False),
        ("netvlad", (2, 40, 2048, 14), False),
        pytest.param("ghost", (3, 100, 2048, 254), False, marks=needs_gpu),
    ],
)
def test_initialised_weights_with_nearly_empty_clusters(name, shape, first, dtype, launches):
    samples, positions, dim, clusters = shape
    x = clustered(samples, positions, dim)
    layer = LAYERS[name](dim, clusters).to(DEVICE)
    layer.init_from_data(torch.cat([x, x + 5 * torch.randn_like(x)], 1), sharpness=2)
    x = (x.mT.contiguous()[..., None] if first else x).to(dtype)
    perturb(layer, 0.01)
    assert layer.explain(x).assignments.movedim(1 if first else -1, 1).flatten(2).sum(2).min() < 1e-5
    found, expected = run(layer, "triton", x), run(layer, "reference", x, dtype=torch.float64)
    assert found["output"].dtype == dtype
    assert cosine_similarity(found["output"].double(), expected["output"]).min() > 0.999
    # The floor is for the spatial gate's bias, whose gradient is a sum that nearly cancels.
    assert_same(found, expected, {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 1e-3}[dtype], floor=0.5)
    assert launches["assign_backward"] == 1


# Features without a mean put entries of Z near zero, where the signed root's slope is 100. There, rounding the
# reference's own assignments to bfloat16 moves its gradients by over 5% for one seed in six.
@pytest.mark.parametrize(("form", "mean"), [("dot", 1), ("covariance", 0)])
@pytest.mark.parametrize(("count", "positions"), [(1, 70), (4, 600)])
@pytest.mark.parametrize("target", ["assignment", "descriptor"])
def test_bfloat16_with_gates_masks_and_weights(form, mean, count, positions, target, launches):
    layer = perturb(av.AttnVLAD(40, 5, "both", form, num_ghosts=1, spatial_target=target)).to(DEVICE)
    x = (mean + torch.randn(2, positions, 40)).to(DEVICE, torch.bfloat16)
    weights = torch.rand(2, positions).to(DEVICE, torch.bfloat16)
    mask = weights > 0.2
    x[~mask] = torch.nan
    with processors(count):
        found = run(layer, "triton", x, mask, weights)
    assert_same(found, run(layer, "reference", x, mask, weights, torch.float64), 5e-2, floor=1)
    assert ("join_sums" in launches) == (positions == 600)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.bfloat16) for name in ("netvlad", "attn-defaults", "attn-covariance")] + [("netvlad", torch.float16)],
)
def test_float32_weights_keep_their_precision_at_a_large_alpha(name, dtype, launches):
    fitted, x = clustered(6, 128, 256, spread=0.1).split([4, 2])
    layer = perturb(LAYERS[name](256, 64).to(DEVICE).init_from_data(fitted), 1e-3)
    x = x.to(dtype)
    rounded = copy.deepcopy(layer)
    rounded.assign.weight.data = layer.assign.weight.bfloat16().float()
    layer.backend = "triton"
    with torch.no_grad(), torch.autocast(DEVICE, dtype):
        found = layer(x).double()
    expected = run(layer, "reference", x, dtype=torch.float64)["output"]
    assert cosine_similarity(found, expected).min() >= 0.9995
    assert cosine_similarity(rounded(x).double(), expected).min() < 0.9995, "this input would not show the rounding"
    assert launches["narrow_weights"] == 1


@pytest.mark.parametrize("sharpness", [0.25, 1, 4])
@pytest.mark.parametrize("name", ["netvlad", "attn-defaults"])
def test_gradients_on_real_features_are_as_good_as_the_eager_snippets(name, sharpness, real_features, launches):
    fitted, x = real_features[2:].to(DEVICE), real_features[:2].to(DEVICE, torch.bfloat16)
    layer = LAYERS[name](x.shape[1], 32).to(DEVICE).init_from_data(fitted, sharpness=sharpness)
    perturb(layer, 1e-3)
    if name == "attn-defaults":
        # A constant gate cancels in the L2s, so its bias would have no gradient to compare.
        perturb(layer.spatial, 1)
    exact = run(layer, "reference", x, dtype=torch.float64)
    snippet = baselines.matmul if name == "netvlad" else baselines.attention
    found = run(layer, "triton", x)
    eager = run(layer, "auto", x, form=torch.autocast(DEVICE, torch.bfloat16)(lambda layer, x, *_: snippet(layer, x)))
    for key, value in exact.items():
        ours, theirs = (float((result[key].double() - value).norm() / value.norm()) for result in (found, eager))
        assert ours <= max(0.005, 2 * theirs), f"{key}: {ours:.2%}, where the snippet has {theirs:.2%}"
    assert launches["assign_backward"] == 1


@settings(max_examples=6 if GPU else settings().max_examples // 4)
@given(
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 150), st.integers(2, 70), st.integers(1, 20)),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_assignments_that_were_computed_outside(sizes, flags, launches):
    (samples, positions, dim, clusters), (first, normalise, has_centroids, has_mask, has_weights) = sizes, flags
    torch.manual_seed(0)
    with torch.device(DEVICE):
        leaves = {"x": torch.randn(samples, positions, dim), "assignments": torch.rand(samples, positions, clusters)}
        leaves |= {"centroids": torch.randn(clusters, dim)} if has_centroids else {}
        leaves |= {"weights": torch.rand(samples, positions)} if has_weights else {}
        mask = torch.rand(samples, positions) > 0.3 if has_mask else None
        upstream = torch.randn(samples, clusters * dim)
    if has_mask:
        leaves["x"][~mask] = leaves["assignments"][~mask] = torch.nan
    leaves["x"] = leaves["x"].mT.contiguous() if first else leaves["x"]

    def results(backend, dtype):
        tensors = {name: leaf.to(dtype).detach().requires_grad_() for name, leaf in leaves.items()}
        y = ops.pool(ops.Inputs(mask=mask, **tensors), ops.Settings(clusters, first, normalise, eps=1e-2), backend)
        gradients = torch.autograd.grad(y, list(tensors.values()), upstream.to(dtype))
        return {"output": y.detach()} | dict(zip(tensors, gradients, strict=True))

    launches.clear()
    assert_same(results("triton", torch.float32), results("reference", torch.float64), 2e-3, floor=0.1)
    assert launches["assign_backward"] == 1


@pytest.mark.parametrize("trained", [name for name, _ in av.AttnVLAD(8, 4, "both").named_parameters()])
def test_one_parameter_trains_while_the_others_are_frozen(trained, launches):
    layer, x = perturb(av.AttnVLAD(8, 4, "both")).to(DEVICE), torch.randn(2, 9, 8, device=DEVICE)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name == trained)
    assert_same(run(layer, "triton", x, x_grad=False), run(layer, "reference", x, x_grad=False), 1e-3)
    assert launches["scale_backward"] == 1


@pytest.mark.parametrize("name", ["netvlad", "attn-dot", "attn-defaults"])
def test_degenerate_samples_stay_finite_in_float16(name, launches):
    x, mask = torch.randn(4, 6, 8, device=DEVICE), torch.ones(4, 6, dtype=torch.bool, device=DEVICE)
    x[0], x[1, :3], x[2], mask[2] = 0, 0, torch.nan, False
    x[3] *= 2e4
    layer = LAYERS[name](8, 16, alpha=300).to(DEVICE).half()
    found = run(layer, "triton", x, mask, dtype=torch.float16)
    assert all(value.isfinite().all() for value in found.values())
    assert not found["output"][2].any()
    assert_same(
        {"y": found["output"]}, {"y": run(layer, "reference", x.half(), mask, dtype=torch.float64)["output"]}, 1e-2
    )
    assert launches["assign_backward"] == 1


@pytest.mark.parametrize("name", ["netvlad", "attn-defaults"])
def test_nan_at_a_used_position_spoils_only_its_own_sample(name):
    x = torch.randn(2, 5, 8, device=DEVICE)
    x[0, 0, 0] = torch.nan
    y = LAYERS[name](8, 4, backend="triton").to(DEVICE)(x)
    assert y[0].isnan().any()
    assert y[1].isfinite().all()


def test_a_small_model_trains_to_the_same_loss(launches):
    x, labels = clustered(8, 20, 16), torch.arange(8, device=DEVICE) % 4
    pool = av.AttnVLAD(16, 4).to(DEVICE).init_from_data(normalize(x, dim=2))
    start = nn.Sequential(nn.Linear(16, 16), pool, nn.Linear(pool.out_features, 4)).to(DEVICE)

    def train(backend):
        model = copy.deepcopy(start)
        model[1].backend = backend
        optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
        for _ in range(60 if GPU else 6):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(x), labels))
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach()

    losses = train("triton")
    torch.testing.assert_close(losses, train("reference"), atol=5e-3, rtol=2e-2)
    assert losses[-1] < losses[0]
    assert launches["assign_backward"] == len(losses)


@needs_gpu
@pytest.mark.parametrize("shape", [(64, 1200, 512), (1, 3072, 512), (8, 529, 768)])
def test_full_sizes_repeat_bit_for_bit(shape):
    # Centroids fitted to the very sample that is pooled would leave residuals of almost zero.
    x, fitted = clustered(shape[0] + 4, *shape[1:]).bfloat16().split([shape[0], 4])
    layer = av.AttnVLAD(shape[2]).cuda().init_from_data(fitted)
    found = run(layer, "triton", x)
    assert_same(run(layer, "triton", x), found, 0)
    assert_same(found, run(layer, "reference", x, dtype=torch.float64), 6e-2, floor=0.1)
