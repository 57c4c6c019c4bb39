"""The CPU's kernels where they multiply in bfloat16."""

import math

import pytest
import torch
from llvmlite import ir
from torch.nn.functional import cosine_similarity

import attn_vlad as av
from attn_vlad.ops.kernels.cpu import floats, language, plan, product
from benchmarks.layers import baselines

from ..cases import LAYERS, assert_same, perturb, run
from ..kernels.examples import clustered
from .examples import DTYPES, PROCESSORS, fenced_buffers, fenced_copy, threads

HAS_BFLOAT16 = "+avx512bf16" in language.PROCESSOR.features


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
