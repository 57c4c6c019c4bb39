"""Describing photos on several processes under torchrun. The first process alone reads and writes the index."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch
from torch import distributed

from ...data.images import PhotoError
from ...models import load_model
from .encoded import Encoded, Input
from .encoder import Encoder, choose_device
from .loading import CHUNK, chunks


class Team:
    """The first process's view of all processes. It encodes like an `Encoder`."""

    def __init__(self, device: torch.device, full_precision: bool) -> None:
        self.device, self._full_precision = device, full_precision
        self._size = distributed.get_world_size()

    def join(self, encoder: Encoder, network: Path) -> Self:
        """Send the model's files, so that the others need to see the photos only."""
        self._encoder, self._sent = encoder, encoder.vocabulary
        _exchange([("model", {file.name: file.read_bytes() for file in network.iterdir()}, self._sent)] * self._size)
        return self

    def encode(
        self, photos: Iterable[Input], keep_features: bool = False, keep_patches: bool = True
    ) -> Iterator[list[Encoded | PhotoError]]:
        for chunk in chunks(photos, 2 * CHUNK * self._size):
            changed = self._encoder.vocabulary if self._encoder.vocabulary != self._sent else None
            self._sent = self._encoder.vocabulary
            step = math.ceil(len(chunk) / self._size)
            shares = [
                (chunk[rank * step : (rank + 1) * step], keep_features, keep_patches) for rank in range(self._size)
            ]
            _, own_share, _ = _exchange([("photos", share, changed) for share in shares])
            gathered: list[Any] = [None] * self._size
            distributed.gather_object(_encode(self._encoder, *own_share), gathered)
            yield [result for results in gathered for result in results]

    def serve(self) -> None:
        """What every other process does until the first one is finished."""
        while (message := _exchange(None)) is not None:
            kind, content, vocabulary = message
            if kind == "model":
                with tempfile.TemporaryDirectory() as folder:
                    for name, data in content.items():
                        Path(folder, name).write_bytes(data)
                    self._encoder = Encoder(load_model(folder), self.device, self._full_precision)
            self._encoder.use_vocabulary(vocabulary)
            if kind == "photos":
                distributed.gather_object(_encode(self._encoder, *content))


@contextmanager
def launched_team(device: str | None, full_precision: bool) -> Iterator[Team | None]:
    """The team that torchrun or accelerate started, or None for a lone process. All but the first must `serve`."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield None
        return
    if device in (None, "cuda") and torch.cuda.is_available():
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
    # Imported later, its dependencies would hold on to the process group, which can then abort the process at exit.
    import_module("timm")
    # The others wait while the first lists the folder, which may take hours on a network drive.
    distributed.init_process_group("gloo", timeout=timedelta(days=1))
    try:
        yield Team(choose_device(device), full_precision)
    except (OSError, ValueError):
        _dismiss()  # A user's mistake is for the first process alone to report.
        raise
    else:
        _dismiss()
    finally:
        distributed.destroy_process_group()


def _dismiss() -> None:
    if is_first():
        _exchange([None] * distributed.get_world_size())


def is_first() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


def _exchange(messages: list[Any] | None) -> Any:
    received = [None]
    distributed.scatter_object_list(received, messages)
    return received[0]


def _encode(
    encoder: Encoder, photos: list[Input], keep_features: bool, keep_patches: bool
) -> list[Encoded | PhotoError]:
    return [result for results in encoder.encode(photos, keep_features, keep_patches) for result in results]
