"""Fitting and describing on a stand-in for Apple's MPS, which computes on the CPU and refuses what MPS lacks."""

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import attn_vlad as av
from attn_vlad.layers import pca
from attn_vlad.training import MetricLearning
from attn_vlad.training.hog import hog

MPS, CPU = torch.device("mps"), torch.device("cpu")
MAY_MIX = ("copy_", "__getitem__", "__setitem__", "__set__", "_has_compatible_shallow_copy_type")


def on_mps(value):
    return isinstance(value, Tensor) and hasattr(value.untyped_storage(), "on_mps")


class StandIn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if func == Tensor.device.__get__:
            return MPS if on_mps(args[0]) else CPU
        if func == Tensor.is_cpu.__get__:
            return not on_mps(args[0])
        if name in ("untyped_storage", "_parse_to"):
            return func(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        devices = [
            torch.device(leaf)
            for leaf in leaves
            if isinstance(leaf, torch.device | str) and str(leaf) in ("cpu", "mps")
        ]
        if name == "cpu" or devices:
            there = devices == [MPS]
        elif name in ("to", "copy_"):
            there = on_mps(tensors[-1] if name == "to" else tensors[0])
        else:
            there = any(map(on_mps, tensors))
            if there and name not in MAY_MIX and not all(on_mps(tensor) or not tensor.ndim for tensor in tensors):
                raise RuntimeError(f"{name} got tensors on two devices")
        if there:
            _refuse_what_mps_lacks(func, args)
        args, kwargs = tree_map(lambda leaf: CPU if isinstance(leaf, torch.device) else leaf, (args, kwargs))
        result = func(*args, **kwargs)
        if name in ("to", "cpu") and on_mps(result) != there:
            result = result.clone()
        for tensor in tree_leaves(result):
            if there and isinstance(tensor, Tensor):
                if tensor.dtype == torch.float64:
                    raise TypeError(f"{name}: MPS has no float64")
                tensor.untyped_storage().on_mps = True
        return result


def _refuse_what_mps_lacks(func, args):
    if func in (torch.linalg.eigh, torch.linalg.qr):
        raise NotImplementedError(f"MPS has no {func.__name__}")
    if func is functional.adaptive_avg_pool2d:
        sides = (args[1],) * 2 if isinstance(args[1], int) else args[1]
        pairs = list(zip(args[0].shape[-2:], sides, strict=True))
        if any(have % want for have, want in pairs) and any(want % have for have, want in pairs):
            raise RuntimeError("MPS pools adaptively only between sizes that divide")


def whitening(device):
    data = torch.randn(60, 24).to(device)
    return av.Whitening.fit(data, 4)(data)


def isa(device):
    images = torch.rand(8, 3, 32, 32).to(device)
    return av.StackedISA(1, 4, (4, 2), image_size=32).to(device).fit(images, steps=4)(images)


def whole_model(device):
    images = torch.randn(12, 3, 32, 32).to(device)
    model = av.create_model("five_conv", pretrained=False, num_clusters=2, reduce_dim=8).to(device)
    return model.init_from_data(images).fit_whitening(images, 3)(images)


def pooled_inside(name, **options):
    def describe(device):
        model = av.create_model(name, "avg", pretrained=False, image_size=64, **options).eval().to(device)
        return model(torch.randn(1, 3, 96, 160).to(device))

    return describe


JOBS = {
    "whitening": whitening,
    "isa": isa,
    "model": whole_model,
    "torchvision": pooled_inside("alexnet", features="pre_logits"),
    "timm": pooled_inside("pvt_v2_b2_li", features=0),
    "hog": lambda device: hog(torch.rand(2, 3, 50, 50).to(device)),
    "metric loss": lambda device: MetricLearning().loss(torch.randn(8, 4).to(device), (torch.arange(8) % 3).to(device)),
}


@pytest.mark.parametrize("job", [*JOBS, "power iteration"])
def test_mps_gives_what_the_cpu_does(job, monkeypatch):
    if job == "power iteration":
        monkeypatch.setattr(pca, "_LONG", 1)
    run = JOBS.get(job, whitening)
    expected = run(CPU)
    torch.manual_seed(0)
    with StandIn():
        found = run(MPS)
    assert on_mps(found)
    torch.testing.assert_close(found, expected)
