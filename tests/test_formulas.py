"""SALAD, BoQ, SuperVLAD, NeXtVLAD, covariance pooling and burstiness. tests/test_pools.py has their contract."""

import copy
import sys

import pytest
import torch
from torch.export import Dim, export

import attn_vlad as av
from attn_vlad.layers import positionwise
from attn_vlad.ops import kernels, neighbours, products
from benchmarks.timing import peak_bytes

from . import formulas
from .cases import count_calls, perturb

DIM = 8
SALAD = {"cluster_dim": 5, "token_dim": 6, "hidden_dim": 7}
POOLS = {
    "salad": (av.SALAD, {"num_clusters": 3} | SALAD, formulas.salad),
    "salad, more clusters than positions": (av.SALAD, {"num_clusters": 14, "iterations": 2} | SALAD, formulas.salad),
    "boq": (av.BoQ, {"width": 128, "num_queries": 2, "num_rows": 3}, formulas.boq),
    "super_vlad": (av.SuperVLAD, {}, formulas.vlad),
    "burstiness": (av.GhostVLAD, {"num_clusters": 3, "burstiness": True}, formulas.vlad),
    "next_vlad": (av.NeXtVLAD, {"num_clusters": 3, "groups": 4}, formulas.next_vlad),
    "covariance": (av.CovariancePool, {}, formulas.covariance),
    "covariance, one step": (av.CovariancePool, {"iterations": 1}, formulas.covariance),
    "covariance, reduced": (av.CovariancePool, {"max_dim": 7, "iterations": 5}, formulas.covariance),
}


def build(name, **more):
    kind, options, _ = POOLS[name]
    pool = perturb(kind(DIM, layout="channels_last", **options | more), 0.1)
    for key, buffer in pool.named_buffers():
        if "running" in key:
            buffer.uniform_(0.5, 1.5)
    return pool.eval()


def bursty(*shape, dtype=torch.float64):
    """Close enough to each other that their likeness is neither 0 nor 1."""
    return (0.6 * torch.randn(*shape, DIM, dtype=dtype) + 1).requires_grad_()


def same_with_gradients(found, expected, inputs, tolerance=1e-9):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    upstream = torch.randn_like(found)
    gradients = (torch.autograd.grad(y, inputs, upstream) for y in (found, expected))
    torch.testing.assert_close(*gradients, atol=100 * tolerance, rtol=100 * tolerance)


@pytest.fixture(autouse=True)
def _several_strips_and_pieces(monkeypatch):
    monkeypatch.setattr(neighbours, "CPU_STRIP", 5)
    monkeypatch.setattr(neighbours, "CPU_PIECE", 1)


# The sizes lie on both sides of where covariance pooling and NeXtVLAD change the order of their products.
@pytest.mark.parametrize(("grid", "masked"), [((2, 3), False), ((3, 4), False), ((2, 3), True), ((3, 4), True)])
@pytest.mark.parametrize("name", POOLS)
def test_values_and_gradients_equal_the_formulas(name, grid, masked, monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", masked)
    pool, x, used = build(name).double(), bursty(2, *grid), torch.ones(2, *grid, dtype=torch.bool)
    if masked:
        used[0, 0, 1] = used[1, 1, :2] = False
    expected = torch.stack([POOLS[name][2](pool, *sample) for sample in zip(x, used, strict=True)])
    found = pool(torch.where(used[..., None], x, torch.nan), used if masked else None)
    same_with_gradients(found, expected, [x, *pool.parameters()])


@pytest.mark.parametrize("name", POOLS)
def test_maps_tokens_autocast_and_an_empty_batch(name):
    pool, x = build(name), bursty(2, 1, 9, dtype=torch.float32)
    expected, pool.layout = pool(x), "auto"
    torch.testing.assert_close(pool(x.permute(0, 3, 1, 2).contiguous()), expected)
    torch.testing.assert_close(pool(x[:, 0]), expected)
    assert pool(x[:0, 0]).shape == (0, pool.out_features)
    with torch.autocast("cpu", torch.bfloat16):
        for dtype in (torch.float32, torch.bfloat16):
            y = pool(x[:, 0].to(dtype))
            assert y.dtype == dtype
            assert torch.cosine_similarity(y.float(), expected).min() > 0.99
            y.sum().backward()


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux")
@pytest.mark.parametrize("name", ["salad", "super_vlad", "burstiness", "next_vlad"])
def test_the_kernels_take_the_sums(name, monkeypatch):
    results, original = [], kernels.pool
    monkeypatch.setattr(kernels, "pool", lambda *a, **k: results.append(original(*a, **k)) or results[-1])
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        from .kernels import interpreter

        interpreter.mend(monkeypatch)
    pool, x = build(name, backend="triton").to(device), bursty(2, 12, dtype=torch.float32).to(device)
    mask = torch.rand(2, 12, device=device) > 0.2
    found, pool.backend = pool(x, mask), "reference"
    assert [result is not None for result in results] == [True]
    same_with_gradients(found, pool(x, mask), [x, *pool.parameters()], 1e-3 if device == "cuda" else 1e-5)


def test_salad_describes_the_class_token_and_bears_extreme_scores():
    pool, x, token = build("salad").double(), bursty(1, 12), bursty(1)
    with torch.no_grad():
        pool.score[-1].weight *= 1e4
    expected = formulas.salad(pool, x[0], torch.ones(12, dtype=torch.bool), token[0])[None]
    same_with_gradients(pool(x, class_token=token), expected, [x, token])
    torch.testing.assert_close(pool.float()(x.float(), class_token=token.float()), expected.float(), atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match=r"class_token of shape \[1, 8\]"):
        pool(x.float(), class_token=token[:, None])


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_drops_its_share_anew_and_keeps_the_mean(compiled):
    dropout, x = positionwise.Dropout(0.3), torch.ones(100_000, requires_grad=True)

    def twice(x):
        return dropout(x), dropout(x)

    y, other = (torch.compile(twice, fullgraph=True, backend="aot_eager") if compiled else twice)(x)
    assert not torch.equal(y, other)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    y = y.detach()
    assert y.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert y.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("name", ["next_vlad", "covariance, reduced"])
def test_padding_stays_out_of_the_running_statistics(name):
    plain, x = build(name).train(), bursty(3, 6, dtype=torch.float32)
    masked = copy.deepcopy(plain)
    torch.testing.assert_close(masked(x, (torch.arange(6) < 4).expand(3, 6)), plain(x[:, :4]), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(masked.state_dict(), plain.state_dict())


def test_burstiness_leaves_no_trace_when_off_and_refuses_streams():
    assert not any("burst" in name for name in (*av.AttnVLAD(DIM).state_dict(), *av.AttnVLAD(DIM).options))
    for kind in (av.NetVLAD, av.AttnVLAD):
        with pytest.raises(ValueError, match="burstiness compares all positions"):
            kind(DIM, burstiness=True).accumulate(torch.rand(1, 4, DIM))


def test_burstiness_counts_a_repeated_descriptor_about_once_and_keeps_given_weights():
    pool, x = av.NetVLAD(64, 2, burstiness=True), torch.randn(1, 4, 64)
    repeated, weights = x[:, [0, 1, 2, 3, 3, 3, 3]], torch.tensor([[1, 2, 0.5, 3]])
    expected = pool(x, weights=weights)
    torch.testing.assert_close(pool(repeated, weights=weights[:, [0, 1, 2, 3, 3, 3, 3]]), expected, atol=2e-3, rtol=0)
    assert not torch.allclose(pool(x), expected, atol=1e-2)


def test_burstiness_holds_no_square_of_the_positions(monkeypatch):
    monkeypatch.undo()
    calls = count_calls(monkeypatch, {"count": neighbours})
    pool, x = build("burstiness"), bursty(2, 3000, dtype=torch.float32)
    one_square = 4 * 3000**2
    assert peak_bytes(lambda: pool(x)[:, 0].sum().backward()) < one_square / 2
    assert calls == {"count": 1, "count_backward": 1}


def test_burstiness_compiles_exports_and_has_a_second_derivative():
    pool, x, mask = build("burstiness").double(), bursty(2, 7), torch.rand(2, 7) > 0.2
    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    same_with_gradients(compiled(x, mask), pool(x, mask), [x, *pool.parameters()])
    program, other = export(pool, (x,), dynamic_shapes=[{0: Dim.DYNAMIC, 1: Dim.DYNAMIC}]), bursty(3, 9)
    torch.testing.assert_close(program.module()(other), pool(other))
    assert torch.autograd.gradgradcheck(lambda x: pool(x, mask), [x], fast_mode=True)


@pytest.mark.parametrize("options", [{"pool": "super_vlad"}, {"pool": "netvlad", "burstiness": True}], ids=str)
def test_a_vlad_variant_is_saved_and_upgrades_to_the_same_outputs(options, tmp_path):
    x = torch.randn(4, 3, 64, 64)
    model = av.create_model("test_resnet", num_classes=3, pretrained=False, num_clusters=3, **options)
    perturb(model.init_from_data(x).eval().pool, 0.1)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(av.upgrade_model(av.load_model(tmp_path))(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (av.BoQ, {"width": 100}, "multiple of 64"),
        (av.NeXtVLAD, {"groups": 5}, "divide"),
        (av.SALAD, {"iterations": 0}, "iterations"),
        (av.CovariancePool, {"max_dim": 0}, "max_dim"),
    ],
)
def test_impossible_sizes_are_refused(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(DIM, **options)
