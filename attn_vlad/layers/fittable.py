"""Whether a module still has to be fitted to data."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .recorded import Resettable
from .weights import plain_name

_REMEMBERED_VALUES = 64


class Fittable(Resettable):
    """A module that should be set from data before use.

    `needs_fitting` is true from its construction until it is fitted, set to False, or given other weights. Training,
    loading and copying all count, so nothing that a user has put there is fitted over.
    """

    _start: dict[str, Tensor] | None = None
    """While it needs fitting: some of each parameter's values at the time that this was recorded."""

    @property
    def can_be_fitted(self) -> bool:
        return True

    @property
    def needs_fitting(self) -> bool:
        """Whether `init_from_data` is still due. Other weights, by training or loading, end that too."""
        if self._start is None:
            return False
        return all(_is_unchanged(start, _first_values(attrgetter(name)(self))) for name, start in self._start.items())

    @needs_fitting.setter
    def needs_fitting(self, value: bool) -> None:
        self._start = None
        if value:
            names = (plain_name(name) for name, _ in self.named_parameters())
            self._start = {name: _first_values(attrgetter(name)(self)).clone() for name in names}

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.needs_fitting = self.can_be_fitted

    def _constructed(self) -> None:
        super()._constructed()
        self.needs_fitting = self.can_be_fitted


def _first_values(weight: Any) -> Tensor:
    return weight.detach().flatten()[:_REMEMBERED_VALUES]


def _is_unchanged(start: Tensor, now: Tensor) -> bool:
    """But for a cast to a 16-bit dtype."""
    if start.is_meta or now.is_meta:
        return now.is_meta
    return start.shape == now.shape and torch.allclose(now.float().cpu(), start.float().cpu(), rtol=2**-8, atol=1e-7)
