"""Keeping FAISS and torch apart. On macOS and Windows each brings its own OpenMP, and two in one process crash."""

import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, cast

import torch

from ...extras import require
from . import faiss_index
from .faiss_index import FaissIndex

SHARES_A_PROCESS = sys.platform == "linux"


def check_installed() -> None:
    """Without loading FAISS."""
    if find_spec("faiss") is None:
        require("faiss", "retrieval")


def new_index() -> FaissIndex:
    check_installed()
    threads = torch.get_num_threads()
    return FaissIndex(threads) if SHARES_A_PROCESS else cast(FaissIndex, FaissProcess(threads))


class FaissProcess:
    """A `FaissIndex` in a child process, which ends with this object. Drop it once a call has been interrupted."""

    def __init__(self, threads: int) -> None:
        # Not multiprocessing, whose children run the user's script again, and so import torch.
        command = [sys.executable, "-P", faiss_index.__file__, str(threads)]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, _stop, self._child)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def _call(self, method: str, *arguments: Any) -> Any:
        requests, replies = self._child.stdin, self._child.stdout
        assert requests is not None
        assert replies is not None
        try:
            pickle.dump((method, arguments), requests, protocol=5)
            requests.flush()
            reply = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ChildProcessError("the process that runs FAISS has ended; is there enough memory?") from error
        if isinstance(reply, Exception):
            raise reply
        return reply


def _stop(child: subprocess.Popen) -> None:
    with suppress(OSError), child:  # Closes the pipes, and waits.
        child.kill()
