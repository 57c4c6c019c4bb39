"""The contract of `av.Pooling`, for every registered pool. A new pool needs no new line here."""

import copy

import pytest
import torch
from torch.export import Dim, export
from torch.func import functional_call

import attn_vlad as av
from attn_vlad.layers import POOLS

from .cases import perturb

DIM, GRID = 16, (3, 4)


@pytest.fixture(params=av.list_pools())
def pool(request):
    """Fitted, moved off its start, and in eval mode."""
    built = POOLS[request.param].for_model(DIM, num_clusters=3)
    return perturb(built.init_from_data(features(8)), 0.02).eval()


def features(samples, grid=GRID):
    return torch.rand(samples, *grid, DIM) + 0.1


def padded(x):
    """x with two more rows of NaN, and its mask."""
    whole = torch.cat([x, torch.full_like(x[:, :2], torch.nan)], 1)
    return whole, ~whole[..., 0].isnan()


@pytest.mark.parametrize("grid", [(5, 3), (2, 3, 4)], ids=["map", "clip"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_shapes_dtypes_and_length(pool, grid, dtype):
    x = features(2, grid)
    expected = pool(x)
    y = pool.to(dtype)(x.to(dtype))
    assert (y.shape, y.dtype) == ((2, pool.out_features), dtype)
    assert torch.cosine_similarity(y.float(), expected).min() > 0.99
    if pool.gives_unit_vectors:
        torch.testing.assert_close(expected.norm(dim=1), torch.ones(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_with_a_mask(pool, dtype):
    x = features(2)
    whole, mask = padded(x)
    with torch.autocast("cpu", torch.bfloat16):
        y = pool(whole.to(dtype), mask)
    assert torch.cosine_similarity(y.float(), pool(x)).min() > 0.99


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_masked_padding_changes_nothing_and_gets_no_gradient(pool, dtype, training):
    pool.train(training)
    for part in pool.modules():
        if isinstance(part, torch.nn.Dropout):
            part.eval()
    x = features(3)
    whole, mask = padded(x)
    y = pool(whole.requires_grad_(), mask.to(dtype))
    torch.testing.assert_close(y, pool(x), atol=1e-4, rtol=1e-4)
    y[:, ::2].sum().backward()
    assert not whole.grad[~mask].any()
    assert all(parameter.grad.isfinite().all() for parameter in pool.parameters())


def test_a_fully_masked_sample_stays_finite(pool):
    x, mask = features(2).requires_grad_(), torch.tensor([True, False])[:, None, None].expand(2, *GRID)
    y = pool(x, mask)
    y[:, ::2].sum().backward()
    assert all(value.isfinite().all() for value in (y, x.grad, *(parameter.grad for parameter in pool.parameters())))


@torch.no_grad()
def test_no_descriptor_depends_on_its_batch(pool):
    x = features(4) * torch.tensor([1, 3, 0.5, 2])[:, None, None, None]
    torch.testing.assert_close(pool(x), torch.cat([pool(one[None]) for one in x]), atol=1e-4, rtol=1e-4)


def test_gradients_equal_finite_differences(pool):
    names, parameters = zip(*pool.double().named_parameters(), strict=True) if list(pool.parameters()) else ((), ())
    mask = torch.rand(2, *GRID) > 0.2

    def function(x, *values):
        return functional_call(pool, dict(zip(names, values, strict=True)), (x, mask))

    assert torch.autograd.gradcheck(function, [features(2).double().requires_grad_(), *parameters], fast_mode=True)


def test_a_mask_of_zeros_and_ones_reaches_init_from_data(pool):
    whole, mask = padded(features(8))
    fitted = [copy.deepcopy(pool).init_from_data([(whole, given)]).state_dict() for given in (mask, mask.long())]
    torch.testing.assert_close(*fitted, atol=0, rtol=0)


def test_reset_parameters_makes_a_new_pool_out_of_empty_memory(pool):
    with torch.device("meta"):
        empty = type(pool)(DIM, **pool.options)
    for tensor in empty.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan if tensor.is_floating_point() else -7)
    torch.manual_seed(1)
    empty.reset_parameters()
    torch.manual_seed(1)
    new = type(pool)(DIM, **pool.options)
    torch.testing.assert_close(empty.state_dict(), new.state_dict())
    assert empty.needs_fitting == new.needs_fitting == pool.can_be_fitted


def test_every_parameter_has_a_role(pool):
    roles = pool.parameter_roles()
    assert roles.keys() == dict(pool.named_parameters()).keys()
    assert set(roles.values()) <= {"vocabulary", "gate", "weights"}


def test_compile_gives_one_graph(pool):
    torch.compiler.reset()
    x, mask = padded(features(2))
    y = torch.compile(pool, fullgraph=True, backend="aot_eager")(x.requires_grad_(), mask)
    expected = pool(x, mask)
    torch.testing.assert_close(y, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(*(torch.autograd.grad(v[:, ::2].sum(), x) for v in (y, expected)), atol=1e-4, rtol=1e-3)


def test_export_takes_other_sizes(pool):
    program = export(pool, (features(2),), dynamic_shapes=[dict.fromkeys(range(3), Dim.DYNAMIC)])
    x = features(3, (5, 2))
    torch.testing.assert_close(program.module()(x), pool(x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", av.list_pools())
def test_a_model_with_it_saves_loads_and_exports_to_onnx(name, tmp_path):
    images = torch.randn(8, 3, 64, 64)
    model = av.create_model("test_resnet", name, pretrained=False, num_clusters=3, reduce_dim=DIM, features="layer1")
    model.eval().init_from_data(images).save_pretrained(tmp_path)
    loaded = av.load_model(tmp_path)
    assert type(loaded.pool) is POOLS[name]
    assert not loaded.needs_fitting
    torch.testing.assert_close(loaded(images), model(images), atol=0, rtol=0)
    av.export_onnx(loaded, tmp_path / "model.onnx")  # It compares ONNX Runtime's output at another size.
