"""Loading batches so that their content depends on neither the number of processes nor where a run was resumed."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Dataset

from ..data.folders import report_skipped
from ..data.images import PhotoError
from ..data.samples import Features, Item, Samples


class Batch(NamedTuple):
    """One process's share of a batch. All shares have one size."""

    x: Tensor
    mask: Tensor | None
    numbers: Tensor
    """Each sample's place in its data set, or -1 for filler, which stands in for padding and for broken files."""
    sizes: Tensor | None = None
    """Each image's height and width [B,2], on the CPU, if they differ and `x` is padded."""


def create_accelerator() -> Accelerator:
    """Precision is left to `Stage`: accelerate would fix it for the rest of the process."""
    return Accelerator(cpu=not torch.cuda.is_available(), mixed_precision="no")


def mix(*numbers: int) -> int:
    """A seed that depends on all `numbers`. Python's hash of integers is the same in every process."""
    return hash(numbers) % 2**32


class Loader:
    def __init__(self, samples: Samples, accelerator: Accelerator, workers: int) -> None:
        self.samples, self.accelerator = samples, accelerator
        self.labels = samples.labels.to(accelerator.device)
        self.broken: set[str] = set()
        # A model on the CPU uses every core itself.
        busy = torch.get_num_threads() if accelerator.device.type == "cpu" else 1
        spare = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - busy
        self._workers = 0 if isinstance(samples, Features) else max(0, min(workers, spare))
        self._filler = _first_readable(samples)
        self.sample_shape, self.has_clips = list(self._filler[0].shape), self._filler[1] is not None

    def gather(self, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """All processes' values and sample numbers, without filler. This process's values keep their gradient."""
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
        shares = [
            np.split(np.pad(batch.numpy(), (0, -len(batch) % count), constant_values=-1), count)[rank]
            for batch in batches
        ]
        device = self.accelerator.device
        loader = DataLoader(
            _Shares(self.samples, shares, seed, self._filler),
            batch_size=None,
            num_workers=self._workers,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )
        for (x, mask, numbers, sizes), faults in loader:
            for fault in set(faults) - self.broken:
                report_skipped(fault)
                self.broken.add(fault)
            x, numbers = x.to(device, non_blocking=True), numbers.to(device, non_blocking=True)
            yield Batch(x, None if mask is None else mask.to(device), numbers, sizes)


class _Shares(Dataset):
    def __init__(self, samples: Samples, shares: list[np.ndarray], seed: int | None, filler: Item) -> None:
        self._samples, self._shares, self._seed, self._filler = samples, shares, seed, filler

    def __len__(self) -> int:
        return len(self._shares)

    def __getitem__(self, place: int) -> tuple[Batch, list[str]]:
        numbers, items, faults = torch.tensor(self._shares[place]), [], list[str]()
        for slot, number in enumerate(numbers.tolist()):
            if self._seed is not None:
                torch.default_generator.manual_seed(mix(self._seed, number))
            try:
                items.append(self._filler if number < 0 else self._samples.load(number, self._seed is not None))
            except PhotoError as error:
                items.append(self._filler)
                faults += error.args
                numbers[slot] = -1
        inputs, masks = zip(*items, strict=True)
        sizes = None
        if len({x.shape for x in inputs}) > 1:
            sizes = torch.tensor([x.shape[-2:] for x in inputs])
            height, width = sizes.amax(0).tolist()
            inputs = tuple(pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2])) for x in inputs)
        return Batch(torch.stack(inputs), None if masks[0] is None else torch.stack(masks), numbers, sizes), faults


def _first_readable(samples: Samples) -> Item:
    fault: object = "there are none"
    for number in range(len(samples)):
        try:
            return samples.load(number, False)
        except PhotoError as error:
            fault = error
    raise ValueError(f"expected at least one readable sample for training and for validation: {fault}")
