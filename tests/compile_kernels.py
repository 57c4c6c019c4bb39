"""Compile every tile configuration for one chip, without a GPU, and check its shared memory.

    python -m tests.compile_kernels 90

The launchers run on meta tensors against a stand-in driver, so Triton specialises the kernels as in real use.
"""

import itertools
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from attn_vlad.ops import Operands, Options, Residuals
from attn_vlad.ops.kernels import launch, plans

CHIPS = {80: plans.Chip(108, 166_912), 89: plans.Chip(128, 101_376), 90: plans.Chip(132, 232_448)}


class Compiler:
    """Stands in for `launch._launch`. `compiled` maps each distinct binary to its kernel."""

    def __init__(self, capability):
        self.compiled, self.wanted = {}, lambda configuration: True
        target = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
            )
        )
        launch._launch, launch._check, plans.chip = self.launcher, lambda *_: None, lambda _: CHIPS[capability]

    def launcher(self, kernel, programs):
        def compile_only(*arguments, **named):
            tiles = (named.get(key) for key in ("PRECISION", "FIRST", *plans.Tiles._fields))
            configuration = (kernel.__name__, str(arguments[0].dtype), *tiles)
            if self.wanted(configuration):
                binary = kernel.warmup(*arguments, grid=(programs,), **named)
                self.compiled[binary.hash] = configuration, binary

        return compile_only


def forward_and_backward(samples, positions, dim, choices, dtype, first, extras=True, projections=0):
    """One pass through both ops. `extras` turns on every input that costs shared memory."""
    with torch.device("meta"):
        x = (
            torch.empty(samples, dim, positions, dtype=dtype).mT
            if first
            else torch.empty(samples, positions, dim, dtype=dtype)
        )
        operands = Operands(x, torch.empty(choices + extras + projections, dim), torch.empty(choices))
        if extras:
            per_position = torch.empty(samples, positions)
            operands = Operands(
                *operands[:3], torch.empty(1), torch.empty(samples, dim), per_position, per_position.bool()
            )
        options = Options(choices, gate_descriptors=extras, keep_positions=True)
        result = launch.aggregate(operands, options)
        upstream = list(result) if extras else [*result[:2], None, None]
        launch.aggregate_backward(operands, options, *result[2:], upstream, [t is not None for t in operands])
        residuals = Residuals(*result[:2], torch.empty(choices, dim), torch.empty(samples, 4096) if extras else None)
        launch.normalize_backward(residuals, 1e-6, launch.normalize(residuals, 1e-6, dtype))


def compile_all(capability):
    compiler, seen = Compiler(capability), set()
    compiler.wanted = lambda configuration: configuration not in seen and not seen.add(configuration)
    kinds = [
        (torch.bfloat16, "highest"),
        (torch.float16, "highest"),
        (torch.float32, "high"),
        (torch.float32, "highest"),
    ]
    for (dtype, setting), choices, samples, first in itertools.product(kinds, (64, 128, 256), (256, 1), (True, False)):
        torch.set_float32_matmul_precision(setting)
        forward_and_backward(samples, 1200, 2048, choices, dtype, first, projections=64)
    for dim, first in itertools.product((128, plans.ONE_PASS_MAX_DIM), (True, False)):
        forward_and_backward(256, 1200, dim, 64, torch.bfloat16, first)
    # Plain NetVLAD, at an odd size that rules out wide loads.
    seen.clear()
    for dim, first in itertools.product((plans.ONE_PASS_MAX_DIM, 768), (True, False)):
        forward_and_backward(256, 529, dim, 64, torch.bfloat16, first, extras=False)
    return compiler


def check_reuse(compiler):
    """Once a size of each alignment has been seen, no further N may compile anything."""
    compiler.wanted = lambda configuration: configuration[0] in ("assign_kernel", "sum_kernel", "backward_kernel")
    for first in (True, False):
        for positions in (1201, 1202, 1204, 1208):
            forward_and_backward(256, positions, 512, 64, torch.bfloat16, first, extras=False)
    before = len(compiler.compiled)
    for positions, first in itertools.product(range(2, 5000, 37), (True, False)):
        forward_and_backward(256, positions, 512, 64, torch.bfloat16, first, extras=False)
    assert len(compiler.compiled) == before, "a new N compiled a new kernel"


def main(capability):
    compiler = compile_all(capability)
    if capability == 90:
        check_reuse(compiler)
    for configuration, binary in compiler.compiled.values():
        print(*configuration, f"shared={binary.metadata.shared}")
    limit = CHIPS[capability].shared_bytes
    too_large = [entry for entry, binary in compiler.compiled.values() if binary.metadata.shared > limit]
    assert not too_large, f"over {limit} bytes of shared memory: {too_large}"
    print(f"{len(compiler.compiled)} kernels compiled for sm_{capability}")


if __name__ == "__main__":
    main(int(sys.argv[1]))
