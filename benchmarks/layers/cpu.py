"""The layers on the CPU in fp32, beside the loop, the matmul form (eager and compiled) and the bare products.

python -m benchmarks.layers.cpu [--passes forward backward] [--shapes 0 3] [--no-compile]
"""

import argparse
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor, nn

import attn_vlad as av

from ..checking import check_same, disturb
from ..timing import Job, interleave, machine, peak_bytes, print_table
from . import baselines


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


SHAPES = [
    Shape(8, 512, 1200, 64),
    Shape(8, 384, 529, 32, "tokens"),
    Shape(16, 768, 529, 64, "tokens"),
    Shape(1, 512, 5000, 64),
    Shape(64, 128, 784, 64),
    Shape(8, 2048, 600, 64),
    Shape(32, 512, 49, 64),
    Shape(64, 2048, 49, 32),
    Shape(16, 768, 196, 64, "tokens"),
    Shape(1, 512, 196, 64),
]


def build_layers(shape: Shape, device: str = "cpu") -> tuple[av.NetVLAD, av.AttnVLAD]:
    # Centroids fitted to the very sample that is pooled would leave residuals of almost zero.
    other = shape._replace(samples=min(8, shape.samples)).tensor(device)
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


def measure(shape: Shape, backward: bool, compiled: bool) -> tuple[dict[str, float], dict[str, float]]:
    """Times in ms, and peak memory beside input and output in units of the input's size."""
    torch.manual_seed(0)
    torch.compiler.reset()
    x = shape.tensor()
    netvlad, attn = build_layers(shape)
    forms = [("ours", netvlad, netvlad), ("attn ours", attn, attn)]
    if not backward:
        forms.append(("loop", netvlad, partial(baselines.loop, netvlad)))
    plain = [
        ("matmul", netvlad, baselines.matmul),
        ("attn factorised", attn, baselines.attention),
        ("attn NxN", attn, partial(baselines.attention, factorised=False)),
    ]
    for name, layer, function in plain:
        # On maps each plain form runs with `bmm` and with a 1×1 convolution, and the faster counts.
        for conv in (True, False) if shape.kind == "map" and name != "attn NxN" else (True,):
            form = partial(function, layer, conv=conv)
            forms.append((name, layer, form))
            if compiled:
                forms.append((f"{name} compiled", layer, torch.compile(form, dynamic=False)))

    jobs = {}
    for index, (name, layer, form) in enumerate(forms):
        with torch.set_grad_enabled(backward):
            check_same(name, form(x.detach().requires_grad_(backward)), layer(x))
        jobs[f"{name}/{index}"] = as_job(form, layer, x, backward)
    steps = baselines.floor_routes(x, shape.clusters, backward)
    jobs |= {f"product {step}/{index}": job for step, routes in enumerate(steps) for index, job in enumerate(routes)}

    times: dict[str, float] = {}
    fastest: dict[str, Job] = {}
    for key, milliseconds in sorted(interleave(jobs).items(), key=lambda item: -item[1]):
        times[key.split("/")[0]], fastest[key.split("/")[0]] = milliseconds, jobs[key]
    times["floor"] = sum(times.pop(f"product {step}") for step in range(len(steps)))
    memory = {}
    for name in times.keys() - {"floor"}:
        output = 4 * len(x) * (attn if name.startswith("attn") else netvlad).out_features
        memory[name] = (peak_bytes(fastest[name]) - output) / x.nbytes
    return times, memory


def report(title: str, results: dict[Shape, dict[str, float]], names: list[str], ratios: list[tuple[str, str]]) -> None:
    rows: list[dict[str, object]] = []
    for shape, values in results.items():
        rows.append({"B, D, N, K": str(shape)} | {name: values[name] for name in names if name in values})
        rows[-1] |= {f"{a} / {b}": values[a] / values[b] for a, b in ratios if a in values}
    if ratios and (large := [values for shape, values in results.items() if shape.positions >= 500]):
        means = {f"{a} / {b}": geometric_mean(v[a] / v[b] for v in large) for a, b in ratios if a in large[0]}
        rows.append({"B, D, N, K": "geometric mean, N ≥ 500"} | means)
    print_table(title, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", nargs="+", choices=["forward", "backward"], default=["forward", "backward"])
    parser.add_argument("--shapes", nargs="+", type=int, default=range(len(SHAPES)), help="rows of SHAPES")
    parser.add_argument("--no-compile", action="store_true")
    arguments = parser.parse_args()
    print(machine())
    for name in arguments.passes:
        results = {
            SHAPES[i]: measure(SHAPES[i], name == "backward", not arguments.no_compile) for i in arguments.shapes
        }
        times, memory = ({shape: result[part] for shape, result in results.items()} for part in (0, 1))
        title = "forward" if name == "forward" else "forward and backward"
        plain = ["ours", "floor", "loop", "matmul", "matmul compiled"]
        ratios = [("matmul", "ours"), ("matmul compiled", "ours"), ("ours", "floor")]
        report(f"NetVLAD, {title}, ms", times, plain, ratios)
        attn = ["attn ours", "attn NxN", "attn NxN compiled", "attn factorised", "attn factorised compiled"]
        ratios = [("attn factorised", "attn ours"), ("attn factorised compiled", "attn ours"), ("attn ours", "ours")]
        report(f"AttnVLAD, {title}, ms", times, attn, ratios)
        names = ["ours", "matmul", "matmul compiled", "attn ours", "attn factorised compiled"]
        report(f"Peak memory beside input and output, {title}, in input sizes", memory, names, [])


if __name__ == "__main__":
    main()
