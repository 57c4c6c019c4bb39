"""Layers and inputs for tests, and the comparison of two backends on them."""

import copy
from collections import Counter
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

import attn_vlad as av

LAYERS = {
    "netvlad": lambda dim, k, **o: av.NetVLAD(dim, k, **o),
    "ghost": lambda dim, k, **o: av.GhostVLAD(dim, k, 2, **o),
    "action": lambda dim, k, **o: av.ActionVLAD(dim, k, bias=False, **o),
    "attn-dot": lambda dim, k, **o: av.AttnVLAD(dim, k, "both", "dot", **o),
    "attn-softmax": lambda dim, k, **o: av.AttnVLAD(dim, k, "both", "softmax", spatial_target="descriptor", **o),
    "attn-covariance": lambda dim, k, **o: av.AttnVLAD(dim, k, "both", "covariance", **o),
    "attn-defaults": av.AttnVLAD,
}


def count_calls(monkeypatch, modules):
    """A counter of the calls of each named op, and of its backward pass, in the module that implements it."""
    calls = Counter()

    def spy(module, name):
        original = getattr(module, name)

        def counted(*args):
            calls[name] += 1
            return original(*args)

        monkeypatch.setattr(module, name, counted)

    for name, module in modules.items():
        spy(module, name)
        spy(module, f"{name}_backward")
    return calls


def perturb(layer, amount=0.3):
    """Move every parameter off its start, where the gates are 1 and would hide errors."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(amount * torch.randn_like(parameter))
    return layer


@dataclass
class Case:
    options: dict
    dim: int
    samples: int
    grid: tuple
    storage: str
    mask_rank: int
    weighted: bool
    seed: int

    def build(self, dtype=torch.float64, device="cpu"):
        """A layer, x with NaN at masked positions, the mask and the weights."""
        torch.manual_seed(self.seed)
        layout = self.options.get("layout", "auto")
        layer = perturb(av.AttnVLAD(self.dim, **self.options)).to(device, dtype)
        shape = (self.samples, *self.grid)
        if self.storage == "channels_first":
            x = torch.randn(self.samples, self.dim, *self.grid, dtype=dtype, device=device).movedim(1, -1)
        elif self.storage == "channels_last":
            x = torch.randn(*shape, self.dim, dtype=dtype, device=device)
        else:
            x = torch.randn(*shape[:-1], shape[-1] + 1, 2 * self.dim, dtype=dtype, device=device)[..., 1:, ::2]
        weights = torch.rand(shape, dtype=dtype, device=device) + 0.1 if self.weighted else None
        mask = torch.rand(shape[: self.mask_rank], device=device) > 0.3 if self.mask_rank else None
        if mask is not None:
            x[~mask] = torch.nan
            if weights is not None:
                weights[~mask] = torch.nan
        first = layout == "channels_first" or (layout == "auto" and len(self.grid) > 1)
        return layer, x.movedim(-1, 1) if first else x, mask, weights


@st.composite
def cases(draw, max_dim=13, max_clusters=6, max_side=5, forms=("dot", "softmax", "covariance")):
    grid = tuple(draw(st.lists(st.integers(1, max_side), min_size=1, max_size=3)))
    options = {
        "num_clusters": draw(st.integers(1, max_clusters)),
        "num_ghosts": draw(st.integers(0, 2)),
        "attention": draw(st.sampled_from([None, "both", "spatial", "channel"])),
        "non_local": draw(st.lists(st.sampled_from(forms), unique=True)),
        "non_local_dim": draw(st.integers(2, 5)),
        "spatial_target": draw(st.sampled_from(["assignment", "descriptor"])),
        "bias": draw(st.booleans()),
        "eps": draw(st.sampled_from([1e-6, 0.5])),
        "normalize_input": draw(st.sampled_from([True, True, False])),
        "layout": draw(st.sampled_from(["auto", "channels_first", "channels_last"])),
    }
    return Case(
        options,
        dim=draw(st.integers(2, max_dim)),
        samples=draw(st.sampled_from([2, 1, 3, 5, 0])),
        grid=grid,
        storage=draw(st.sampled_from(["channels_first", "channels_last", "strided"])),
        mask_rank=draw(st.integers(0, len(grid) + 1)),
        weighted=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


def run(layer, backend, x, mask=None, weights=None, dtype=None, x_grad=True, form=torch.nn.Module.__call__):
    """The output and every gradient by name, under one fixed random upstream gradient."""
    layer = copy.deepcopy(layer).to(dtype)
    layer.backend = backend
    leaves = {name: parameter for name, parameter in layer.named_parameters() if parameter.requires_grad}
    x = x.detach().to(dtype or x.dtype).requires_grad_(x_grad)
    if x_grad:
        leaves["x"] = x
    if weights is not None:
        leaves["weights"] = weights = weights.detach().to(x.dtype).requires_grad_()
    y = form(layer, x, mask, weights)
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    grads = torch.autograd.grad(y, list(leaves.values()), upstream)
    with torch.no_grad():
        return {"output": y.detach(), "inference": form(layer, x, mask, weights)} | dict(
            zip(leaves, grads, strict=True)
        )


def assert_same(found, expected, tolerance, floor=1e-3):
    """Compare by relative L2 error: the entries of a unit vector are too small for an absolute tolerance."""
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert found[name].shape == value.shape, name
        error, size = (found[name].double() - value.double()).norm(), value.double().norm()
        assert error <= tolerance * (size + floor), f"{name}: error {error:.3g} on a norm of {size:.3g}"
