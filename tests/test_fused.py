"""The fused backend against the reference, and the reference against explicit loops."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.func import functional_call
from torch.profiler import ProfilerActivity, profile

import attn_vlad as av
from attn_vlad.layers.inputs import flatten
from attn_vlad.ops import pieces, products

from .cases import LAYERS, assert_same, cases, perturb, run


@given(case=cases(), piece=st.sampled_from([10, 200, 10**6]), x_grad=st.booleans())
def test_fused_equals_reference_in_outputs_and_gradients(case, piece, x_grad, fused_calls):
    layer, *inputs = case.build()
    fused_calls.clear()
    expected = run(layer, "reference", *inputs, x_grad=x_grad)
    assert not fused_calls
    with mock.patch.object(pieces, "CPU_PIECE", piece):
        assert_same(run(layer, "torch", *inputs, x_grad=x_grad), expected, 1e-7)
    assert len(fused_calls) == 4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(case=cases().filter(lambda case: case.samples), piece=st.sampled_from([10, 10**6]))
def test_onednn_products_equal_reference(case, piece):
    case.options |= {"eps": 0.5, "normalize_input": True}
    layer, *inputs = case.build(torch.float32)
    with (
        mock.patch.multiple(products, ONEDNN_IS_FASTER=True, ONEDNN_MIN_WORK=1),
        mock.patch.object(products, "_linear", wraps=products._linear) as linear,
        mock.patch.object(pieces, "CPU_PIECE", piece),
    ):
        assert_same(run(layer, "torch", *inputs), run(layer, "reference", *inputs, dtype=torch.float64), 1e-3, floor=1)
    assert linear.called


def _l2(v, eps=1e-12):
    return v / max(v.norm(), eps)


def _loop(layer, x, weights):
    """One sample x [N,D], position by position, with the residuals and the [N,N] matrix built in full."""
    clusters, count = layer.num_clusters, len(x)
    if count == 0:
        return x.new_zeros(layer.out_features)
    if layer.channel is not None:
        x = x * 2 * layer.channel.excite(layer.channel.squeeze(x.mean(0)).relu()).sigmoid()
    rows = x.new_zeros(clusters, layer.dim)
    descriptors, assignments, scaled = [], [], []
    for n in range(count):
        descriptor = _l2(x[n]) if layer.normalize_input else x[n]
        gate = 1 if layer.spatial is None else 2 * layer.spatial.score(descriptor).sigmoid()
        scaled.append(x[n] * gate * weights[n])
        if layer.spatial_target == "descriptor":
            descriptor, gate = descriptor * gate, 1
        shares = weights[n] * gate * layer.assign(descriptor).softmax(0)[:clusters]
        for k in range(clusters):
            rows[k] += shares[k] * (descriptor - layer.centroids[k])
        descriptors.append(descriptor)
        assignments.append(shares)
    parts = [_l2(torch.cat([_l2(row, layer.eps) for row in rows]))]
    for branch in layer.branches:
        if branch.affinity == "covariance":
            root = _l2(sum(torch.outer(branch.projection @ v, branch.projection @ v) for v in scaled))
            inverse = identity = torch.eye(len(root), dtype=x.dtype)
            for _ in range(2):
                step = (3 * identity - inverse @ root) / 2
                root, inverse = root @ step, step @ inverse
        else:
            theta, phi = (torch.stack(descriptors) @ half.T for half in branch.projection.chunk(2))
            affinity = theta @ phi.T if branch.affinity == "dot" else (10 * theta @ phi.T).softmax(1)
            z = _l2(torch.stack(assignments).T @ affinity @ torch.stack(assignments))
            root = z / (z**2 + 1e-8) ** 0.25
        parts.append(layer.non_local_weight[branch.affinity] * _l2(root.flatten()))
    return _l2(torch.cat(parts))


@given(case=cases(max_side=3).filter(lambda case: case.samples))
@torch.no_grad()
def test_reference_equals_a_float64_loop(case):
    layer, x, mask, weights = case.build()
    layer.backend = "reference"
    flat = flatten(x, layer.dim, layer.layout, mask, weights)
    keep = torch.ones(flat.x.shape[:2], dtype=torch.bool) if mask is None else flat.mask
    factors = keep.double() if weights is None else flat.weights
    expected = torch.stack([_loop(layer, s[m], w[m]) for s, m, w in zip(flat.x, keep, factors, strict=True)])
    torch.testing.assert_close(layer(x, mask, weights), expected, atol=1e-8, rtol=0)


@given(case=cases().filter(lambda case: case.samples))
@torch.no_grad()
def test_order_of_positions_and_masked_padding_change_nothing(case):
    layer, x, mask, weights = case.build()
    flat = flatten(x, layer.dim, layer.layout, mask, weights)
    tokens = copy.deepcopy(layer)
    tokens.layout = "channels_last"
    for sample, together in enumerate(layer(x, mask, weights)):
        order = torch.randperm(flat.x.shape[1])
        order = order if mask is None else order[flat.mask[sample, order]]
        alone = tokens(
            flat.x[None, sample, order], weights=None if weights is None else flat.weights[None, sample, order]
        )
        torch.testing.assert_close(alone[0], together, atol=1e-8, rtol=0)


@pytest.mark.parametrize("name", LAYERS)
def test_gradcheck_and_gradgradcheck(name, fused_calls):
    layer = perturb(LAYERS[name](4, 2)).double()
    names = [name for name, _ in layer.named_parameters()]
    mask = torch.tensor([[True, True, False], [True, True, True]])

    def function(x, weights, *parameters):
        return functional_call(layer, dict(zip(names, parameters, strict=True)), (x, mask, weights))

    inputs = [torch.randn(2, 3, 4).double().requires_grad_(), torch.rand(2, 3).double().requires_grad_()]
    inputs += layer.parameters()
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert fused_calls["aggregate_backward"]
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("masked", [False, True])
def test_no_tensor_grows_with_positions_times_anything_large(name, masked):
    """Neither the [B,K,D,N] residuals nor the [N,N] matrix exists, forward or backward."""
    layer = LAYERS[name](256, 32)
    x = torch.randn(2, 256, 40, 40, requires_grad=True)
    mask = torch.rand(2, 40, 40) > 0.1 if masked else None
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        layer(x, mask).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profiled.events()) <= 2 * x.nbytes


def test_backward_leaves_its_saved_tensors_and_the_upstream_gradient_intact():
    layer, x = perturb(av.AttnVLAD(6, 3, non_local=["dot", "covariance"])), torch.randn(2, 5, 6, requires_grad=True)
    y = layer(x)
    upstream = torch.randn_like(y)
    kept = upstream.clone()
    y.mul_(1)  # As an in-place dropout would.
    first, second = (torch.autograd.grad(y, x, upstream, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(upstream, kept)
