"""SALAD, BoQ, SuperVLAD, burstiness, NeXtVLAD and covariance pooling, beside their formulas in plain PyTorch.

python -m benchmarks.layers.pools [--pools salad boq] [--no-compile] [--sources FOLDER... --dinov2 FOLDER]

On the CPU in float32. "forward" is in eval mode without gradients. "with backward" is in training mode, and gives the
gradients of the input and all weights. `--sources`, as for benchmarks.importing.differences, adds those projects' own
layers.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import attn_vlad as av

from ..checking import check_same, disturb
from ..timing import Job, interleave, machine, print_table, wall_clock
from . import plain_pools


class Case(NamedTuple):
    build: Callable[[int], av.Pooling]
    plain: Any
    shape: tuple[int, int, int, int]
    """B, D, H, W"""
    release: str | None = None


CASES = {
    "salad": Case(av.SALAD, plain_pools.salad, (8, 768, 23, 23), "SALAD"),
    "boq": Case(av.BoQ, plain_pools.BoQ, (4, 768, 16, 16), "BoQ, DINOv2"),
    "super_vlad": Case(av.SuperVLAD, plain_pools.vlad, (8, 768, 23, 23), "SuperVLAD"),
    "burstiness": Case(
        partial(av.NetVLAD, bias=False, burstiness=True), plain_pools.vlad, (8, 768, 23, 23), "VLAD-BuFF, 8192"
    ),
    "next_vlad": Case(av.NeXtVLAD, plain_pools.next_vlad, (16, 1024, 1, 300)),
    "covariance": Case(av.CovariancePool, plain_pools.covariance, (16, 2048, 14, 14)),
}


class Contender(NamedTuple):
    module: nn.Module
    call: Callable[..., Tensor]

    def job(self, inputs: list[Tensor], backward: bool) -> Job:
        self.module.train(backward)
        if not backward:
            return torch.no_grad()(partial(self.call, *inputs))
        wanted = [*inputs, *(parameter for parameter in self.module.parameters() if parameter.requires_grad)]
        upstream = torch.randn_like(self.call(*inputs))
        return lambda: torch.autograd.grad(self.call(*inputs), wanted, upstream, allow_unused=True)


def source_layers(folders: list[Path], dinov2: Path | None) -> dict[str, Contender]:
    """By the name of the release."""
    from ..importing.sources import releases

    layers = {}
    for release in (release for folder in folders for release in releases(folder.resolve(), dinov2)):
        layer = getattr(release.model, "aggregator", None) or release.model.aggregation

        def call(*inputs: Tensor, layer: Any = layer) -> Tensor:
            output = layer(inputs if len(inputs) > 1 else inputs[0])
            return output[0] if isinstance(output, tuple) else output

        layers[release.name] = Contender(layer, call)
    return layers


def measure(name: str, source: Contender | None, compiles: bool, clock: Callable[[Job], float]) -> list[dict]:
    case = CASES[name]
    samples, dim, height, width = case.shape
    disturb(pool := case.build(dim).eval())
    inputs = [torch.randn(samples, height, width, dim).permute(0, 3, 1, 2).requires_grad_()]
    inputs += [torch.randn(samples, dim, requires_grad=True)] * pool.takes_class_token
    ours = Contender(pool, lambda x, *token: pool(x, None, *token))
    if isinstance(case.plain, type):
        plain = Contender(stock := case.plain(pool).eval(), stock)
    else:
        plain = Contender(pool, partial(case.plain, pool))
    with torch.no_grad():
        # On mere noise all positions are equally bursty, and one of Sinkhorn's steps does as well as three.
        motifs = 10 * torch.randn(8, dim)[(8 * torch.rand(samples, height, width) ** 3).long()]
        patterned = [inputs[0] + motifs.permute(0, 3, 1, 2), *inputs[1:]]
        check_same(name, plain.call(*patterned), ours.call(*patterned), 1e-4)

    contenders = {"ours": ours, "plain": plain}
    if compiles:
        torch.compiler.reset()
        contenders |= {
            f"{key}, compiled": eager._replace(call=torch.compile(eager.call, dynamic=False))
            for key, eager in contenders.items()
        }
    if source is not None:
        contenders["source"] = source
    rows = []
    for backward in (False, True):
        jobs = {key: contender.job(inputs, backward) for key, contender in contenders.items()}
        times = interleave(jobs, clock=clock)
        row = {"Pool": name, "B, D, N": f"{samples}, {dim}, {height * width}"}
        row |= {"Pass": "with backward" if backward else "forward", "Ours, ms": times["ours"]}
        row |= {"Plain, ms": times["plain"], "Ratio": times["plain"] / times["ours"]}
        if compiles:
            row |= {"Ours compiled, ms": times["ours, compiled"], "Plain compiled, ms": times["plain, compiled"]}
            row |= {"Ratio compiled": times["plain, compiled"] / times["ours, compiled"]}
        if source is not None:
            row |= {"Source, ms": times["source"], "Ratio to source": times["source"] / times["ours"]}
        rows.append(row)
    return rows


def cpu_clock(job: Job) -> float:
    start = time.process_time()
    job()
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pools", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--sources", type=Path, nargs="+", default=[])
    parser.add_argument("--dinov2", type=Path)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    sources = source_layers(arguments.sources, arguments.dinov2)
    clock, rows = cpu_clock if arguments.cpu_time else wall_clock, []
    for name in arguments.pools:
        rows += measure(name, sources.get(CASES[name].release or ""), not arguments.no_compile, clock)
    columns = dict.fromkeys((key for row in rows for key in row), "–")
    print_table(machine(), [columns | row for row in rows])


if __name__ == "__main__":
    main()
