"""Which calls reach the kernels, how they are launched, and what happens when they are faulty."""

import warnings
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import attn_vlad as av
from attn_vlad import ops
from attn_vlad.ops.kernels import planner, support, variants
from attn_vlad.ops.kernels.gpu import checking, launching

from ..cases import LAYERS, assert_same, cases, perturb, run
from .examples import DEVICE, GPU, needs_gpu, numpy_warnings, processors

pytestmark = numpy_warnings


class PyTorchKernels(TorchDispatchMode):
    """Counts PyTorch's ops that launch something. Those of Triton's interpreter are not the layer's."""

    def __init__(self):
        super().__init__()
        self.names, self.paused = [], False

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if not (self.paused or function.is_view or "empty" in function.__name__):
            self.names.append(function.__name__)
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(("name", "most"), [("netvlad", 9), ("attn-defaults", 16)])
def test_a_training_step_under_autocast_launches_few_kernels(name, most, launches, unchecked, monkeypatch):
    layer = LAYERS[name](64, 8, backend="triton").to(DEVICE)
    x = torch.randn(1, 64, 16, 8).to(DEVICE, torch.bfloat16).requires_grad_()
    upstream = torch.randn(1, layer.out_features).to(x)
    others, launch = PyTorchKernels(), launching.Launch.__call__

    def paused(self, workspace):
        others.paused = True
        launch(self, workspace)
        others.paused = False

    monkeypatch.setattr(launching.Launch, "__call__", paused)
    layer(x)
    launches.clear()
    with others:
        with torch.autocast(DEVICE, torch.bfloat16):
            y = layer(x)
        torch.autograd.grad(y, [x, *layer.parameters()], upstream)
    assert {"narrow_weights", "join_sums"} <= launches.keys(), "this is not the longest step"
    assert launches.total() + len(others.names) <= most, others.names


def test_auto_takes_triton_on_a_gpu_alone(launches, default_path_calls):
    av.NetVLAD(8, 2)(torch.randn(1, 3, 8))
    assert not launches
    assert default_path_calls.total() == 1
    assert support.run_on(mock.Mock(is_cuda=True))


@pytest.mark.parametrize(
    ("capability", "hip", "suits"), [(7, None, False), (8, None, True), (12, None, True), (9, "6", False)]
)
def test_the_kernels_are_for_nvidia_cards_from_ampere_on(capability, hip, suits, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
    monkeypatch.setattr(torch.version, "hip", hip)
    inputs, layer = ops.Inputs(torch.empty(1, 3, 8)), ops.Settings(2, False)
    assert (support.obstacle(inputs, layer, torch.device("cuda")) is None) == suits


def test_triton_refuses_a_cpu_tensor(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(RuntimeError, match="NVIDIA GPU"):
        av.NetVLAD(8, 2, backend="triton")(torch.randn(1, 3, 8))


@pytest.mark.parametrize(
    ("dim", "clusters", "dtype"), [(8, 257, torch.float32), (4097, 2, torch.float32), (8, 2, torch.float64)]
)
def test_beyond_the_limits_triton_refuses_and_auto_runs(dim, clusters, dtype, fused_calls, auto_takes_kernels):
    layer, x = av.NetVLAD(dim, clusters, backend="triton").to(DEVICE), torch.randn(1, 3, dim).to(DEVICE, dtype)
    with pytest.raises(RuntimeError, match="K\\+G ≤ 256"):
        layer(x)
    layer.backend = "auto"
    assert layer(x).isfinite().all()
    assert fused_calls["aggregate"] == 1


@pytest.mark.parametrize(
    ("options", "positions"), [({"non_local": "softmax"}, 5), ({"non_local_dim": 65}, 5), ({}, 0)], ids=str
)
def test_calls_without_kernels_take_pytorch_on_any_backend(options, positions, launches, fused_calls):
    layer, x = av.AttnVLAD(70, 2, **options).to(DEVICE), torch.randn(2, positions, 70, device=DEVICE)
    assert_same(run(layer, "triton", x), run(layer, "torch", x), 0)
    assert fused_calls["aggregate"] == 4
    assert not launches


@pytest.mark.parametrize(("setting", "expected"), [("highest", "tf32x3"), ("high", "tf32")])
def test_float32_obeys_the_tf32_setting(setting, expected):
    layer, x = av.NetVLAD(8, 2, backend="triton").to(DEVICE), torch.randn(1, 3, 8, device=DEVICE)
    layer(x)
    torch.set_float32_matmul_precision(setting)
    try:
        layer(x)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert list(planner._faults)[-1].precision == expected


def test_a_kept_binary_is_launched_directly_and_only_for_what_it_was_specialised_on(unchecked, monkeypatch):
    kept = []

    class Kernel:
        """Stands in for Triton's, which looks at each tensor's dtype and alignment and at each number."""

        def __init__(self, original):
            self.arg_names, self.__name__ = original.arg_names, original.__name__

        def __getitem__(self, grid):
            return lambda *arguments, **_: {grid: Binary(arguments)}

    def specialisation(arguments):
        return [(a.dtype, a.data_ptr() % 16 == 0) if isinstance(a, torch.Tensor) else a for a in arguments]

    class Binary:
        def __init__(self, arguments):
            self.made_for = specialisation(arguments)

        def __call__(self, *arguments, stream):
            kept.append(specialisation(arguments) == self.made_for)

    build = launching.Launch.__init__
    monkeypatch.setattr(launching.Launch, "__init__", lambda self, kernel, *rest: build(self, Kernel(kernel), *rest))

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    layer, x = av.AttnVLAD(16, 4, backend="triton").to(DEVICE), torch.randn(2, 8, 16, device=DEVICE)
    mask, upstream = x[..., 0] > 0, torch.randn(2, layer.out_features, device=DEVICE)
    layer(x, mask).backward(upstream)
    assert not kept
    layer(x, mask).backward(upstream)
    per_step = len(kept)
    layer(shifted(x), mask).backward(upstream)
    assert len(kept) == per_step > 0
    for parameter in layer.parameters():
        parameter.data = shifted(parameter.data)
    layer(x, shifted(mask)).backward(shifted(upstream))
    assert len(kept) == 2 * per_step
    layer.bfloat16()(x, mask).backward(upstream)
    assert all(kept)


@settings(max_examples=6 if GPU else settings().max_examples // 4)
@given(
    case=cases(max_dim=40, max_clusters=9, forms=("dot", "covariance")).filter(lambda case: case.samples),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    count=st.sampled_from([1, 64]),
)
def test_sound_kernels_pass_their_check_with_room_to_spare(case, dtype, count):
    layer, x, mask, weights = case.build(torch.float32, DEVICE)
    layer.backend = "triton"
    with processors(count), mock.patch.dict(checking._TOLERANCE, {k: v / 2 for k, v in checking._TOLERANCE.items()}):
        layer(x.to(dtype).requires_grad_(), mask, weights)
    assert planner._faults
    assert not any(planner._faults.values())


def test_the_check_runs_once_for_a_variant_and_leaves_no_trace(auto_takes_kernels, monkeypatch):
    checks = mock.Mock(wraps=checking.find_fault)
    monkeypatch.setattr(checking, "find_fault", checks)
    layer, x = av.NetVLAD(8, 2).to(DEVICE), torch.randn(5, 9, 8, device=DEVICE, requires_grad=True)
    generators = [torch, torch.cuda] if GPU else [torch]
    before = [generator.get_rng_state() for generator in generators]
    with warnings.catch_warnings(action="error", category=UserWarning), processors(1):
        # Checkpointing counts the tensors that are saved, and would find those of a check among them.
        checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False).sum().backward()
        layer(x[1:, 2:].contiguous())
        assert checks.call_count == 1
        with torch.inference_mode():
            layer(x)
    assert checks.call_count == 2
    assert all(torch.equal(state, source.get_rng_state()) for state, source in zip(before, generators, strict=True))


def test_no_check_runs_while_a_graph_is_captured(auto_takes_kernels, launches, fused_calls):
    layer, x = av.NetVLAD(8, 2).to(DEVICE), torch.randn(1, 9, 8, device=DEVICE)
    with mock.patch.object(planner, "_is_capturing", return_value=True):
        layer(x)
    assert (launches.total(), fused_calls["aggregate"], len(planner._faults)) == (0, 1, 0)
    layer(x)
    launches.clear()
    with mock.patch.object(planner, "_is_capturing", return_value=True):
        layer(x)
    assert launches["assign"] == 1


def test_a_compiled_forward_pass_that_was_captured_unchecked_still_gets_its_gradients(auto_takes_kernels):
    torch.compiler.reset()
    layer, x = av.NetVLAD(8, 2).to(DEVICE), torch.randn(2, 9, 8, device=DEVICE, requires_grad=True)
    with mock.patch.object(planner, "_is_capturing", return_value=True):
        y = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(*(torch.autograd.grad(v[:, ::2].sum(), x) for v in (y, layer(x))), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", [name for name, _ in av.AttnVLAD(8, 4).named_parameters() if name != "assign.weight"])
def test_a_parameter_of_another_shape_is_refused(name, unchecked, launches):
    layer = av.AttnVLAD(8, 4, backend="triton").to(DEVICE)
    parameter = layer.get_parameter(name)
    parameter.data = parameter.data[..., :-1]
    with pytest.raises(ValueError, match=r"expected \w+ of shape"):
        layer(torch.randn(2, 9, 8, device=DEVICE))
    assert not launches


def _fail_to_compile(launch, workspace):
    raise RuntimeError("ptxas fatal: no such chip")


FAULTS = {
    "ptxas fatal": ("assign", _fail_to_compile),
    "output differs": ("scale_descriptors", lambda _, workspace: workspace["descriptors"][:, :8].mul_(0.5)),
    "gradient of x differs": ("assign_backward", lambda _, workspace: workspace["d_x"][:, 64:].mul_(0.7)),
    "gradient of centroids differs": ("add_parameter_gradients", lambda _, w: w["d_centroids"][0].fill_(torch.nan)),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_kernel_gives_one_warning_and_the_right_result(cause, compiled, auto_takes_kernels, monkeypatch):
    (kernel, spoil), launch = FAULTS[cause], launching.Launch.__call__

    def faulty(self, workspace):
        launch(self, workspace)
        if self.kernel.__name__ == kernel:
            spoil(self, workspace)

    monkeypatch.setattr(launching.Launch, "__call__", faulty)
    torch.compiler.reset()
    layer = perturb(av.AttnVLAD(8, 3)).to(DEVICE)
    form = torch.compile(
        lambda layer, *inputs: layer(*inputs), fullgraph=True, backend="aot_eager", disable=not compiled
    )
    with pytest.warns(UserWarning, match=cause) as caught:  # noqa: PT031
        for x in (torch.randn(2, 70, 8, device=DEVICE), torch.randn(3, 70, 8, device=DEVICE)):
            assert_same(run(layer, "auto", x, form=form), run(layer, "reference", x), 1e-3)
    assert sum("attn_vlad" in str(warning.message) for warning in caught) == 1
    with pytest.raises(RuntimeError, match=cause):
        run(layer, "triton", x, form=form)


@pytest.mark.parametrize("name", ["netvlad", "attn-defaults", "attn-dot"])
def test_compile_keeps_the_kernels_for_any_size(name, launches, unchecked, auto_takes_kernels):
    torch.compiler.reset()
    layer = perturb(LAYERS[name](16, 4)).to(DEVICE)
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if name == "netvlad" else "aot_eager"
    )
    for index, shape in enumerate([(2, 16, 5, 3), (3, 16, 7, 11)]):
        x = torch.randn(shape, device=DEVICE, requires_grad=True)
        mask = None if name == "netvlad" else x[:, 0] > -1
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            y = compiled(x, mask)
        gradients = torch.autograd.grad(y[:, ::2].sum(), [x, *layer.parameters()])
        assert (launches["assign"], launches["assign_backward"]) == (1, 1)
        expected = layer(x, mask)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(gradients, torch.autograd.grad(expected[:, ::2].sum(), [x, *layer.parameters()]))


def test_export_func_and_double_backward_take_the_reference(launches, unchecked):
    layer = perturb(av.AttnVLAD(16, 4, backend="triton")).to(DEVICE)
    x = torch.randn(2, 16, 5, 3, device=DEVICE, requires_grad=True)

    def penalty_gradient():
        (slope,) = torch.autograd.grad(layer(x)[:, ::2].sum(), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), layer.centroids)[0]

    slope, found = penalty_gradient()
    assert (launches["assign"], launches["assign_backward"]) == (1, 0)
    y = layer(x)
    launches.clear()
    torch.testing.assert_close(torch.export.export(layer, (x,)).module()(x), y, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.func.grad(lambda v: layer(v)[:, ::2].sum())(x), slope, atol=1e-3, rtol=1e-3)
    layer.backend = "reference"
    torch.testing.assert_close(found, penalty_gradient()[1])
    assert not launches


def test_no_number_of_samples_or_positions_makes_more_than_a_few_variants():
    layouts = set()
    for positions in range(2, 3000, 7):
        for x in (torch.empty(3, 64, positions, device="meta"), torch.empty(3, positions, 64, device="meta").mT):
            layouts.add(variants.measure(x.bfloat16(), True, True)[0])
    assert len(layouts) == 5


@needs_gpu
def test_cuda_graphs_replay_the_kernels(launches):
    layer, x = av.AttnVLAD(64, 8).cuda(), torch.randn(4, 300, 64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        launches.clear()
        with torch.cuda.graph(graph):
            y = layer(x)
        x.normal_()
        graph.replay()
        assert launches["assign"] == 1
        torch.testing.assert_close(y, layer(x))
