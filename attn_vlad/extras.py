"""Optional dependencies."""

from importlib import import_module
from typing import Any


class MissingExtraError(ImportError):
    pass


def require(module: str, extra: str) -> Any:
    """`module`, or an error that gives the command that installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise MissingExtraError(
            f'this needs {error.name}: in a clone of attn_vlad, run pip install ".[{extra}]"'
        ) from error
