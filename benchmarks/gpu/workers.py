"""Compiling on all cores at once, and then timing one task at a time in the process that compiled it."""

import os
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from itertools import cycle
from multiprocessing import get_context
from typing import Any

import torch

_prepared: dict[Hashable, Any] = {}


def measure_all(tasks: Sequence[Hashable], prepare: Callable, measure: Callable) -> dict[Any, Any]:
    """`measure(prepare(task))` by task. One that fails is named, and left out."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    start, results = time.perf_counter(), {}
    with ExitStack() as stack:
        count = min(16, len(os.sched_getaffinity(0)), len(tasks))
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(count)]
        owners = dict(zip(tasks, cycle(workers)))
        preparing = {task: worker.submit(_prepare, prepare, task) for task, worker in owners.items()}
        wait(preparing.values())
        print(f"compiled in {time.perf_counter() - start:.0f} s", flush=True)
        for task, worker in owners.items():
            try:
                preparing[task].result()
                results[task] = worker.submit(_measure, measure, task).result()
            except Exception as error:
                print(f"FAILED, and left out: {task}: {error!r}", flush=True)
    print(f"done in {time.perf_counter() - start:.0f} s", flush=True)
    return results


def _prepare(prepare: Callable, task: Hashable) -> None:
    torch.set_num_threads(1)
    # All compiled forms share one function's cache. Past its limit, they would run eagerly.
    torch._dynamo.config.recompile_limit = 256
    _prepared[task] = prepare(task)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _measure(measure: Callable, task: Hashable) -> Any:
    result = measure(_prepared.pop(task))
    torch.cuda.empty_cache()
    return result
