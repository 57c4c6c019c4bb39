"""The `attn-vlad` command. It parses and prints; each command imports what it needs, so `--help` is instant."""

import gc
import os
import sys

import typer

from ..extras import MissingExtraError
from .commands import app
from .output import say, set_up_terminal


def start() -> None:
    """`main` in a process of its own. Collecting garbage less often shortens the imports."""
    gc.set_threshold(20_000, 50)
    main()


def main() -> None:
    """Run the command line. A user's mistake ends in one line and a non-zero status."""
    set_up_terminal()
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="attn-vlad", standalone_mode=False))
    except typer.TyperException as error:
        _fail(f"{error.format_message()} See attn-vlad --help.", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, ValueError, MissingExtraError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    say(f"error: {' '.join(message.split())}")
    sys.exit(status)
