"""A bound on the memory that all threads, or all of a loader's workers, spend on decoding at one time."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.utils.data import get_worker_info

BUDGET = 2 << 30


class _Budget:
    def __init__(self) -> None:
        self._free, self._changed = BUDGET, threading.Condition()
        # Only one thread waits for room, so small photos cannot keep a large one out.
        self._queue = threading.Lock()

    def take(self, size: int) -> None:
        with self._queue, self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size

    def give_back(self, size: int) -> None:
        with self._changed:
            self._free += size
            self._changed.notify()


# By process, since a fork copies the shares of threads that it leaves behind.
_budgets: dict[int, _Budget] = {}


@contextmanager
def reserved(size: int) -> Iterator[None]:
    """Wait until `size` bytes are free. More than the whole budget waits until it is alone."""
    budget, size = _budgets.setdefault(os.getpid(), _Budget()), min(size, BUDGET)
    budget.take(size)
    try:
        with _turn_among_workers(size):
            yield
    finally:
        budget.give_back(size)


def _turn_among_workers(size: int) -> Any:
    """A loader's workers each have an equal share, and take turns to exceed it. A dead worker's lock is released."""
    worker = get_worker_info()
    if worker is None or size <= BUDGET // worker.num_workers:
        return nullcontext()
    return FileLock(Path(tempfile.gettempdir()) / f"attn_vlad-decoding-{os.getppid()}.lock")
