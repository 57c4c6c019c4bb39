"""Compiling a plan's kernels for a chip that is not there, and reading what they need of it."""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia

from attn_vlad.ops.kernels import planner, support
from attn_vlad.ops.kernels.gpu import launching, tuning

CHIPS = {
    80: tuning.Chip(80, 108, 166_912),
    89: tuning.Chip(89, 128, 101_376),
    90: tuning.Chip(90, 132, 232_448),
    120: tuning.Chip(120, 170, 101_376),
}


class Resources(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    programs: int
    """How many fit on one multiprocessor."""
    copies_asynchronously: bool
    uses_tensor_cores: bool


def pretend(capability):
    """From now on, this process plans and compiles for that chip. Layers take meta tensors."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    tuning.chip = lambda _: CHIPS[capability]
    support._is_ampere_or_later = lambda _: True
    planner._find_fault = lambda _: None
    planner._routes.clear()


def stop_at_llvm():
    """Leave out LLVM's optimiser and ptxas, which take most of the time. Use a cache that nothing else reads.

    Triton has raised its own errors by then, and laid out the shared memory.
    """
    nvidia.llvm.optimize_module = lambda *_, **__: None
    nvidia.CUDABackend.make_ptx = lambda self, source, metadata, *_: metadata.update(name="") or ""
    nvidia.CUDABackend.make_cubin = lambda *_: b""


def launches_of(layer, x, *extras, backward=True):
    """Each launch of a call, with its tensors."""
    launches = []

    def record(launch, workspace):
        launches.append((launch, launch._tensors(workspace)))

    layer.backend = "triton"
    with mock.patch.object(launching.Launch, "__call__", record), torch.set_grad_enabled(backward):
        y = layer(x.requires_grad_(), *extras)
        if backward:
            y.backward(torch.empty_like(y))
    return launches


def compile_launch(launch, tensors):
    """The binary, specialised as a real launch would."""
    return launch.kernel.warmup(*tensors, *launch.values, grid=launch.grid, **launch.options)


def resources(binary, capability):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    shared, threads = binary.metadata.shared, 32 * binary.metadata.num_warps
    # Registers are handed out in eights, and the driver takes 1 KB of shared memory for each program.
    by_registers = 65_536 // (-(-registers // 8) * 8 * threads)
    by_memory = (CHIPS[capability].shared_bytes + 1024) // (shared + 1024)
    by_threads = (2048 if capability in (80, 90) else 1536) // threads
    ptx = binary.asm["ptx"]
    programs = min(by_registers, by_memory, by_threads, 24)
    return Resources(registers, stack, shared, programs, "cp.async" in ptx, "mma" in ptx)
