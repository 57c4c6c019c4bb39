"""The layers on a GPU, beside the matmul form, eager and compiled.

    python -m benchmarks.gpu [PART ...] [--shapes 0 3] [--shape B,D,N,K,map] [--dtype float16]

The parts are "speed", which also measures memory and is the default, "tests", "sanitizer" and "sweep" for tile sizes.
It needs torch, triton and einops; "tests" also pytest, pytest-xdist, hypothesis and timm.
"""

import argparse
import copy
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from statistics import geometric_mean
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from attn_vlad.ops.kernels import planner
from attn_vlad.ops.kernels.gpu import tuning

from .checking import check_same
from .layers import baselines
from .layers.shapes import Shape, as_job, build_layers
from .timing import Job, interleave, machine, peak_bytes, print_table

SHAPES = [
    Shape(64, 512, 1200, 64),
    Shape(256, 512, 49, 64),
    Shape(64, 768, 529, 64, "tokens"),
    Shape(16, 512, 4900, 64),
    Shape(32, 2048, 196, 32),
    Shape(1, 512, 3072, 64),
    Shape(96, 384, 529, 32),
    Shape(256, 128, 196, 64, "tokens"),
]
# The lead over the compiled form that each layer is meant to have, in bfloat16 and under autocast.
TARGETS = {("NetVLAD", False): 2.0, ("AttnVLAD", False): 2.5, ("NetVLAD", True): 2.0, ("AttnVLAD", True): 2.0}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "not real_features"]
# Candidates for each rule in `tuning`: channels, warps, stages.
SWEEP = {
    "assignment_tiles": [(64, 4, 4), (32, 4, 4), (64, 4, 3), (128, 4, 3), (64, 8, 4)],
    "sum_tiles": [(64, 4, 4), (128, 4, 4), (128, 8, 4), (64, 4, 3)],
    "assignment_backward_tiles": [(64, 4, 3), (64, 4, 2), (32, 4, 4), (64, 8, 3)],
    "branch_tiles": [(64, 4, 3), (64, 8, 3), (128, 4, 3), (128, 8, 2)],
}


class Case(NamedTuple):
    shape: Shape
    layer: str
    autocast: bool
    """With float32 parameters. Otherwise they have the dtype of x."""
    backward: bool
    dtype: torch.dtype = torch.bfloat16


def as_graph(job: Job) -> Job:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            job()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        job()
    return graph.replay


def cold_clock(job: Job) -> float:
    """Seconds on the device, after the L2 cache was filled with other data. Reading leaves nothing to write back."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.empty(64 << 20, device="cuda").sum()
    start.record()
    job()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def under_autocast(form: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    # A CUDA graph cannot be captured with autocast's cache of weights.
    with torch.autocast(x.device.type, x.dtype, cache_enabled=False):
        return form(x)


def jobs_for(case: Case, device: str = "cuda") -> dict[str, Job]:
    """Each contender, once it has given the reference's output."""
    # A kernel that gave way to the PyTorch path must not be timed as ours.
    warnings.filterwarnings("error", "attn_vlad takes its slower")
    torch.manual_seed(0)
    torch.compiler.reset()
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
    forms = {"ours": layer, "PyTorch path": on_pytorch, "eager": plain, "compiled": torch.compile(plain, dynamic=False)}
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


def compile_case(case: Case) -> None:
    """Fill Triton's and Inductor's caches on disk."""
    torch.set_num_threads(1)
    for job in jobs_for(case).values():
        job()


def measure(case: Case) -> dict[str, dict[str, float]]:
    """Each contender's µs by both clocks, and its peak memory in MB."""
    jobs = jobs_for(case)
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
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    start, summary = time.perf_counter(), []
    with ProcessPoolExecutor(min(16, len(os.sched_getaffinity(0))), get_context("spawn")) as pool:
        cases = [Case(shape, *group, dtype) for group in reversed(groups) for shape in shapes]  # The slowest first.
        compiled = {case: pool.submit(compile_case, case) for case in cases}
    print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
    for group in groups:
        results = {}
        for shape in shapes:
            case = Case(shape, *group, dtype)
            if (error := compiled[case].exception()) is None:
                results[shape] = measure(case)
            else:
                print(f"FAILED, and left out of the means: {case}: {error!r}", flush=True)
        summary += report(group, results) if results else []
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


def sweep(shapes: list[Shape]) -> None:
    for rule, candidates in SWEEP.items():
        rows = []
        for shape in shapes:
            layer = "AttnVLAD" if rule == "branch_tiles" else "NetVLAD"
            with mock.patch.object(torch, "compile", side_effect=lambda form, **_: form):
                job = jobs_for(Case(shape, layer, autocast=False, backward=True))["ours"]
            graphs = {"shipped": as_graph(job)}
            for candidate in candidates:
                with (
                    mock.patch.object(tuning, rule, return_value=tuning.Tiles(*candidate)),
                    mock.patch.multiple(planner, _routes={}, _faults={}, _warned=set()),
                ):
                    try:
                        graphs[str(candidate)] = as_graph(job)
                    except UserWarning as fault:
                        print(f"{rule} {candidate} on {shape}: {fault}")
            times = interleave(graphs, 30, cold_clock)
            rows.append({"B, D, N, K": str(shape)} | {name: 1e3 * value for name, value in times.items()})
        print_table(f"{rule}, µs with backward", rows)


def sanitize() -> None:
    # Without torch's caching allocator, the sanitizer sees the bounds of each tensor.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
        subprocess.run([*sanitizer, *PYTEST, "tests/kernels/test_memory.py"], env=environment, check=True)


def parse_shape(text: str) -> Shape:
    *sizes, kind = text.split(",")
    return Shape(*map(int, sizes), kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="speed, tests, sanitizer or sweep")
    parser.add_argument("--shapes", nargs="*", type=int, default=range(len(SHAPES)), help="rows of SHAPES")
    parser.add_argument("--shape", action="append", type=parse_shape, default=[], help="a further shape")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of x")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    shapes = [SHAPES[index] for index in arguments.shapes] + arguments.shape
    parts = {
        "speed": partial(speed, shapes, getattr(torch, arguments.dtype)),
        "tests": partial(subprocess.run, [*PYTEST, "-n", "16", "tests/kernels", "tests/test_narrow.py"], check=True),
        "sanitizer": sanitize,
        "sweep": partial(sweep, shapes),
    }
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"expected parts among {list(parts)}, got {sorted(unknown)}")
    print(machine(), flush=True)
    for part in arguments.parts or ["speed"]:
        parts[part]()


if __name__ == "__main__":
    main()
