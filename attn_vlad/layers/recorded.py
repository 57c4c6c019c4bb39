"""Modules that remember their constructor's arguments, and so can be saved, built again and reset."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .weights import set_weight


class Recorded(nn.Module):
    """A module whose constructor's arguments are kept in `arguments`, with the defaults filled in."""

    arguments: dict[str, Any]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    def _constructed(self) -> None:
        """Called after each constructor, of which the subclass's ends last."""


class Resettable(Recorded):
    """A module whose constructor is its one initialiser."""

    _built_on_meta = False
    _initialized_by_transformers = False

    def reset_parameters(self) -> None:
        """Give every parameter and buffer, those of submodules too, the values of a new module."""
        self._reset(lambda tensor: True)

    def rebuilt(self) -> Self:
        """A new module like this one, with new weights, on the CPU."""
        with torch.device("cpu"):
            return parametrize.type_before_parametrizations(self)(**self.arguments)

    def _constructed(self) -> None:
        self._built_on_meta = any(parameter.is_meta for parameter in self.parameters())

    @torch.no_grad()
    def _reset(self, is_chosen: Callable[[Tensor], bool]) -> None:
        fresh = self.rebuilt()
        for name, value in chain(fresh.named_parameters(), fresh.named_buffers()):
            if is_chosen(attrgetter(name)(self)):
                set_weight(self, name, value)

    # transformers builds a model on the meta device, loads what the checkpoint has, and initialises only the kinds of
    # modules that it knows. It never calls `reset_parameters`: setting this flag is its only word to any other module.

    @property
    def _is_hf_initialized(self) -> bool:
        return self._initialized_by_transformers

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        self._initialized_by_transformers = value
        if value and self._built_on_meta and not any(parameter.is_meta for parameter in self.parameters()):
            self._built_on_meta = False
            loaded = [getattr(parameter, "_is_hf_initialized", False) for parameter in self.parameters()]
            if not any(loaded):
                self.reset_parameters()
            elif not all(loaded):
                self._reset(lambda tensor: not getattr(tensor, "_is_hf_initialized", False))


def accepts(kind: type, name: str) -> bool:
    """Whether the constructor takes this keyword, itself or by handing its `**options` to a base class that does."""
    for parameters in _signatures(kind):
        if name in parameters:
            return True
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return False
    return False


def _signature(constructor: Callable[..., None]) -> inspect.Signature:
    """Without evaluating annotations, which may name the class itself or an import for type checkers only."""
    if sys.version_info < (3, 14):
        return inspect.signature(constructor)
    from annotationlib import Format

    return inspect.signature(constructor, annotation_format=Format.STRING)


def _signatures(kind: type) -> Iterator[Any]:
    return (_signature(vars(base)["__init__"]).parameters for base in kind.__mro__ if "__init__" in vars(base))


def _recording(constructor: Callable[..., None]) -> Callable[..., None]:
    signature = _signature(constructor)

    @functools.wraps(constructor)
    def record(self: Recorded, /, *positional: Any, **named: Any) -> None:
        constructor(self, *positional, **named)
        bound = signature.bind(self, *positional, **named)
        bound.apply_defaults()
        arguments: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[1:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                arguments |= value
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                # They went to the base class, whose constructor has just recorded them by name.
                if value:
                    arguments |= dict(list(self.arguments.items())[: len(value)])
            else:
                arguments[name] = value
        # Not by assignment, which would register a module or parameter among them a second time.
        vars(self)["arguments"] = arguments
        self._constructed()

    return record
