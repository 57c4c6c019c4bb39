"""One layer, shape and precision, and the contenders that compute it."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..checking import check_same
from ..layers import baselines
from ..layers.shapes import Shape, as_job, build_layers
from ..timing import Job


class Case(NamedTuple):
    shape: Shape
    layer: str
    autocast: bool
    """With float32 parameters. Otherwise they have the dtype of x."""
    backward: bool
    dtype: torch.dtype = torch.bfloat16


def under_autocast(form: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # A CUDA graph cannot be captured with autocast's cache of weights.
    with torch.autocast(x.device.type, x.dtype, cache_enabled=False):
        return form(x)


def jobs_for(case: Case, alone: bool = False, device: str = "cuda") -> dict[str, Job]:
    """Each contender, or ours `alone`, once it has given the reference's output."""
    # A kernel that gave way to the PyTorch path must not be timed as ours.
    warnings.filterwarnings("error", "attn_vlad takes its slower")
    torch.manual_seed(0)
    x = case.shape.tensor(device, case.dtype)
    netvlad, attn = build_layers(case.shape, device)
    layer, snippet = (netvlad, baselines.matmul) if case.layer == "NetVLAD" else (attn, baselines.attention)
    layer.to(torch.float32 if case.autocast else case.dtype)
    exact, on_pytorch = copy.deepcopy(layer), copy.deepcopy(layer)
    exact.backend, on_pytorch.backend = "reference", "torch"
    expected, jobs = exact(x).detach().float(), {}
    # In 16 bits the snippet's rounding would hide a wrong formula.
    wide, few = copy.deepcopy(exact).double(), x[:2].double()
    for conv in (False, True):
        check_same("the snippet", snippet(wide, few, conv=conv), wide(few), 1e-5)

    plain = partial(snippet, layer)
    forms = {"ours": layer}
    if not alone:
        forms |= {"PyTorch path": on_pytorch, "eager": plain, "compiled": torch.compile(plain, dynamic=False)}
        if case.shape.kind == "map":
            forms["compiled conv"] = torch.compile(partial(plain, conv=True), dynamic=False)
    for name, form in forms.items():
        form = partial(under_autocast, form) if case.autocast else form
        with torch.set_grad_enabled(case.backward):
            cosine = torch.cosine_similarity(form(x.detach().requires_grad_(case.backward)).float(), expected).min()
        # The snippets round their scores to bfloat16.
        assert cosine > (0.999 if name in ("ours", "PyTorch path") else 0.9), f"{name} on {case}: cosine {cosine}"
        jobs[name] = as_job(form, on_pytorch if name == "PyTorch path" else layer, x, case.backward)
    return jobs
