"""The kernels, threads and buffers of one call, worked out once for each shape."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...operands import Inputs
from ..variants import Formula, Sizes, dense_like
from . import language, passes, threads
from .buffers import saved
from .language import Function, Processor, Value
from .memory import addresses, allocate, scratch
from .operands import Numbers, Operands

# Multiply-adds that repay waking a thread.
MIN_WORK = 500_000
# What a sample costs each member of its team whatever its share, in positions.
_COST_OF_A_SAMPLE = 16
_NO_GRADIENTS = (0,) * len(Inputs._fields)
# Two threads would each compile a shared routine, and the cache would free the one that a kernel already calls.
_compiling = Lock()


class Kernel(NamedTuple):
    function: Function
    scratch_size: int


@cache
def compile_kernel(body: Callable[..., None], formula: Formula, positions_adjacent: bool, _: Processor) -> Kernel:
    sizes = []

    def kernel(arguments: Value) -> None:
        operands = Operands(formula, positions_adjacent, arguments)
        crew = threads.Crew(operands.numbers.workers, operands.numbers.team_size)
        arena = operands.scratch(crew.thread)
        body(operands, crew, arena)
        sizes.append(arena.size)

    with _compiling:
        return Kernel(Function(kernel, 1), *sizes)


def choose_team_size(samples: int, positions: int, workers: int) -> int:
    """How many workers share a sample, so that the last of them finishes soonest."""

    def time(size: int) -> float:
        return math.ceil(samples / (workers // size)) * (positions / size + _COST_OF_A_SAMPLE)

    return min(range(1, min(workers, positions) + 1), key=time)


class Plan:
    """A layer's kernels at given sizes. `like_x` has the shape and strides of x, and needs no data."""

    def __init__(
        self, formula: Formula, positions_adjacent: bool, sizes: Sizes, like_x: Tensor, channels_first: bool
    ) -> None:
        self._sizes, self._output_shape, self._dtype = sizes, (sizes.samples, formula.size), formula.dtype()
        self._forward = compile_kernel(passes.forward, formula, positions_adjacent, language.PROCESSOR)
        if formula.wanted:
            self._backward = compile_kernel(passes.backward, formula, positions_adjacent, language.PROCESSOR)
        self._shape, self._dense_strides = like_x.shape, dense_like(like_x, channels_first).stride()
        self._saved_shapes = [shape for shape, _ in saved(formula, sizes.samples, sizes.positions).values()]
        self._wanted = [name in formula.wanted for name in Inputs._fields]
        work = sizes.samples * sizes.positions * formula.dim * (formula.position_rows + formula.clusters)
        workers = max(1, min(torch.get_num_threads(), work // MIN_WORK))
        team_size = choose_team_size(sizes.samples, sizes.positions, workers)
        self._crew = min(workers, sizes.samples * team_size), team_size
        # All or one: OpenMP would end its idle threads, and PyTorch's next op would have to start them again.
        self._threads = torch.get_num_threads() if self._crew[0] > 1 else 1

    def forward(self, inputs: Inputs) -> tuple[Any, list[Any]]:
        """The descriptors, and the tensors that `backward` needs."""
        descriptors = allocate(self._output_shape, self._dtype)
        kept = [allocate(shape, torch.float32) for shape in self._saved_shapes]
        self._run(self._forward, inputs, descriptors, kept, _NO_GRADIENTS)
        return descriptors, kept

    def backward(self, inputs: Inputs, kept: Iterable[Tensor], upstream: Tensor) -> list[Tensor | None]:
        """The gradient of each input that the formula wants, and None for the others."""
        gradients: list[Tensor | None] = [self.empty_like_x() if self._wanted[0] else None]
        for tensor, is_wanted in zip(inputs[1:], self._wanted[1:], strict=True):
            gradients.append(allocate(tensor.shape, tensor.dtype) if is_wanted and tensor is not None else None)
        upstream = upstream.contiguous()
        self._run(self._backward, inputs, upstream, [tensor.contiguous() for tensor in kept], addresses(gradients))
        return gradients

    def empty_like_x(self) -> Tensor:
        return allocate(self._shape, self._dtype, self._dense_strides)

    def _run(self, kernel: Kernel, inputs: Inputs, descriptors: Tensor, kept: list, gradients: Iterable[int]) -> None:
        dense = [inputs.x] + [None if tensor is None else tensor.contiguous() for tensor in inputs[1:]]
        room = scratch(self._crew[0] * kernel.scratch_size)
        buffers = addresses([room, descriptors, *(kept or [None, None])])
        numbers = Numbers(*self._sizes, *self._crew, kernel.scratch_size, *buffers)
        threads.run(kernel.function, [*numbers, *addresses(dense), *gradients], self._threads)
