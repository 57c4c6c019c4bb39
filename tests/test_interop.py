"""The layers under PyTorch's compilers, transforms and serialisers."""

import copy
import pickle

import pytest
import torch
from torch import func
from torch.export import Dim, export
from torch.utils.checkpoint import checkpoint

from .cases import LAYERS, assert_same, perturb, run


@pytest.mark.parametrize(
    ("name", "compiler"), [("netvlad", "inductor"), ("attn-dot", "inductor"), *((name, "aot_eager") for name in LAYERS)]
)
def test_fullgraph_compile_keeps_the_fused_op_for_any_size(name, compiler, fused_calls):
    torch.compiler.reset()
    layer = perturb(LAYERS[name](8, 4, backend="torch"))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=compiler)
    for index, shape in enumerate([(2, 8, 3, 5), (3, 8, 6, 7)]):
        x = torch.randn(shape, requires_grad=True)
        mask = None if name == "netvlad" else torch.rand(shape[0], *shape[2:]) > 0.3
        fused_calls.clear()
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            y = compiled(x, mask)
        grads = torch.autograd.grad(y[:, ::2].sum(), [x, *layer.parameters()])
        assert len(fused_calls) == 4
        expected = layer(x, mask)
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(grads, torch.autograd.grad(expected[:, ::2].sum(), [x, *layer.parameters()]))


@pytest.mark.parametrize("name", LAYERS)
def test_torch_func(name):
    layer, x = perturb(LAYERS[name](6, 3)).double(), torch.randn(4, 5, 6).double()
    parameters = dict(layer.named_parameters())

    def loss(values, sample):
        return func.functional_call(layer, values, sample[None])[0, ::2].sum()

    per_sample = func.vmap(func.grad(loss), (None, 0))(parameters, x)
    expected = torch.autograd.grad(loss(parameters, x[2]), list(parameters.values()))
    torch.testing.assert_close([grad[2] for grad in per_sample.values()], list(expected))
    tangent = torch.randn_like(x)
    difference = (layer(x + 1e-6 * tangent) - layer(x - 1e-6 * tangent)) / 2e-6
    torch.testing.assert_close(func.jvp(layer, (x,), (tangent,))[1], difference, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_matches_the_reference(name):
    layer, x = perturb(LAYERS[name](6, 3)).double(), torch.randn(2, 5, 6).double().requires_grad_()

    def penalty_gradients(backend):
        layer.backend = backend
        (slope,) = torch.autograd.grad(layer(x)[:, ::2].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])

    torch.testing.assert_close(penalty_gradients("torch"), penalty_gradients("reference"))


@pytest.mark.parametrize("name", LAYERS)
def test_deepcopy_pickle_and_checkpointing(name):
    layer, x = perturb(LAYERS[name](6, 3)), torch.randn(2, 5, 6, requires_grad=True)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_same(run(twin, "auto", x), run(layer, "auto", x), 0)
    recomputed = checkpoint(layer, x, use_reentrant=False)
    torch.testing.assert_close(*(torch.autograd.grad(y[:, ::2].sum(), x) for y in (recomputed, layer(x))))


@pytest.mark.parametrize("name", LAYERS)
def test_export_records_standard_ops_with_dynamic_sizes(name):
    layer = perturb(LAYERS[name](6, 3))
    program = export(layer, (torch.randn(2, 6, 3, 4),), dynamic_shapes=[dict.fromkeys((0, 2, 3), Dim.DYNAMIC)])
    assert "ops.attn_vlad" not in program.graph_module.code
    x = torch.randn(5, 6, 7, 2)
    if torch.__version__ >= "2.14":
        assert "ops.attn_vlad" not in export(layer, (x,), strict=True).graph_module.code
    torch.testing.assert_close(program.module()(x), layer(x))


@pytest.mark.parametrize("name", LAYERS)
def test_meta_tensors_give_the_shape(name):
    layer = LAYERS[name](6, 3).to("meta")
    assert layer(torch.empty(2, 6, 4, 4, device="meta")).shape == (2, layer.out_features)


def test_a_vectorised_jacobian():
    layer, x = perturb(LAYERS["attn-dot"](4, 2)), torch.randn(1, 3, 4)
    torch.testing.assert_close(*(torch.autograd.functional.jacobian(layer, x, vectorize=v) for v in (True, False)))
