"""Loading batches so that their content depends on neither the number of processes nor where a run was resumed."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from ..data.folders import report_skipped
from ..data.images import PhotoError
from ..data.samples import Features, Item, Samples
from .workers import Workers


class Batch(NamedTuple):
    """One process's share of a batch. All shares have one size."""

    x: Tensor
    mask: Tensor | None
    numbers: Tensor
    """Each sample's place in its data set, or -1 for filler, which stands in for padding and for broken files."""
    sizes: Tensor | None = None
    """Each image's height and width [B,2], on the CPU, if they differ and `x` is padded."""
    has_filler: bool = True


def create_accelerator() -> Accelerator:
    """Precision is left to `Stage`: accelerate would fix it for the rest of the process."""
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")


class Loader:
    def __init__(self, samples: Samples, accelerator: Accelerator, workers: int | Workers) -> None:
        """`workers` is the most processes to start, or those of another loader, to share."""
        self.samples, self.accelerator = samples, accelerator
        self.labels = samples.labels.to(accelerator.device)
        self.broken: set[str] = set()
        self.workers = workers if isinstance(workers, Workers) else _workers_for(samples, accelerator.device, workers)
        filler = _first_readable(samples)
        self._source = self.workers.add(samples, filler)
        self.sample_shape, self.has_clips = list(filler[0].shape), filler[1] is not None

    def gather(self, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """All processes' values and sample numbers, without filler. This process's values keep their gradient."""
        if self.accelerator.num_processes == 1 and not batch.has_filler:
            return values, batch.numbers  # A selection would make the CPU wait for the GPU.
        parts = list(self.accelerator.gather(values.detach().contiguous()).chunk(self.accelerator.num_processes))
        parts[self.accelerator.process_index] = values
        numbers = self.accelerator.gather(batch.numbers)
        return torch.cat(parts)[numbers >= 0], numbers[numbers >= 0]

    def alter(self, batch: Batch, change: Callable[[Tensor], tuple[Tensor, Tensor]]) -> tuple[Batch, Tensor]:
        """This process's share of what `change` makes of the whole batch, and the second result of `change`."""
        x, real = self.accelerator.gather(batch.x), self.accelerator.gather(batch.numbers) >= 0
        x[real], result = change(x[real])
        return batch._replace(x=x.chunk(self.accelerator.num_processes)[self.accelerator.process_index]), result

    def in_order(self, size: int) -> Iterator[Batch]:
        """Every sample once, unaugmented."""
        return self.load(torch.arange(len(self.samples)).split(size))

    def load(self, batches: Sequence[Tensor], seed: int | None = None, shared: bool = True) -> Iterator[Batch]:
        """This process's share of each batch, or all of it unless `shared`; augmented if there is a `seed`."""
        rank, count = (self.accelerator.process_index, self.accelerator.num_processes) if shared else (0, 1)
        # Not tensors: each would take a file descriptor on its way to a worker that is not forked.
        shares = [_equal_shares(batch.numpy(), count)[rank] for batch in batches]
        for share in self.workers.read(self._source, shares, seed):
            for fault in set(share.faults) - self.broken:
                report_skipped(fault)
                self.broken.add(fault)
            send = partial(Tensor.to, device=self.accelerator.device, non_blocking=True)
            mask = None if share.mask is None else send(share.mask)
            has_filler = bool((share.numbers < 0).any())
            yield Batch(send(share.x), mask, send(share.numbers), share.sizes, has_filler)


@contextmanager
def open_loaders(parts: Sequence[Samples], accelerator: Accelerator, workers: int) -> Iterator[list[Loader]]:
    """A loader for each of `parts`. They share one set of processes, which lasts until the block ends."""
    first = Loader(parts[0], accelerator, workers)
    try:
        yield [first, *(Loader(part, accelerator, first.workers) for part in parts[1:])]
    finally:
        first.workers.stop()


def _equal_shares(numbers: np.ndarray, count: int) -> list[np.ndarray]:
    """Padded with -1, which stands for filler."""
    missing = -len(numbers) % count
    return np.split(np.pad(numbers, (0, missing), constant_values=-1), count)


def _workers_for(samples: Samples, device: torch.device, most: int) -> Workers:
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if hasattr(os, "sched_getaffinity"):  # A cluster's job may be held to a few of the machine's cores.
        cores = min(cores, len(os.sched_getaffinity(0)))
    # A model on the CPU uses every core itself.
    spare = cores - (torch.get_num_threads() if device.type == "cpu" else 1)
    count = 0 if isinstance(samples, Features) else max(0, min(most, spare))
    return Workers(count, pin=device.type == "cuda")


def _first_readable(samples: Samples) -> Item:
    fault: object = "there are none"
    for number in range(len(samples)):
        try:
            return samples.load(number, False)
        except PhotoError as error:
            fault = error
    raise ValueError(f"expected at least one readable sample for training and for validation: {fault}")
