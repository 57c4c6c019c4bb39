"""The CPU's kernels in the ways that PyTorch calls a layer: threads, hooks, compiling and giving way."""

import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import attn_vlad as av
from attn_vlad.ops.kernels.cpu import language, plan

from ..cases import assert_same, run
from .examples import layer_and_maps, threads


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
    script = "from tests.cpu_kernels.test_calls import *\n"
    script += "layer, x = layer_and_maps()\n"
    script += "with threads(6): assert_same(run(layer, 'auto', x[:2]), run(layer, 'reference', x[:2]), 1e-4)"
    root = Path(__file__).parents[2]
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
