"""The Triton kernels against the reference: on a GPU if there is one, else under Triton's interpreter."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import cosine_similarity, normalize

import attn_vlad as av

from .cases import LAYERS, assert_same, cases, count_calls, perturb, run

if sys.platform != "linux":
    pytest.skip("Triton runs on Linux", allow_module_level=True)

from attn_vlad.ops import kernels
from attn_vlad.ops.kernels import launch, plans

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes in NumPy.


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """Counts the backend's calls. New tensors are filled with NaN, so an element that no kernel writes fails."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield count_calls(monkeypatch, {"aggregate": kernels, "normalize": kernels})
    torch.use_deterministic_algorithms(False)


def clustered(samples, positions, dim, kinds=12):
    """Tokens like real features: a shared mean, a few tight kinds, and not every kind in every sample."""
    centres = 1 + torch.randn(kinds, dim)
    chosen = (torch.arange(samples)[:, None] * 3 + torch.randint(kinds // 2, (samples, positions))) % kinds
    return (8 * (centres[chosen] + 0.6 * torch.randn(samples, positions, dim))).to(DEVICE)


# On a GPU every example compiles its own kernels.
@settings(max_examples=12 if GPU else settings().max_examples // 2)
@given(case=cases(max_dim=70, max_clusters=9, max_side=6), processors=st.sampled_from([1, 4, 64]), x_grad=st.booleans())
def test_kernels_equal_reference_in_outputs_and_gradients(case, processors, x_grad, kernel_calls):
    layer, *inputs = case.build(torch.float32, DEVICE)
    layer.eps = max(layer.eps, 1e-2)  # A residual near eps amplifies float32's rounding by 1/eps.
    kernel_calls.clear()
    with mock.patch.object(plans, "chip", lambda _, real=plans.chip: real(_)._replace(processors=processors)):
        found = run(layer, "triton", *inputs, x_grad=x_grad)
    assert_same(found, run(layer, "reference", *inputs, dtype=torch.float64, x_grad=x_grad), 2e-3, floor=0.1)
    assert len(kernel_calls) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("netvlad", (4, 150, 96, 24), True),
        ("ghost", (2, 600, 128, 16), False),
        ("attn-dot", (2, 530, 200, 20), True),
        ("attn-softmax", (3, 70, 96, 70), False),
        ("attn-covariance", (3, 49, 130, 16), True),
        ("ghost", (3, 100, 2048, 254), False),
    ],
)
def test_initialised_weights_with_nearly_empty_clusters(name, shape, first, dtype, kernel_calls):
    samples, positions, dim, clusters = shape
    x = clustered(samples, positions, dim)
    layer = (
        LAYERS[name](dim, clusters)
        .to(DEVICE)
        .init_from_data(torch.cat([x, x + 5 * torch.randn_like(x)], 1), sharpness=2)
    )
    x = (x.mT.contiguous()[..., None] if first else x).to(dtype)
    perturb(layer, 0.01)
    assert layer.explain(x).assignments.movedim(1 if first else -1, 1).flatten(2).sum(2).min() < 1e-5
    found, expected = run(layer, "triton", x), run(layer, "reference", x, dtype=torch.float64)
    assert found["output"].dtype == dtype
    assert cosine_similarity(found["output"].double(), expected["output"]).min() > 0.999
    # The floor is for the spatial gate's bias, whose gradient is a sum that nearly cancels.
    assert_same(found, expected, {torch.bfloat16: 6e-2, torch.float16: 1e-2, torch.float32: 1e-3}[dtype], floor=0.5)
    assert len(kernel_calls) == 4


@pytest.mark.parametrize(("processors", "positions"), [(2, 70), (4, 600)])
@pytest.mark.parametrize("target", ["assignment", "descriptor"])
def test_bfloat16_reads_x_once_with_gates_masks_and_weights(processors, positions, target):
    layer = perturb(av.AttnVLAD(40, 5, "both", "dot", num_ghosts=1, spatial_target=target)).to(DEVICE)
    x, weights = torch.randn(2, positions, 40, device=DEVICE).bfloat16(), torch.rand(2, positions, device=DEVICE)
    mask = weights > 0.2
    x[~mask] = torch.nan
    with mock.patch.object(plans, "chip", lambda _, real=plans.chip: real(_)._replace(processors=processors)):
        assert_same(
            run(layer, "triton", x, mask, weights),
            run(layer, "reference", x, mask, weights, torch.float64),
            5e-2,
            floor=1,
        )
        layer.backend = "triton"
        with mock.patch.object(launch, "_weighted_sum", side_effect=AssertionError("x was read again")):
            layer(x, mask, weights)


@pytest.mark.parametrize("name", ["netvlad", "attn-dot"])
def test_degenerate_samples_stay_finite_in_float16(name):
    x, mask = torch.randn(4, 6, 8, device=DEVICE), torch.ones(4, 6, dtype=torch.bool, device=DEVICE)
    x[0], x[1, :3], x[2], mask[2] = 0, 0, torch.nan, False
    x[3] *= 2e4
    found = run(LAYERS[name](8, 16, alpha=300).to(DEVICE), "triton", x, mask, dtype=torch.float16)
    assert all(value.isfinite().all() for value in found.values())
    assert not found["output"][2].any()


@pytest.mark.parametrize("shape", [(2, 9, 16), (2, 16, 3, 3)])
def test_saved_tensors_may_come_back_in_another_order(shape):
    layer, x = av.NetVLAD(16, 4).to(DEVICE), torch.randn(shape, device=DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
        assert_same(run(layer, "triton", x), run(layer, "reference", x), 1e-3)


def test_dense_layouts_and_sliced_tokens_are_not_copied():
    layer, x = av.NetVLAD(16, 4, backend="triton").to(DEVICE), torch.randn(2, 16, 5, 3, device=DEVICE)
    for given_x in (x, x.contiguous(memory_format=torch.channels_last), torch.randn(2, 9, 16, device=DEVICE)[:, 1:]):
        with mock.patch.object(launch, "_weighted_sum", wraps=launch._weighted_sum) as summed:
            layer(given_x)
        assert summed.call_args.args[1].x.data_ptr() == given_x.data_ptr()


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("far_axis", ["samples", "rows"])
def test_offsets_beyond_2_to_the_31(first, far_axis):
    """A small view whose strides reach that far. On a CPU the untouched pages cost nothing."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**31 + 2**29, dtype=torch.bfloat16, device=DEVICE)
    sample, outer = (2**30 + 8, 16) if far_axis == "samples" else (16, 2**27 + 2**24)
    x = storage.as_strided((3, 16, 16), (sample, 1, outer) if first else (sample, outer, 1)).normal_()
    layer = av.NetVLAD(16, 4).to(DEVICE)
    assert_same(run(layer, "triton", x), run(layer, "reference", x.contiguous(), dtype=torch.float64), 5e-2)


def test_compile_keeps_the_kernels_and_export_and_func_do_not(kernel_calls):
    torch.compiler.reset()
    layer = perturb(av.AttnVLAD(16, 4, backend="triton")).to(DEVICE)
    x = torch.randn(2, 16, 5, 3, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        y = torch.compile(layer, fullgraph=True, backend="inductor" if GPU else "aot_eager")(x)
    y[:, ::2].sum().backward()
    assert len(kernel_calls) == 4
    kernel_calls.clear()
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), y, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.func.grad(lambda v: layer(v)[:, ::2].sum())(x), x.grad, atol=1e-3, rtol=1e-3)
    assert not kernel_calls


@pytest.mark.parametrize(
    ("dim", "clusters", "dtype"), [(8, 257, torch.float32), (4097, 2, torch.float32), (8, 2, torch.float64)]
)
def test_beyond_the_limits_triton_refuses_and_auto_runs(dim, clusters, dtype, fused_calls):
    layer, x = (
        av.NetVLAD(dim, clusters, backend="triton").to(DEVICE),
        torch.randn(1, 3, dim, dtype=dtype, device=DEVICE),
    )
    with pytest.raises(RuntimeError, match="K\\+G ≤ 256"):
        layer(x)
    layer.backend = "auto"
    assert layer(x).isfinite().all()
    assert fused_calls["aggregate"] == 1


def test_triton_refuses_a_cpu_tensor(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        av.NetVLAD(8, 2, backend="triton")(torch.randn(1, 3, 8))


@pytest.mark.parametrize(("setting", "expected"), [("highest", "tf32x3"), ("high", "tf32")])
def test_float32_obeys_the_tf32_setting(setting, expected):
    torch.set_float32_matmul_precision(setting)
    try:
        assert plans.precision(torch.float32) == expected
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_small_model_trains_to_the_same_loss(kernel_calls):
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
    assert len(kernel_calls) == 4


@needs_gpu
@pytest.mark.parametrize("shape", [(64, 1200, 512), (1, 3072, 512), (8, 529, 768)])
def test_full_sizes_repeat_bit_for_bit(shape):
    x = clustered(*shape).bfloat16()
    layer = av.AttnVLAD(shape[2]).cuda().init_from_data(x)
    found = run(layer, "triton", x)
    assert_same(run(layer, "triton", x), found, 0)
    assert_same(found, run(layer, "reference", x, dtype=torch.float64), 6e-2, floor=0.1)


@needs_gpu
def test_cuda_graphs_replay_the_kernels(kernel_calls):
    layer, x = av.AttnVLAD(64, 8, backend="triton").cuda(), torch.randn(4, 300, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
        x.normal_()
        graph.replay()
        assert kernel_calls["aggregate"] == 2
        torch.testing.assert_close(y, layer(x))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 89, 90])
def test_every_configuration_compiles_within_shared_memory(capability):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.compile_kernels", str(capability)]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(f"{name}_kernel" in result.stdout for name in ("assign", "sum", "backward", "normalize"))
