"""Progress on the terminal, and logs for TensorBoard."""

import logging
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console
from rich.progress import track

from ..extras import require


class Reporter:
    """Silent unless it has a folder, which only the first process does."""

    def __init__(self, folder: Path | None) -> None:
        self._console = Console(stderr=True)
        self._writer = None
        if folder is not None:
            require("tensorboard", "train")
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(str(folder / "logs"))

    def track[T](self, items: Iterable[T], total: int, label: str) -> Iterable[T]:
        if self._writer is None or not self._console.is_terminal:
            return items
        return track(items, label, total, console=self._console, transient=True)

    def say(self, message: str) -> None:
        if self._writer is not None:
            logging.getLogger("attn_vlad").info(message)

    def record(self, step: int, values: dict[str, float]) -> None:
        if self._writer is not None:
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)
            self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
