"""The PyTorch path as a GPU runs it, with 16-bit products. Without a GPU, `bmm`'s float32 result is a stand-in."""

import pytest
import torch
from torch.nn.functional import cosine_similarity
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attn_vlad.ops import narrow

from .cases import LAYERS, assert_same, perturb, run
from .kernels.examples import DEVICE, GPU, clustered

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The operands' dtypes in each product that gave float32."""
    dtypes, bmm = [], torch.bmm

    def widening_bmm(left, right, out_dtype=None, out=None):
        if out_dtype is None:
            return bmm(left, right, out=out)
        dtypes.append({left.dtype, right.dtype})
        if left.is_cuda:
            return bmm(left, right, out_dtype=out_dtype, out=out)
        if left.is_meta:
            result = left.new_empty(*left.shape[:2], right.shape[2], dtype=out_dtype)
        else:
            result = bmm(left.float(), right.float())
        return result if out is None else out.copy_(result)

    monkeypatch.setattr(torch, "bmm", widening_bmm)
    if not GPU:
        monkeypatch.setattr(narrow, "can_multiply", lambda x: x.element_size() == 2)
    return dtypes


@DTYPES
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("name", ["netvlad", "ghost", "action", "attn-defaults"])
def test_outputs_and_gradients_with_nearly_empty_clusters(name, first, dtype, products):
    x = clustered(3, 150, 96)
    layer = LAYERS[name](96, 24).to(DEVICE).init_from_data(torch.cat([x, x + 5 * torch.randn_like(x)], 1), sharpness=2)
    weights = torch.rand(3, 150).to(DEVICE, dtype)
    mask = weights > 0.1
    x[~mask] = torch.nan
    inputs = (x.mT.contiguous()[..., None], mask[..., None], weights[..., None]) if first else (x, mask, weights)
    inputs = (inputs[0].to(dtype), *inputs[1:])
    found, expected = run(perturb(layer, 0.01), "torch", *inputs), run(layer, "reference", *inputs, dtype=torch.float64)
    assert cosine_similarity(found["output"].double(), expected["output"]).min() > 0.999
    assert_same(found, expected, {torch.bfloat16: 6e-2, torch.float16: 1e-2}[dtype], floor=0.5)
    assert products == [{dtype}] * 6


@DTYPES
def test_float32_weights_keep_their_precision_at_a_large_alpha(dtype, products):
    fitted, x = clustered(6, 128, 256, spread=0.1).split([4, 2])
    layer = LAYERS["netvlad"](256, 64).to(DEVICE).init_from_data(fitted)
    found, expected = (run(layer, "torch", x.to(dtype), dtype=wide)["output"] for wide in (None, torch.float64))
    assert cosine_similarity(found.double(), expected).min() >= 0.9995
    assert products


def test_degenerate_samples_stay_finite_in_float16(products):
    x, mask = torch.randn(4, 6, 8, device=DEVICE), torch.ones(4, 6, dtype=torch.bool, device=DEVICE)
    x[0], x[1, :3], x[2], mask[2] = 0, 0, torch.nan, False
    x[3] *= 2e4
    found = run(LAYERS["attn-defaults"](8, 16, alpha=300).to(DEVICE), "torch", x, mask, dtype=torch.float16)
    assert all(value.isfinite().all() for value in found.values())
    assert products


@DTYPES
@pytest.mark.parametrize("shape", [(2, 0, 8), (0, 3, 8)])
def test_an_empty_input_gives_zeros(shape, dtype):
    assert not run(LAYERS["attn-defaults"](8, 2).to(DEVICE), "torch", torch.empty(shape).to(DEVICE, dtype))[
        "output"
    ].any()


@DTYPES
def test_no_tensor_is_larger_than_x(dtype, monkeypatch):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            sizes.extend(leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if torch.is_tensor(leaf))
            return result

    monkeypatch.setattr(narrow, "can_multiply", lambda x: True)
    layer = LAYERS["netvlad"](512, 32, backend="torch").to("meta")
    x = torch.empty(4, 512, 30, 40, dtype=dtype, device="meta", requires_grad=True)
    with Sizes():
        layer(x).sum().backward()
    assert max(sizes) == x.nbytes
