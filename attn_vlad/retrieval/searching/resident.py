"""Descriptors that stay on a GPU between queries. Reading them from the catalogue takes longer than scoring them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...ops import full_precision
from .adaptation import Adaptation

_MAX_BYTES = 512 << 20


class Resident:
    """Each descriptor is read when a query first proposes it. Once they fill `_MAX_BYTES`, all are dropped."""

    # Descriptors that are scored at once.
    BLOCK = 1024

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._descriptors: dict[int, Tensor] = {}
        self._adapted: tuple[Adaptation, Adaptation] | None = None

    def scores(
        self, adaptation: Adaptation, directions: Tensor, rows: Sequence[int], read: Callable[[Sequence[int]], Tensor]
    ) -> Tensor:
        """`adaptation.scores` [len(rows), n] of what `read` gives for `rows`, with both ends on the CPU."""
        if self._adapted is None or self._adapted[0] is not adaptation:
            self._adapted = adaptation, adaptation.to(self._device)
        if (len(self._descriptors) + len(rows)) * adaptation.centre.nbytes > _MAX_BYTES:
            self._descriptors.clear()
        if new := [row for row in rows if row not in self._descriptors]:
            self._descriptors.update(zip(new, read(new).to(self._device).unbind(), strict=True))
        descriptors = torch.stack([self._descriptors[row] for row in rows])
        with full_precision(descriptors):
            return self._adapted[1].scores(directions.to(self._device), descriptors).cpu()
