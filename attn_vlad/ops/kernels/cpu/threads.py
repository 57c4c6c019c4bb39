"""Running a kernel on PyTorch's own threads, and sharing its work among them."""

import ctypes
from array import array
from collections.abc import Sequence

from llvmlite import ir

from ... import private
from .language import INTEGER, Count, Function, Value, builder, call, minimum, when

_OPENMP = private.openmp()
_OPENMP.GOMP_parallel.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_uint, ctypes.c_uint]
_OPENMP.GOMP_parallel.restype = None


def run(kernel: Function, arguments: Sequence[int], threads: int) -> None:
    """Call `kernel` on each of `threads`, with the address of its `arguments`."""
    packed = array("q", arguments)
    address, _ = packed.buffer_info()
    if threads == 1:
        kernel.run(address)
    else:
        _OPENMP.GOMP_parallel(kernel.address, address, threads, 0)


class Crew:
    """A thread's place in a kernel. The workers form teams, and a team takes one sample at a time."""

    def __init__(self, workers: Value, team_size: Value) -> None:
        # OpenMP may grant fewer threads than were asked for.
        granted = minimum(workers, _ask("omp_get_num_threads"))
        self.team_size = minimum(team_size, granted)
        self.teams = granted // self.team_size
        self.workers = self.teams * self.team_size
        self.thread = _ask("omp_get_thread_num")
        self.is_working = self.thread < self.workers
        self.team, self.member = self.thread // self.team_size, self.thread % self.team_size
        self.leads_team = self.member.equals(0)

    def share_in_team(self, count: Count) -> tuple[Value, Value]:
        """The start and end of this thread's part of `count` things."""
        return self.member * count // self.team_size, (self.member + 1) * count // self.team_size

    def share_among_all(self, count: Count) -> tuple[Value, Value]:
        return self.thread * count // self.workers, (self.thread + 1) * count // self.workers

    def wait_for_all(self) -> None:
        """Every thread must come by here, working or not."""
        call(_address("GOMP_barrier"), result=ir.VoidType())

    def wait_for_team(self) -> None:
        with when(self.team_size > 1):
            self.wait_for_all()


def _ask(name: str) -> Value:
    return Value(builder().sext(call(_address(name), result=ir.IntType(32)).node, INTEGER))


def _address(name: str) -> int:
    return ctypes.cast(getattr(_OPENMP, name), ctypes.c_void_p).value or 0
