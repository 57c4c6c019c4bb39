"""The kernels compile for each generation of chips, and use it well. No GPU is needed.

Each test runs this file in a process without the interpreter. `ATTN_VLAD_OLD_TRITON` names a folder that holds the
oldest Triton that we support, which then gets the same tests. To save time, only the first configuration becomes
machine code everywhere. On each chip, the two Tritons share the others, and stop at LLVM's IR. `ATTN_VLAD_EVERY_KERNEL`
turns both savings off.
"""

import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

import attn_vlad as av
from benchmarks.gpu import SHAPES

from . import compiling

ROOT = Path(__file__).parents[2]
IS_OLDEST = compiling.triton.__version__.startswith("3.6.")
PRECISIONS = [
    (torch.bfloat16, "highest"),
    (torch.float16, "highest"),
    (torch.float32, "high"),
    (torch.float32, "highest"),
]
# On Hopper, in bfloat16: how many programs fitted on a multiprocessor in the runs that the tiles were chosen by, for
# NetVLAD and AttnVLAD on the first two of SHAPES, an aligned map and an odd one.
PROGRAMS = {
    "assign": [(4, 2), (3, 2)],
    "weighted_sums": [(3, 2), (3, 2)],
    "describe_branches": [(0, 2), (0, 2)],
    "scale_descriptors": [(10, 10), (10, 10)],
    "describe_branches_backward": [(0, 1), (0, 1)],
    "scale_backward": [(4, 4), (4, 4)],
    "assign_backward": [(2, 2), (2, 2)],
    "add_parameter_gradients": [(8, 5), (8, 5)],
}
# Those runs' prototype spills nothing on Triton 3.6. On 3.9 it spills these bytes, in AttnVLAD's `assign_backward`.
NEWER_SPILLS = (80, 112)
PIPELINED = ("assign", "weighted_sums", "describe_branches", "assign_backward")


def check_configurations(capability):
    """Every row of the tuning rules, with all that costs shared memory. Layouts take turns among rows and chips."""
    compiled = set()
    for turn, ((dtype, setting), clusters) in enumerate(product(PRECISIONS, (64, 128, 256))):
        if turn > 0 and "ATTN_VLAD_EVERY_KERNEL" not in os.environ:
            compiling.stop_at_llvm()
            is_oldests_turn = (turn + list(compiling.CHIPS).index(capability) // 2) % 2 == 0
            if is_oldests_turn != IS_OLDEST:
                continue
        torch.set_float32_matmul_precision(setting)
        first = (turn + list(compiling.CHIPS).index(capability)) % 2 == 0
        # Beyond 64 clusters, the branches' tiles stay the same.
        branches = ("dot", "covariance") if clusters == 64 or (turn % 3 == 1 and first) else None
        with torch.device("meta"):
            layer = av.AttnVLAD(512, clusters, "both", branches)
            x, weights = torch.empty(2, 1200, 512, dtype=dtype), torch.empty(2, 1200, requires_grad=True)
        x = x.mT.contiguous().mT if first else x
        for launch, tensors in compiling.launches_of(layer, x, weights > 0, weights):
            shared = compiling.compile_launch(launch, tensors).metadata.shared
            name = launch.kernel.__name__
            assert shared <= compiling.CHIPS[capability].shared_bytes, (name, dtype, setting, clusters, first, shared)
            compiled.add(name)
    assert compiled == {*PROGRAMS, "narrow_weights", "join_sums"}


def check_resources(capability):
    for (row, shape), (column, kind) in product(enumerate(SHAPES[:2]), enumerate((av.NetVLAD, av.AttnVLAD))):
        layer = kind(shape.dim, shape.clusters).to("meta", torch.bfloat16)
        for launch, tensors in compiling.launches_of(layer, shape.tensor("meta", torch.bfloat16)):
            name = launch.kernel.__name__
            used = compiling.resources(compiling.compile_launch(launch, tensors), capability)
            allowed = 0
            if name == "assign_backward" and kind is av.AttnVLAD and not IS_OLDEST:
                allowed = NEWER_SPILLS[row]
            assert used.spilled_bytes <= allowed, (name, shape, used)
            assert used.programs >= PROGRAMS[name][row][column], (name, shape, used)
            if name in PIPELINED:
                assert used.copies_asynchronously, (name, shape)
                assert used.uses_tensor_cores, (name, shape)


def run_check(name, capability, triton, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | variables
    if triton == "oldest":
        if "ATTN_VLAD_OLD_TRITON" not in os.environ:
            pytest.skip("ATTN_VLAD_OLD_TRITON is not set")
        environment["PYTHONPATH"] = os.environ["ATTN_VLAD_OLD_TRITON"]
    command = [sys.executable, "-m", __name__, name, str(capability)]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("3.6.") or triton != "oldest"


@pytest.mark.slow
@pytest.mark.parametrize("triton", ["installed", "oldest"])
@pytest.mark.parametrize("capability", compiling.CHIPS)
def test_every_configuration_compiles_within_shared_memory(capability, triton, tmp_path):
    run_check("check_configurations", capability, triton, DISABLE_PTXAS_OPT="1", TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("triton", ["installed", "oldest"])
def test_the_measured_tiles_keep_their_use_of_the_chip(triton):
    run_check("check_resources", 90, triton)


if __name__ == "__main__":
    print(compiling.triton.__version__)
    compiling.pretend(int(sys.argv[2]))
    globals()[sys.argv[1]](int(sys.argv[2]))
