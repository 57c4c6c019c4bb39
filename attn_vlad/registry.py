"""Classes by name, from this package, from the user's program, or from an installed package's entry points."""

from collections.abc import Callable
from importlib.metadata import entry_points


class NotRegisteredError(ValueError):
    """Neither the program nor an installed package has given a class this name."""


class Registry[T]:
    """The subclasses of `base` that have a name. `kind` is a word such as "pool"."""

    def __init__(self, kind: str, base: type[T]) -> None:
        self._kind, self._base, self._group = kind, base, f"attn_vlad.{kind}s"
        self._classes: dict[str, type[T]] = {}

    def register[Subclass: type](self, name: str) -> Callable[[Subclass], Subclass]:
        if not isinstance(name, str):
            raise TypeError(f'expected a name, as in @register_{self._kind}("my_{self._kind}"), got {name!r}')

        def add(new: Subclass) -> Subclass:
            if self._base not in getattr(new, "__mro__", ()):
                raise TypeError(f"expected the {self._kind} {name!r} to be a subclass of av.{self._base.__name__}")
            # A notebook's cell may define its class again.
            if (old := self._classes.get(name)) is not None and _path(old) != _path(new):
                raise ValueError(f"the name {name!r} is taken by the {self._kind} {_path(old)}")
            self._classes[name] = new
            return new

        return add

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self._classes, *sorted(entry_points(group=self._group).names)]))

    def __contains__(self, name: object) -> bool:
        return name in self._classes or name in self.names()

    def __getitem__(self, name: str) -> type[T]:
        """A name only ever chooses among what the program or an installed package has registered."""
        if name not in self._classes:
            for entry in entry_points(group=self._group, name=name):
                try:
                    loaded = entry.load()
                except Exception as error:  # Importing runs that package's code.
                    raise ValueError(
                        f"the {self._kind} {name!r} comes from {entry.value}, which failed to import: {error!r}"
                    ) from error
                self.register(name)(loaded)
        if name not in self._classes:
            raise NotRegisteredError(
                f"the {self._kind} {name!r} is not registered: expected one of {self.names()}. For another, import the "
                f"module that calls register_{self._kind}({name!r}), or install the package that provides it"
            )
        return self._classes[name]

    def name_of(self, kind: type) -> str | None:
        """The name of this very class. A subclass computes something else, and needs its own."""
        for name, known in self._classes.items():
            if _path(known) == _path(kind):
                return name
        spelt = f"{kind.__module__}:{kind.__qualname__}"
        return next((entry.name for entry in entry_points(group=self._group) if entry.value == spelt), None)


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
