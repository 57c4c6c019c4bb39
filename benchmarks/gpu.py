"""The Triton kernels on a GPU: tests, timings in bf16, and a sweep of tile sizes.

    python -m benchmarks.gpu [PART ...] [--shapes 0 3]

It needs torch, triton, pytest and hypothesis. Without a PART it runs "tests", "netvlad" and "attn".
"""

import argparse
import subprocess
import sys
from functools import partial
from statistics import geometric_mean
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from attn_vlad.ops.kernels import plans

from . import baselines
from .layers import Shape, as_job, build_layers
from .timing import Job, interleave, machine, peak_bytes, print_table

SHAPES = [
    Shape(64, 512, 1200, 64),
    Shape(256, 512, 49, 64),
    Shape(64, 768, 529, 64, "tokens"),
    Shape(16, 512, 4900, 64),
    Shape(32, 2048, 196, 32),
    Shape(1, 512, 3072, 64),
]
TESTS = [sys.executable, "-m", "pytest", "-q", "tests/test_kernels.py", "-m", "not slow"]
# Candidates for each rule in `plans`: BLOCK_N, BLOCK_D, num_warps, num_stages. None stands for two passes.
SWEEP = {
    "one_pass_tiles": [None, (16, 512, 8, 4), (32, 512, 8, 3), (64, 512, 8, 2)],
    "assign_tiles": [(64, 64, 4, 4), (64, 32, 4, 4), (128, 32, 4, 4), (128, 64, 8, 3)],
    "sum_tiles": [(64, 64, 4, 4), (32, 128, 4, 4), (64, 128, 8, 4), (64, 256, 8, 3)],
    "backward_tiles": [(64, 64, 4, 2), (64, 64, 8, 3), (128, 64, 8, 2), (64, 128, 8, 2)],
}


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


def microseconds(jobs: dict[str, Job], graphs: bool) -> dict[str, float]:
    times = (
        interleave({name: as_graph(job) for name, job in jobs.items()}, 30, cold_clock)
        if graphs
        else interleave(jobs, 30)
    )
    return {name: 1e3 * value for name, value in times.items()}


def jobs_for(shape: Shape, attention: bool, backward: bool) -> dict[str, Job]:
    torch.manual_seed(0)
    x = shape.tensor("cuda", torch.bfloat16)
    ours, fused = (build_layers(shape, x)[attention].bfloat16() for _ in range(2))
    ours.backend, fused.backend = "triton", "torch"
    plain = partial(baselines.attention if attention else baselines.matmul, ours)
    return {
        "triton": as_job(ours, ours, x, backward),
        "fused PyTorch": as_job(fused, fused, x, backward),
        "eager": as_job(plain, ours, x, backward),
        "compiled": as_job(torch.compile(plain, dynamic=False), ours, x, backward),
        "compiled conv": as_job(torch.compile(partial(plain, conv=True), dynamic=False), ours, x, backward),
        "copy of x": partial(torch.empty_like(x).copy_, x),
    }


def compare(shapes: list[Shape], attention: bool) -> None:
    for backward in (False, True):
        tables: dict[str, list[dict]] = {"graph replay, cold L2": [], "ordinary calls": []}
        for shape in shapes:
            torch.compiler.reset()
            jobs = jobs_for(shape, attention, backward)
            for graphs, rows in zip((True, False), tables.values(), strict=True):
                times = microseconds(jobs, graphs)
                times["compiled"] = min(times["compiled"], times.pop("compiled conv"))
                rows.append(
                    {"B, D, N, K": str(shape), **times, "compiled / triton": times["compiled"] / times["triton"]}
                )
            rows[-1]["memory: triton / eager"] = peak_bytes(jobs["triton"], "cuda") / peak_bytes(jobs["eager"], "cuda")
        for name, rows in tables.items():
            mean = {
                "B, D, N, K": "geometric mean",
                "compiled / triton": geometric_mean(r["compiled / triton"] for r in rows),
            }
            title = (
                f"{'AttnVLAD' if attention else 'NetVLAD'}, {'with backward' if backward else 'forward'}, {name}, µs"
            )
            print_table(title, [*rows, mean])


def sweep(shapes: list[Shape]) -> None:
    for rule, candidates in SWEEP.items():
        rows = []
        for shape in shapes:
            job = jobs_for(shape, attention=False, backward=rule == "backward_tiles")["triton"]
            graphs = {"shipped": as_graph(job)}
            for candidate in candidates:
                if rule == "one_pass_tiles" and shape.dim > 512:
                    continue
                try:
                    with mock.patch.object(plans, rule, return_value=candidate and plans.Tiles(64, *candidate)):
                        graphs[str(candidate)] = as_graph(job)
                except OutOfResources:
                    continue
            times = interleave(graphs, 30, cold_clock)
            rows.append({"B, D, N, K": str(shape)} | {name: 1e3 * value for name, value in times.items()})
        print_table(f"{rule}, µs", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="tests, sanitizer, netvlad, attn or sweep")
    parser.add_argument("--shapes", nargs="+", type=int, default=range(len(SHAPES)), help="rows of SHAPES")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    shapes = [SHAPES[index] for index in arguments.shapes]
    # Without torch's caching allocator, the sanitizer sees the bounds of each tensor.
    sanitizer = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", "--error-exitcode=1"]
    parts = {
        "tests": partial(subprocess.run, TESTS, check=True),
        "sanitizer": partial(subprocess.run, [*sanitizer, *TESTS, "-k", "bfloat16 or degenerate"], check=True),
        "netvlad": partial(compare, shapes, attention=False),
        "attn": partial(compare, shapes, attention=True),
        "sweep": partial(sweep, shapes),
    }
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"expected parts among {list(parts)}, got {sorted(unknown)}")
    print(machine(), flush=True)
    for part in arguments.parts or ["tests", "netvlad", "attn"]:
        parts[part]()


if __name__ == "__main__":
    main()
