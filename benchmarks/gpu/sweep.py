"""Other tiles in place of each rule's, beside the shipped ones."""

from collections.abc import Mapping
from itertools import product
from unittest import mock

import torch

from attn_vlad.ops.kernels import planner
from attn_vlad.ops.kernels.gpu import tuning

from ..layers.shapes import Shape
from ..timing import Job, interleave, print_table
from .cases import Case, jobs_for
from .clocks import as_graph, cold_clock
from .workers import measure_all

CANDIDATES = {
    "assignment_tiles": [(64, 4, 4), (32, 4, 4), (64, 4, 3), (128, 4, 3), (64, 8, 4)],
    "sum_tiles": [(64, 4, 4), (128, 4, 4), (128, 8, 4), (64, 4, 3)],
    "assignment_backward_tiles": [(64, 4, 3), (64, 4, 2), (32, 4, 4), (64, 8, 3)],
    "branch_tiles": [(64, 4, 3), (64, 8, 3), (128, 4, 3), (128, 8, 2)],
}


def graph_with(job: Job, rules: Mapping[str, object]) -> Job:
    """`job` as a CUDA graph, planned anew with these in place of `tuning`'s own."""
    with mock.patch.multiple(tuning, **rules), mock.patch.multiple(planner, _routes={}, _faults={}, _warned=set()):
        return as_graph(job)


def graphs_for(case: Case) -> dict[str, Job]:
    job = jobs_for(case, alone=True)["ours"]
    graphs = {"shipped": as_graph(job)}
    for rule, candidates in CANDIDATES.items():
        for candidate in candidates:
            try:
                graphs[f"{rule} {candidate}"] = graph_with(
                    job, {rule: mock.Mock(return_value=tuning.Tiles(*candidate))}
                )
            except UserWarning as fault:
                print(f"{rule} {candidate} on {case.shape}: {fault}")
    # A graph does not keep its inputs alive, but the job does.
    return graphs | {"job": job}


def measure(graphs: dict[str, Job]) -> dict[str, float]:
    return interleave({name: graph for name, graph in graphs.items() if name != "job"}, 20, cold_clock)


def sweep(shapes: list[Shape], dtype: torch.dtype) -> None:
    layers = ("NetVLAD", "AttnVLAD")
    cases = [Case(shape, layer, False, True, dtype) for layer, shape in product(layers, shapes)]
    times = measure_all(cases, graphs_for, measure)
    for layer in layers:
        columns = {str(case.shape): figures for case, figures in times.items() if case.layer == layer}
        names = dict.fromkeys(name for figures in columns.values() for name in figures)
        rows = [
            {"tiles": name} | {shape: 1e3 * ms.get(name, torch.nan) for shape, ms in columns.items()} for name in names
        ]
        print_table(f"{layer}, µs with backward", rows)
