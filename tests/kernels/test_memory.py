"""Where the kernels read and write: layouts without a copy, far offsets, and nothing outside their tensors."""

import math
from unittest import mock

import pytest
import torch

import attn_vlad as av
from attn_vlad.ops.kernels.gpu import launching, plan

from ..cases import LAYERS, assert_same, perturb, run
from .examples import DEVICE, numpy_warnings, processors

pytestmark = [numpy_warnings, pytest.mark.usefixtures("unchecked")]


class GuardBands:
    """Puts each tensor in the middle of a larger one. A stray read brings in NaN, and a stray write leaves a mark."""

    WIDTH = 1 << 16

    def __init__(self):
        self.bands = []

    def empty(self, shape, dtype, device):
        return self.empty_strided(shape, torch.empty(shape, device="meta").stride(), dtype, device)

    def empty_strided(self, shape, strides, dtype, device):
        whole = torch.full((math.prod(shape) + 2 * self.WIDTH,), torch.nan, device=device).to(dtype)
        self.bands += [whole[: self.WIDTH], whole[-self.WIDTH :]]
        return whole.as_strided(shape, strides, self.WIDTH)

    def around(self, tensor):
        return self.empty_strided(tensor.shape, tensor.stride(), tensor.dtype, tensor.device).copy_(tensor)

    def are_intact(self):
        return all((band if band.dtype == torch.bool else band.isnan()).all() for band in self.bands)


@pytest.mark.parametrize(
    ("name", "shape", "first", "dtype", "count"),
    [
        ("netvlad", (3, 67, 33, 5), True, torch.bfloat16, 1),
        ("ghost", (1, 131, 70, 16), False, torch.float16, 64),
        ("action", (2, 1, 129, 17), False, torch.float32, 1),
        ("attn-defaults", (2, 130, 65, 8), True, torch.bfloat16, 64),
        ("attn-dot", (2, 65, 17, 67), False, torch.float32, 1),
        ("attn-covariance", (3, 63, 130, 16), True, torch.float16, 1),
    ],
)
def test_ragged_sizes_stay_inside_guard_bands(name, shape, first, dtype, count, launches):
    samples, positions, dim, clusters = shape
    layer = perturb(LAYERS[name](dim, clusters), 0.05).to(DEVICE)
    x, weights = torch.rand(samples, positions, dim).to(DEVICE, dtype), torch.rand(samples, positions).to(DEVICE)
    x = x.mT.contiguous()[..., None] if first else x
    weights = weights[..., None] if first else weights
    mask, guards = weights > 0.1, GuardBands()
    with processors(count):
        plain = run(layer, "triton", x, mask, weights)
        with (
            mock.patch.object(plan, "torch", mock.Mock(wraps=torch, float32=torch.float32)) as allocator,
            mock.patch.object(plan, "aligned", lambda tensor: guards.around(tensor.contiguous())),
        ):
            allocator.empty, allocator.empty_strided = guards.empty, guards.empty_strided
            guarded = run(layer, "triton", guards.around(x), mask, weights)
    assert len(guards.bands) > 50
    assert guards.are_intact()
    assert all(value.isfinite().all() for value in guarded.values())
    assert_same(guarded, plain, 0)
    assert launches["assign_backward"] == 2


LAYOUTS = {
    "map": lambda: torch.randn(2, 16, 5, 3),
    "channels_last": lambda: torch.randn(2, 5, 3, 16).permute(0, 3, 1, 2),
    "clip": lambda: torch.randn(2, 16, 2, 3, 4),
    "channels_last_3d": lambda: torch.randn(2, 2, 3, 4, 16).movedim(-1, 1),
    "tokens": lambda: torch.randn(2, 9, 16),
    "tokens without the first": lambda: torch.randn(2, 9, 16),
    "a third of the channels": lambda: torch.randn(2, 9, 48),
    "an odd offset": lambda: torch.randn(2 * 9 * 16 + 1),
    "one sample, repeated": lambda: torch.randn(1, 9, 16),
}
VIEWS = {
    "tokens without the first": lambda x: x[:, 1:],
    "a third of the channels": lambda x: x[..., 32:],
    "an odd offset": lambda x: x[1:].view(2, 9, 16),
    "one sample, repeated": lambda x: x.expand(3, 9, 16),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_are_read_where_they_lie(name, monkeypatch):
    x = VIEWS.get(name, lambda x: x)(LAYOUTS[name]().to(DEVICE))
    layer, addresses, launch = av.NetVLAD(16, 4).to(DEVICE), set(), launching.Launch.__call__

    def record(self, workspace):
        addresses.add(workspace["x"].data_ptr())
        launch(self, workspace)

    monkeypatch.setattr(launching.Launch, "__call__", record)
    assert_same(run(layer, "triton", x), run(layer, "reference", x), 1e-4)
    assert addresses == {x.data_ptr()}


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("far_axis", ["samples", "rows"])
def test_offsets_beyond_2_to_the_31(first, far_axis, launches):
    """A small view whose strides reach that far. On a CPU the untouched pages cost nothing."""
    torch.use_deterministic_algorithms(False)
    storage = torch.empty(2**31 + 2**29, dtype=torch.bfloat16, device=DEVICE)
    sample, outer = (2**30 + 8, 16) if far_axis == "samples" else (16, 2**27 + 2**24)
    x = storage.as_strided((3, 16, 16), (sample, 1, outer) if first else (sample, outer, 1)).normal_()
    layer = av.NetVLAD(16, 4).to(DEVICE)
    assert_same(run(layer, "triton", x), run(layer, "reference", x.contiguous(), dtype=torch.float64), 5e-2)
    assert launches["assign_backward"] == 1


@pytest.mark.parametrize("shape", [(2, 9, 16), (2, 16, 3, 3)])
def test_saved_tensors_may_come_back_in_another_order_and_place(shape, launches):
    def moved(tensor):
        flipped = tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape[::-1])
        return flipped.permute(*reversed(range(tensor.ndim))).copy_(tensor)

    layer, x = av.AttnVLAD(16, 4).to(DEVICE), torch.randn(shape, device=DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(moved, lambda tensor: tensor):
        assert_same(run(layer, "triton", x), run(layer, "reference", x), 1e-3)
    assert launches["assign_backward"] == 1


def test_the_output_may_be_overwritten_and_the_backward_pass_repeated(launches):
    layer = perturb(av.AttnVLAD(6, 3, backend="triton")).to(DEVICE)
    x = torch.randn(2, 5, 6, device=DEVICE, requires_grad=True)
    upstream = torch.randn(2, layer.out_features, device=DEVICE)
    kept, expected = upstream.clone(), torch.autograd.grad(layer(x), x, upstream)[0]
    y = layer(x).mul_(2)  # As an in-place dropout would.
    for _ in range(2):
        assert torch.equal(torch.autograd.grad(y, x, upstream, retain_graph=True)[0], 2 * expected)
    assert torch.equal(upstream, kept)
    assert launches["assign_backward"] == 3
