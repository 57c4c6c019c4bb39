"""One error for weights that cannot be fetched."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Around a library call that may download. A wrong argument keeps its own error."""
    try:
        yield
    except (TypeError, ValueError, AssertionError):
        raise
    except Exception as error:  # Each HTTP client, and each reader of a cut-off file, has exceptions of its own.
        raise OSError(f"cannot load {name}: {type(error).__name__}: {error}") from error
