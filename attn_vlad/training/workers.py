"""The processes that read and augment samples. They last for a whole run, and serve all of its data sets."""

import multiprocessing
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import DataLoader, Dataset, default_collate

from ..data.images import PhotoError
from ..data.samples import Item, Samples


class Share(NamedTuple):
    """The fields of a `Batch`, on the CPU, and what was wrong with its broken files."""

    x: Tensor
    mask: Tensor | None
    numbers: Tensor
    sizes: Tensor | None
    faults: list[str]


def derived_seed(*numbers: int) -> int:
    """A seed that depends on all `numbers`. Python's hash of integers is the same in every process."""
    return hash(numbers) % 2**32


class Workers:
    """`count` processes, or with 0 the caller's own. Each reads two shares ahead, into pinned memory if `pin`."""

    def __init__(self, count: int, pin: bool) -> None:
        self.count, self._pin, self._reader = count, pin, _Reader()
        # The sampler: it stays in this process, and sends each worker its next job.
        self._jobs: list[tuple[int, np.ndarray, int | None]] = []
        self._loader: DataLoader | None = None
        self._reading: object = None

    def add(self, samples: Samples, filler: Item) -> int:
        """The number by which `read` knows `samples`."""
        self.stop()  # Running workers would not know them.
        self._reader.sources.append((samples, filler))
        return len(self._reader.sources) - 1

    def read(self, source: int, shares: Sequence[np.ndarray], seed: int | None) -> Iterator[Share]:
        """Each share of sample numbers, augmented if there is a `seed`. A new reading ends the one before it."""
        self._jobs[:] = [(source, share, seed) for share in shares]
        self._reading = reading = object()
        if self._loader is None:
            self._loader = DataLoader(
                self._reader,
                batch_size=None,
                sampler=self._jobs,
                num_workers=self.count,
                persistent_workers=self.count > 0,
                pin_memory=self._pin,
                generator=torch.Generator(),
                multiprocessing_context=_start_method() if self.count > 0 else None,
            )
        for share in self._loader:
            yield share
            if self._reading is not reading:
                raise RuntimeError("the workers have since been given other batches to read")

    def stop(self) -> None:
        """DataLoader ends its workers when the last reference to it goes."""
        self._loader = None


def _start_method() -> str:
    """Linux's default is a fork server. Its workers would each run the user's script again, and copy the samples."""
    method = multiprocessing.get_start_method()
    return "fork" if method == "forkserver" and sys.platform == "linux" else method


class _Reader(Dataset):
    def __init__(self) -> None:
        self.sources: list[tuple[Samples, Item]] = []

    def __getitem__(self, job: Any) -> Share:
        source, share, seed = job
        samples, filler = self.sources[source]
        numbers, items, faults = torch.tensor(share), [], list[str]()
        for slot, number in enumerate(numbers.tolist()):
            if seed is not None:
                torch.default_generator.manual_seed(derived_seed(seed, number))
            try:
                items.append(filler if number < 0 else samples.load(number, seed is not None))
            except PhotoError as error:
                items.append(filler)
                faults += error.args
                numbers[slot] = -1
        inputs, masks = zip(*items, strict=True)
        sizes = None
        if len({x.shape for x in inputs}) > 1:
            sizes = torch.tensor([x.shape[-2:] for x in inputs])
            height, width = sizes.amax(0).tolist()
            inputs = tuple(pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2])) for x in inputs)
        return Share(_stacked(inputs), None if masks[0] is None else torch.stack(masks), numbers, sizes, faults)


def _stacked(inputs: Sequence[Tensor]) -> Tensor:
    """In a worker, straight into shared memory. Images stay channels-last, as decoders give and backbones take them."""
    if inputs[0].ndim == 3 and not inputs[0].is_floating_point():
        return default_collate([x.permute(1, 2, 0) for x in inputs]).permute(0, 3, 1, 2)
    return default_collate(list(inputs))
