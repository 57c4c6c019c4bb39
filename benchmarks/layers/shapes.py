"""The inputs, layers and jobs that the CPU's and the GPU's benchmarks share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import attn_vlad as av

from ..checking import disturb
from ..timing import Job


class Shape(NamedTuple):
    samples: int
    dim: int
    positions: int
    clusters: int
    kind: str = "map"

    def __str__(self) -> str:
        return f"{self.samples}, {self.dim}, {self.positions}, {self.clusters}, {self.kind}"

    def tensor(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Tensor:
        side = max(side for side in range(1, int(self.positions**0.5) + 1) if self.positions % side == 0)
        sizes = (self.dim, side, self.positions // side) if self.kind == "map" else (self.positions, self.dim)
        return torch.randn(self.samples, *sizes, device=device, dtype=dtype)


def build_layers(shape: Shape, device: str = "cpu") -> tuple[av.NetVLAD, av.AttnVLAD]:
    # Centroids fitted to the very sample that is pooled would leave residuals of almost zero.
    other = shape._replace(samples=8).tensor(device)
    netvlad = av.NetVLAD(shape.dim, shape.clusters).to(device).init_from_data(other, max_descriptors=4096)
    attn = av.AttnVLAD.from_netvlad(netvlad)
    disturb(nn.ModuleList([attn.spatial, attn.branches]))
    return netvlad, attn


def as_job(form: Callable[[Tensor], Tensor], layer: nn.Module, x: Tensor, backward: bool) -> Job:
    """One forward pass, or with `backward` also the gradients of x and of every parameter."""
    if not backward:
        return torch.no_grad()(partial(form, x))
    leaves = [x.detach().requires_grad_(), *layer.parameters()]
    upstream = torch.randn(len(x), layer.out_features, device=x.device, dtype=x.dtype)
    return lambda: torch.autograd.grad(form(leaves[0]), leaves, upstream)
