"""The CPU's kernels against the reference, inside their tensors, and in the ways that PyTorch calls a layer."""

import ctypes
import math
import mmap
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import cosine_similarity
from torch.utils.checkpoint import checkpoint

import attn_vlad as av
from attn_vlad.ops.kernels import planner, support
from benchmarks.layers import baselines

from .cases import LAYERS, assert_same, cases, perturb, run
from .kernels.examples import clustered

if not support.SUITS_CPU:
    pytest.skip("the CPU's kernels are for Linux on x86-64", allow_module_level=True)

from llvmlite import ir

from attn_vlad.ops.kernels.cpu import copying, floats, language, plan, product
from attn_vlad.ops.kernels.cpu.matrices import Matrix

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# LLVM splits or joins vectors to suit this processor, so the code for either kind runs here.
PROCESSORS = [
    language.PROCESSOR._replace(lanes=8, registers=16, multiplies_bfloat16=False),
    language.PROCESSOR._replace(lanes=16, registers=32),
]
HAS_BFLOAT16 = "+avx512bf16" in language.PROCESSOR.features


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


def add_paired_products_in_float32(sums, left, right):
    """What `vdpbf16ps` does: each lane gains the product of its high halves, and then that of its low ones."""
    code, bits = language.builder(), ir.VectorType(ir.IntType(32), 16)

    def halves(pairs):
        pairs = code.bitcast(pairs.node, bits)
        high, low = code.and_(pairs, language.as_type(-65536, bits)), code.shl(pairs, language.as_type(16, bits))
        return [language.Value(code.bitcast(half, sums.node.type)) for half in (high, low)]

    for first, second in zip(halves(left), halves(right), strict=True):
        sums += first * second
    return sums


@pytest.fixture
def bfloat16_products(monkeypatch):
    """The kernels multiply in bfloat16, with stand-ins for the two instructions if this processor lacks them."""
    processor = PROCESSORS[1]._replace(multiplies_bfloat16=True)
    monkeypatch.setattr(language, "PROCESSOR", processor)
    if not HAS_BFLOAT16:
        monkeypatch.setattr(floats, "add_paired_products", add_paired_products_in_float32)
        monkeypatch.setattr(floats, "narrow_quickly", floats.narrow)
    sources, original = [], plan.Plan._run

    def record(self, kernel, *arguments):
        sources.append(kernel.function.source)
        original(self, kernel, *arguments)

    monkeypatch.setattr(plan.Plan, "_run", record)
    yield
    paired = [product._compiled(processor, vectors, True) for vectors in range(1, 5)]
    assert sources
    assert all(any(str(function.address) in source for function in paired) for source in sources)


@contextmanager
def threads(count):
    """Even a small call takes that many."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with mock.patch.object(plan, "MIN_WORK", 1), mock.patch.object(planner, "_routes", {}):
            yield
    finally:
        torch.set_num_threads(before)


def fenced(shape, dtype, strides=None):
    """A tensor full of NaN that ends at a page which nothing may touch, and starts after more NaN."""
    strides = strides or torch.empty(shape, device="meta").stride()
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    room = (count * dtype.itemsize // mmap.PAGESIZE + 2) * mmap.PAGESIZE
    everything = torch.frombuffer(mmap.mmap(-1, room + mmap.PAGESIZE), dtype=torch.uint8)[:room].fill_(255)
    assert ctypes.CDLL(None).mprotect(ctypes.c_size_t(everything.data_ptr() + room), mmap.PAGESIZE, 0) == 0
    return everything.view(dtype)[-count:].as_strided(shape, strides)


def fenced_copy(tensor):
    return None if tensor is None else fenced(tensor.shape, tensor.dtype, tensor.stride()).copy_(tensor)


def fenced_buffers():
    return mock.patch.multiple(plan, allocate=fenced, scratch=lambda size: fenced((size,), torch.float32))


def layer_and_maps():
    """The same variant each time, which then compiles once."""
    return perturb(av.AttnVLAD(20, 3, non_local_dim=5)), torch.randn(3, 20, 13, 9)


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


@pytest.mark.usefixtures("bfloat16_products")
@pytest.mark.parametrize(("count", "positions"), [(1, 251), (5, 35), (2, 1)])
@pytest.mark.parametrize("first", [True, False], ids=["map", "tokens"])
def test_bfloat16_with_every_option_at_odd_sizes(first, count, positions):
    layer = perturb(av.AttnVLAD(41, 17, num_ghosts=2, non_local_dim=9))
    x, weights = 1 + torch.randn(2, positions, 41).bfloat16(), torch.rand(2, positions).bfloat16()
    mask = weights > 0.2
    x[:, 1:2], x[~mask] = 0, math.nan
    inputs = [x.mT.contiguous()[..., None], mask[..., None], weights[..., None]] if first else [x, mask, weights]
    with threads(count), fenced_buffers():
        found = run(layer, "auto", *map(fenced_copy, inputs))
        assert_same(run(layer, "auto", *inputs), found, 0)
    assert_same(found, run(layer, "reference", *inputs, dtype=torch.float64), 5e-2, floor=1)


@pytest.mark.usefixtures("bfloat16_products")
@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_bfloat16_tokens_are_used_where_they_lie_and_left_alone(dtype):
    layer = perturb(av.NetVLAD(32, 5)).to(dtype)
    x = fenced_copy(torch.randn(2, 132, 35).bfloat16()[:, 1:, 3:])  # An odd start and stride.
    before = x.clone()
    with fenced_buffers():
        found = run(layer, "auto", x)
    # The floor is for the bias, whose gradient nearly cancels.
    assert_same(found, run(layer, "reference", x, dtype=torch.float64), 1e-2, floor=0.5)
    assert torch.equal(x, before)


@pytest.mark.usefixtures("bfloat16_products")
@pytest.mark.parametrize("name", ["netvlad", "attn-defaults"])
def test_bfloat16_products_keep_the_precision_of_tight_clusters(name):
    """The assignment's weights are long there, and each residual is a small difference of large sums."""
    fitted, x = clustered(6, 128, 256, spread=0.1).cpu().split([4, 2])
    layer, x = perturb(LAYERS[name](256, 64).init_from_data(fitted), 1e-3), x.bfloat16()
    found, expected = run(layer, "auto", x), run(layer, "reference", x, dtype=torch.float64)
    assert cosine_similarity(found["output"].double(), expected["output"]).min() >= 0.9995
    assert (found["output"] - expected["output"]).norm() <= 2**-8 * expected["output"].norm()
    assert_same(found, expected, 6e-2, floor=0.5)
    layer.assign.weight.data = layer.assign.weight.bfloat16().float()
    rounded = run(layer, "reference", x, dtype=torch.float64)["output"]
    assert cosine_similarity(rounded, expected["output"]).min() < 0.9995, "this input would not show the rounding"


@pytest.mark.usefixtures("bfloat16_products")
def test_bfloat16_gradients_on_real_features_are_as_good_as_the_eager_snippets(real_features):
    layer, x = av.NetVLAD(real_features.shape[1], 32).init_from_data(real_features[2:]), real_features[:2].bfloat16()
    found, exact = run(layer, "auto", x), run(layer, "reference", x, dtype=torch.float64)
    eager = run(layer, "auto", x, form=torch.autocast("cpu")(lambda layer, x, *_: baselines.matmul(layer, x)))
    for name, value in exact.items():
        assert (found[name] - value).norm() <= max(0.005 * value.norm(), 2 * (eager[name] - value).norm()), name


def test_many_equal_positions_are_not_rounded_away():
    """As in a plain sky. Their roundings all go one way, and the residual is a small difference of large sums."""
    torch.manual_seed(1)
    x = 1 + 0.3 * torch.randn(1, 20_000, 20)
    layer = av.NetVLAD(20, 3).init_from_data(x[:, :500])
    x[:, 500:] = x[:, :1]
    exact = run(layer, "reference", x, dtype=torch.float64)
    with threads(1):
        assert (layer(x) - exact["output"]).norm() < 5e-4


def run_once(body):
    language.Function(body, 0).run()


def as_matrix(tensor):
    if tensor.stride(1) != 1:
        return as_matrix(tensor.T).T
    return Matrix(tensor.data_ptr(), *tensor.shape, tensor.stride(0), tensor.dtype)


@settings(max_examples=settings().max_examples // 2)
@given(
    sizes=st.tuples(st.integers(1, 20), st.sampled_from([1, 7, 64, 65, 257, 600]), st.integers(1, 7)),
    add=st.booleans(),
    transposed=st.booleans(),
    processor=st.sampled_from(PROCESSORS),
)
def test_product(sizes, add, transposed, processor):
    rows, depth, columns = sizes[0], sizes[1], sizes[2] * processor.lanes
    left = fenced_copy(torch.randn(depth, rows).T if transposed else torch.randn(rows, depth))
    right, result = fenced_copy(torch.randn(depth, columns)), fenced_copy(torch.randn(rows, columns))
    expected = left @ right + result if add else left @ right
    with mock.patch.object(language, "PROCESSOR", processor):
        run_once(lambda: product.multiply(as_matrix(result), as_matrix(left), as_matrix(right), add))
    torch.testing.assert_close(result, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_copies_round_as_torch_does(dtype, transposed):
    bits = torch.randint(-(2**31), 2**31, (101, 35), dtype=torch.int32)
    bits[::2] = bits[::2] & ~0xFFFF | 0x8000  # Ties in bfloat16.
    wide = bits.view(torch.float32)
    wide[0, :4] = torch.tensor([math.inf, -math.inf, math.nan, 3.4e38])
    bits[1, 0] = -1  # A NaN that rounding would carry over into zero.
    narrow, back = fenced(wide.shape, dtype, (1, 101) if transposed else None), fenced(wide.shape, torch.float32)
    run_once(lambda: copying.copy(as_matrix(narrow), as_matrix(wide)))
    run_once(lambda: copying.copy(as_matrix(back), as_matrix(narrow)))
    torch.testing.assert_close(back, wide.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("ours", "exact", "last"), [(floats.exp_of_negative, torch.exp, 0), (floats.sigmoid, torch.sigmoid, 200)]
)
def test_exponentials_are_within_two_roundings(ours, exact, last):
    values = torch.linspace(-100, last, 2**14)[None]
    values[0, :2] = torch.tensor([-math.inf, math.nan])
    expected = exact(values.double())
    run_once(lambda: as_matrix(values).__setitem__(..., as_matrix(values).map(ours)))
    torch.testing.assert_close(values.double(), expected, atol=2e-28, rtol=2.4e-7, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "processor", "instruction", "register"),
    [("haswell", 0, "vfmadd", "ymm"), ("skylake-avx512", 1, "vfmadd", "zmm"), ("znver4", 1, "vdpbf16ps", "zmm")],
)
def test_the_product_keeps_its_sums_in_registers(name, processor, instruction, register, monkeypatch):
    target = PROCESSORS[processor]._replace(name=name, features="")
    monkeypatch.setattr(language, "PROCESSOR", target)
    function = product._compiled(target, target.registers // 8, instruction == "vdpbf16ps")
    module, machine = language.optimise(function.source, target)
    assembly = machine.emit_assembly(module)
    loop = max(assembly.split(".LBB"), key=lambda block: block.count(instruction))
    assert len(re.findall(rf"{instruction}.*%{register}", loop)) == 6 * target.registers // 8
    assert not re.search(rf"%{register}.*\(%r[sb]p\)|\(%rsp\).*%{register}", loop)


def test_nan_spoils_its_own_sample_alone():
    layer, x = layer_and_maps()
    x[1, 7, 3, 2] = math.nan
    assert layer(x).isnan().float().mean(1).tolist() == [0, 1, 0]


def test_calls_repeat_bit_for_bit_also_from_several_threads(passes):
    layer, x = layer_and_maps()
    with threads(2), ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(lambda _: run(layer, "auto", x), range(9))
    for other in others:
        assert_same(other, first, 0)
    assert passes["backward"] == 9


def test_a_call_leaves_nothing_in_the_scratch_memory_that_spoils_the_next():
    layer, x = layer_and_maps()
    expected = run(layer, "auto", x)
    plan.scratch(1).fill_(math.nan)
    assert_same(run(layer, "auto", x), expected, 0)


def test_fewer_threads_than_were_asked_for():
    script = "from tests.test_cpu_kernels import *\n"
    script += "layer, x = layer_and_maps()\n"
    script += "with threads(6): assert_same(run(layer, 'auto', x[:2]), run(layer, 'reference', x[:2]), 1e-4)"
    root = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", script], cwd=root, env=os.environ | {"OMP_THREAD_LIMIT": "2"}, check=True)


@given(samples=st.integers(1, 300), positions=st.integers(1, 5000), workers=st.integers(1, 128))
def test_no_member_of_a_team_is_left_without_positions(samples, positions, workers):
    size = plan.choose_team_size(samples, positions, workers)
    assert 1 <= size <= min(positions, workers)
    assert size == 1 or samples % workers


@pytest.mark.parametrize("trained", ["centroids", "spatial.score.bias", "branches.0.projection"])
def test_one_parameter_trains_alone(trained, passes):
    layer, x = layer_and_maps()
    layer.requires_grad_(False).get_parameter(trained).requires_grad_()
    assert_same(run(layer, "auto", x, x_grad=False), run(layer, "reference", x, x_grad=False), 1e-4)
    assert passes["backward"] == 1


@pytest.mark.parametrize(
    "loss",
    [torch.sum, lambda y: y.sgn(), lambda y: y.mul_(3).T.contiguous().square()],
    ids=["expanded", "without memory", "transposed, after overwriting the output"],
)
def test_any_upstream_gradient(loss, passes):
    layer, x = layer_and_maps()

    def gradient(backend):
        layer.backend = backend
        return torch.autograd.grad(loss(layer(x.requires_grad_())[:, :]).sum(), x)

    torch.testing.assert_close(gradient("auto"), gradient("reference"), atol=1e-4, rtol=1e-3)
    assert passes["backward"] == 1


def test_an_upstream_gradient_that_a_collective_wraps_is_not_taken_for_zeros():
    layer, x = layer_and_maps()
    upstream = torch.randn(len(x), layer.out_features)
    found = torch.autograd.grad(layer(x), layer.centroids, AsyncCollectiveTensor(upstream))
    torch.testing.assert_close(found, torch.autograd.grad(layer(x), layer.centroids, upstream))


def test_tensors_that_shrink_between_the_passes_are_refused():
    layer, x = layer_and_maps()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.bfloat16(), lambda t: t):
        hooked = layer(x)
    converted = layer(x)
    layer.bfloat16()
    for descriptors in (hooked, converted):
        with pytest.raises(RuntimeError, match="keep their dtype"):
            descriptors.sum().backward()


def test_an_assignment_with_fewer_rows_than_clusters_is_refused():
    layer, x = layer_and_maps()
    layer.assign = torch.nn.Linear(20, 2)
    with pytest.raises(ValueError, match="each of 3 clusters, got 2"):
        layer(x)


def test_checkpoints_and_hooks_that_change_the_memory_order(passes):
    layer, x = layer_and_maps()
    expected = run(layer, "reference", x)
    assert_same(run(layer, "auto", x, form=lambda *call: checkpoint(*call, use_reentrant=False)), expected, 1e-4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.movedim(0, -1).contiguous(), lambda t: t.movedim(-1, 0)):
        assert_same(run(layer, "auto", x), expected, 1e-4)
    assert passes["backward"] == 2


def test_compile_keeps_the_kernels_for_any_size(passes):
    torch.compiler.reset()
    layer, x = layer_and_maps()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="inductor")
    for index, maps in enumerate([x.requires_grad_(), torch.randn(5, 20, 7, 11, requires_grad=True)]):
        passes.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = torch.autograd.grad(compiled(maps)[:, ::2].sum(), [maps, *layer.parameters()])
        assert passes == {"forward": 1, "backward": 1}
        torch.testing.assert_close(found, torch.autograd.grad(layer(maps)[:, ::2].sum(), [maps, *layer.parameters()]))


def test_compile_takes_tied_weights(passes):
    torch.compiler.reset()
    layer, x = layer_and_maps()
    layer.centroids = layer.assign.weight
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    found, expected = (torch.autograd.grad(call(x)[:, ::2].sum(), layer.centroids) for call in (compiled, layer))
    torch.testing.assert_close(found, expected)
    assert passes["backward"] == 2


def test_a_traced_graph_holds_the_layer(passes):
    layer, x = layer_and_maps()
    with torch.no_grad():
        graph = make_fx(layer)(torch.randn_like(x))
        assert not passes
        torch.testing.assert_close(graph(x), layer(x))


def test_a_freed_weight_is_refused():
    layer, x = layer_and_maps()
    layer.centroids.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        layer(x)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"attention": "both"}, torch.float32),
        ({"non_local": "softmax"}, torch.float32),
        ({"spatial_target": "descriptor"}, torch.float32),
        ({"backend": "torch"}, torch.float32),
        ({}, torch.float64),
    ],
    ids=str,
)
def test_other_calls_take_pytorch(options, dtype, passes, fused_calls):
    av.AttnVLAD(8, 2, **options)(torch.randn(2, 5, 8, dtype=dtype))
    assert (passes.total(), fused_calls["aggregate"]) == (0, 1)


def test_a_system_that_forbids_new_code_gives_one_warning_and_the_right_result(passes, monkeypatch):
    monkeypatch.setattr(language.binding, "check_jit_execution", mock.Mock(side_effect=OSError("execmem denied")))
    layer, x = av.NetVLAD(23, 11, eps=0.123), torch.randn(2, 5, 23)
    with pytest.warns(UserWarning, match="execmem denied") as caught:
        found = run(layer, "auto", x)
    assert_same(found, run(layer, "reference", x), 1e-4)
    assert (len(caught), passes.total()) == (1, 0)
