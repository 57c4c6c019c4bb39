"""Interleaved timing, peak memory and tables, for every benchmark."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler otherwise logs each start and stop.

type Job = Callable[[], object]


def wall_clock(job: Job) -> float:
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def interleave(
    jobs: Mapping[str, Job], rounds: int = 15, clock: Callable[[Job], float] = wall_clock, budget: float = 1.0
) -> dict[str, float]:
    """Each job's median time in ms. Jobs take turns; a slow one sits out after three turns and `budget` seconds."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        job()
    for _ in range(rounds):
        for name, job in jobs.items():
            if len(times[name]) < 3 or sum(times[name]) < budget:
                # An untimed call first, so that no job pays for the caches and heap that its predecessor left.
                if not times[name] or times[name][-1] < budget / 10:
                    job()
                times[name].append(clock(job))
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def peak_bytes(job: Job, device: str = "cpu") -> int:
    """The most tensor memory that `job` holds at once, beyond what was held before."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        job()
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def machine() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({capability}), {torch.get_num_threads()} threads{gpu}, torch {torch.__version__}"


def print_table(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    """A Markdown table with the first row's keys as its header."""

    def line(cells: Iterable[object]) -> None:
        texts = (f"{cell:.{2 if abs(cell) < 10 else 1}f}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("| " + " | ".join(texts) + " |", flush=True)

    print(f"\n{title}\n")
    line(rows[0])
    line(["---"] * len(rows[0]))
    for row in rows:
        line(row.get(key, "–") for key in rows[0])
