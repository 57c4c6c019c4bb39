"""The layers on the CPU, beside the matmul form (eager and compiled), the usual loop and the bare products.

    python -m benchmarks.layers.cpu [--passes forward backward] [--shapes 0 3] [--dtype bfloat16] [--plot speed.png]

It fails if a layer is slower than the compiled form. Compiling that takes most of a first run's time.

A floor is the time of the bare products in float32. Where the processor multiplies bfloat16, features in that dtype
also meet the bare products in bfloat16, and baselines whose weights are rounded to it. Ours stay float32, except in the
column "ours, rounded".
"""

import argparse
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from attn_vlad.ops import has_bfloat16

from ..checking import check_same
from ..timing import Job, interleave, machine, peak_bytes, print_table
from . import baselines
from .shapes import Shape, as_job, build_layers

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
    Shape(1, 512, 49, 64),
    Shape(1, 2048, 49, 64),
    # No tuning has seen these.
    Shape(5, 320, 777, 24),
    Shape(10, 1024, 677, 40, "tokens"),
    Shape(3, 1280, 100, 32),
]
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 1e-2}

type Form = Callable[[Tensor], Tensor]


class Result(NamedTuple):
    """By the name of a form."""

    times: dict[str, float]
    """In ms."""
    memory: dict[str, float]
    """The peak beside input and output, in sizes of the input. Scratch memory that either side keeps is left out."""


def multiplies_bfloat16(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and has_bfloat16(x.device)


def plain_forms(layer: nn.Module, formula: Callable, x: Tensor) -> Iterator[tuple[nn.Module, Form]]:
    """Each way to write the formula, with the module whose weights it reads. The fastest counts."""
    for conv in (True, False) if x.ndim > 3 else (False,):
        yield layer, lambda x, conv=conv: formula(layer, x.float(), conv).to(x.dtype)
        if multiplies_bfloat16(x):
            narrow = deepcopy(layer).bfloat16()
            yield narrow, partial(formula, narrow, conv=conv)


def measure(layer: nn.Module, formula: Callable, x: Tensor, backward: bool) -> Result:
    torch.compiler.reset()
    forms = [("ours", layer, layer)]
    floors = {"floor": x.float()}
    if multiplies_bfloat16(x):
        rounded = deepcopy(layer).bfloat16()
        forms.append(("ours, rounded", rounded, rounded))
        floors["bfloat16 floor"] = x
    for owner, form in plain_forms(layer, formula, x):
        forms += [("matmul", owner, form), ("compiled", owner, torch.compile(form, dynamic=False))]
    is_netvlad = formula is baselines.matmul
    if is_netvlad and not backward:
        forms.append(("loop", layer, lambda x: baselines.loop(layer, x.float())))

    jobs: dict[str, Job] = {}
    for index, (name, owner, form) in enumerate(forms):
        if owner is layer:  # Weights in bfloat16 give another result.
            with torch.set_grad_enabled(backward):
                found = form(x.detach().requires_grad_(backward))
                check_same(name, found.float(), layer(x).float(), TOLERANCE[x.dtype])
        jobs[f"{name}/{index}"] = as_job(form, owner, x, backward)
    if not is_netvlad:
        floors.clear()
    for floor, features in floors.items():
        for step, routes in enumerate(baselines.floor_routes(features, layer.num_clusters, backward)):
            jobs |= {f"{floor} {step}/{index}": job for index, job in enumerate(routes)}

    times: dict[str, float] = {}
    fastest: dict[str, Job] = {}
    for key, milliseconds in sorted(interleave(jobs).items(), key=lambda item: -item[1]):
        name = key.split("/")[0]
        times[name], fastest[name] = milliseconds, jobs[key]
    for floor in floors:
        times[floor] = sum(times.pop(name) for name in list(times) if name.startswith(floor))
    output = x.element_size() * len(x) * layer.out_features
    return Result(times, {name: (peak_bytes(fastest[name]) - output) / x.nbytes for name in ("ours", "compiled")})


def report(title: str, results: dict[Shape, Result]) -> None:
    rows: list[dict[str, object]] = []
    for shape, (times, memory) in results.items():
        row = {"B, D, N, K": str(shape), "ours, ms": times["ours"]}
        row |= {
            f"{name} / ours": times[name] / times["ours"] for name in ("compiled", "matmul", "loop") if name in times
        }
        row |= {f"ours / {name}": times["ours"] / times[name] for name in ("floor", "bfloat16 floor") if name in times}
        if "ours, rounded" in times:
            row["compiled / ours, rounded"] = times["compiled"] / times["ours, rounded"]
        rows.append(row | {f"memory, {name}": peak for name, peak in memory.items()})
    ratios = [name for name in rows[0] if " / " in name]
    rows.append({"B, D, N, K": "geometric mean"} | {name: geometric_mean(row[name] for row in rows) for name in ratios})
    print_table(title, rows)


def plot(results: dict[Shape, Result], path: Path) -> None:
    from matplotlib.figure import Figure

    labels = {"loop": "the usual loop", "matmul": "two matmuls", "compiled": "two matmuls, torch.compile"}
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    shapes = sorted(results, key=lambda shape: results[shape].times["ours"])
    for (name, label), marker in zip(labels.items(), "^so", strict=True):
        ratios = [results[shape].times[name] / results[shape].times["ours"] for shape in shapes]
        axes.plot(ratios, marker, label=label)
    axes.axhline(1, color="black", label="attn_vlad")
    names = [f"{shape.samples}×{shape.dim}×{shape.positions}" for shape in shapes]
    axes.set_xticks(range(len(shapes)), names, rotation=35, horizontalalignment="right")
    axes.set(yscale="log", ylabel="time, as a multiple of ours", xlabel="batch × channels × positions")
    axes.set_yticks(ticks := [1, 2, 5, 10, 20, 50], [f"{tick}×" for tick in ticks])
    axes.set_title(f"NetVLAD's forward pass on {torch.get_num_threads()} CPU cores")
    axes.legend(loc="upper left", fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--passes", nargs="+", choices=["forward", "backward"], default=["forward", "backward"])
    parser.add_argument("--shapes", nargs="+", type=int, default=range(len(SHAPES)), help="rows of SHAPES")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="of x")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    print(machine())
    slower = []
    for kind in arguments.passes:
        tables: dict[str, dict[Shape, Result]] = {"NetVLAD": {}, "AttnVLAD": {}}
        for shape in (SHAPES[row] for row in arguments.shapes):
            torch.manual_seed(0)
            x = shape.tensor(dtype=getattr(torch, arguments.dtype))
            contenders = zip(tables, build_layers(shape), (baselines.matmul, baselines.attention), strict=True)
            for name, layer, formula in contenders:
                tables[name][shape] = result = measure(layer, formula, x, backward=kind == "backward")
                if result.times["compiled"] < result.times["ours"]:
                    slower.append(f"{name}, {kind}, {shape}")
        for name, results in tables.items():
            report(f"{name}, {'forward' if kind == 'forward' else 'with backward'}, {arguments.dtype}", results)
        if arguments.plot and kind == "forward":
            plot(tables["NetVLAD"], arguments.plot)
    if slower:
        raise SystemExit(f"slower than the compiled form: {slower}")


if __name__ == "__main__":
    main()
