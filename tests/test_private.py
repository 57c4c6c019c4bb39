"""Each thing that PyTorch does not promise to keep still does what `ops/private.py` takes it to do."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attn_vlad
from attn_vlad.ops import private
from attn_vlad.ops.kernels import support


def answers(question, how):
    """What `question` says of the tensor that `how` calls a function with."""
    said = []

    def function(tensor):
        said.append(question(tensor))
        return tensor.sum()

    how(function)(torch.ones(2, 3))
    return said


def with_dual_level(function):
    def run(tensor):
        with forward_ad.dual_level():
            return function(tensor)

    return run


@pytest.mark.parametrize("how", [torch.func.grad, torch.func.vmap, with_dual_level])
def test_transforms_are_noticed(how):
    assert answers(lambda _: private.is_transforming(), how) == [True]
    assert not private.is_transforming()


def test_make_fx_is_noticed():
    assert answers(lambda _: private.is_recording_ops(), make_fx) == [True]
    assert not private.is_recording_ops()


def test_a_real_layer_runs_among_fake_tensors():
    layer, x = attn_vlad.NetVLAD(8, 2), torch.randn(2, 5, 8)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        assert private.is_recording_ops()
        assert layer(x).shape == (2, 16)


def test_both_kinds_of_batched_gradient_are_noticed():
    x, said = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda upstream: said.append(private.is_batched(upstream)))
    torch.autograd.grad(y, x, torch.ones(2), retain_graph=True)
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert said == [False, True]
    assert answers(private.is_batched, torch.func.vmap) == [True]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_multiplies():
    rows, weight = torch.randn(2, 5, 3), torch.randn(4, 3)
    torch.testing.assert_close(private.onednn_linear(rows, weight), rows @ weight.T)


@pytest.mark.skipif(not support.SUITS_CPU, reason="only the CPU's kernels use OpenMP")
def test_the_openmp_is_the_one_that_torch_configures():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 3)
    try:
        assert private.openmp().omp_get_max_threads() == before + 3
    finally:
        torch.set_num_threads(before)


def test_all_batch_norms_share_a_class():
    kinds = [nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm2d, nn.SyncBatchNorm]
    assert all(issubclass(kind, private.BatchNorm) for kind in kinds)
    assert not issubclass(nn.InstanceNorm2d, private.BatchNorm)


def test_a_repeated_child_is_listed_twice():
    shared = nn.ReLU()
    assert private.all_children(nn.Sequential(shared, shared)) == [("0", shared), ("1", shared)]


def test_no_other_file_reaches_into_torch():
    reaches = re.compile(r"\b(torch|forward_ad|nn)(\.\w+)*\._[a-zA-Z]|from torch\S* import.*\b_\w")
    files = Path(attn_vlad.__file__).parent.rglob("*.py")
    assert [file.name for file in files if reaches.search(file.read_text("utf-8"))] == ["private.py"]
