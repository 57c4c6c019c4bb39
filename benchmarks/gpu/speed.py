"""Time and memory beside the matmul form, eager and compiled."""

from itertools import product
from statistics import geometric_mean

import torch

from ..layers.shapes import Shape
from ..timing import Job, interleave, peak_bytes, print_table
from .cases import Case, jobs_for
from .clocks import as_graph, cold_clock
from .workers import measure_all

# The lead over the compiled form that each layer is meant to have, in bfloat16 and under autocast.
TARGETS = {("NetVLAD", False): 2.0, ("AttnVLAD", False): 2.5, ("NetVLAD", True): 2.0, ("AttnVLAD", True): 2.0}


def warm_jobs(case: Case) -> dict[str, Job]:
    jobs = jobs_for(case)
    for job in jobs.values():
        job()
    return jobs


def measure(jobs: dict[str, Job]) -> dict[str, dict[str, float]]:
    """Each contender's µs by both clocks, and its peak memory in MB."""
    figures = {
        "graph replay": interleave({name: as_graph(job) for name, job in jobs.items()}, 20, cold_clock),
        "ordinary calls": interleave(jobs, 30),
    }
    figures = {clock: {name: 1e3 * ms for name, ms in times.items()} for clock, times in figures.items()}
    figures["memory"] = {name: peak_bytes(job, "cuda") / 1e6 for name, job in jobs.items()}
    for values in figures.values():
        values["compiled"] = min(values["compiled"], values.pop("compiled conv", float("inf")))
    return figures


def speed(shapes: list[Shape], dtype: torch.dtype) -> None:
    autocasts = (False,) if dtype == torch.float32 else (False, True)
    groups = list(product(("NetVLAD", "AttnVLAD"), autocasts, (False, True)))
    # In this order, each worker gets its share of the slow ones.
    cases = [Case(shape, *group, dtype) for group in sorted(groups, key=lambda g: (g[2], g[0])) for shape in shapes]
    figures, summary = measure_all(cases, warm_jobs, measure), []
    for group in groups:
        results = {case.shape: figures[case] for case in figures if case[1:4] == group}
        if results:
            summary += report(group, results)
    print_table("Summary: geometric means, and the worst shape", summary)


def report(group: tuple[str, bool, bool], results: dict[Shape, dict[str, dict[str, float]]]) -> list[dict]:
    """Print one group's tables, and return its rows of the summary."""
    layer, autocast, backward = group
    title = f"{layer}, {'autocast' if autocast else 'one dtype'}, {'with backward' if backward else 'forward'}"
    large = [figures["memory"] for shape, figures in results.items() if shape.positions >= 500]
    summary = []
    for kind in ("graph replay", "ordinary calls", "memory"):
        rows = [{"B, D, N, K": str(shape)} | figures[kind] for shape, figures in results.items()]
        print_table(f"{title}, {kind}, {'MB' if kind == 'memory' else 'µs'}", rows)
        if kind != "memory":
            leads = [row["compiled"] / row["ours"] for row in rows]
            summary.append(
                {
                    "": f"{title}, {kind}",
                    "compiled / ours": geometric_mean(leads),
                    "target": TARGETS[layer, autocast],
                    "worst": min(leads),
                    "eager / PyTorch path": geometric_mean(row["eager"] / row["PyTorch path"] for row in rows),
                    "memory / eager, N ≥ 500": max((row["ours"] / row["eager"] for row in large), default="–"),
                }
            )
    return summary
