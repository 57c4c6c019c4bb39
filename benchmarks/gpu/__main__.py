"""The layers on a GPU, beside the matmul form, eager and compiled.

    python -m benchmarks.gpu [PART ...] [--shapes 0 3] [--shape B,D,N,K,map] [--dtype float16]

The parts are "speed", which also measures memory and is the default, "tests", "sanitizer" and "sweep" for tile sizes.
It needs torch, triton and einops; "tests" also pytest, pytest-xdist, hypothesis and timm.
"""

import argparse
import os
import subprocess
import sys
from functools import partial

import torch

from ..layers.shapes import Shape
from ..timing import machine
from . import SHAPES
from .speed import speed
from .sweep import sweep

PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "not real_features"]
TESTS = ["tests/kernels", "tests/test_narrow.py", "tests/test_cuda.py"]


def sanitize() -> None:
    # Without torch's caching allocator, the sanitizer sees the bounds of each tensor.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    for tool in ("memcheck", "racecheck"):
        sanitizer = ["compute-sanitizer", "--error-exitcode=1", f"--tool={tool}"]
        subprocess.run([*sanitizer, *PYTEST, "tests/kernels/test_memory.py"], env=environment, check=True)


def parse_shape(text: str) -> Shape:
    *sizes, kind = text.split(",")
    return Shape(*map(int, sizes), kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="speed, tests, sanitizer or sweep")
    parser.add_argument("--shapes", nargs="*", type=int, default=range(len(SHAPES)), help="rows of SHAPES")
    parser.add_argument("--shape", action="append", type=parse_shape, default=[], help="a further shape")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16", help="of x")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    shapes = [SHAPES[index] for index in arguments.shapes] + arguments.shape
    parts = {
        "speed": partial(speed, shapes, getattr(torch, arguments.dtype)),
        "tests": partial(subprocess.run, [*PYTEST, "-n", "16", *TESTS], check=True),
        "sanitizer": sanitize,
        "sweep": partial(sweep, shapes, getattr(torch, arguments.dtype)),
    }
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"expected parts among {list(parts)}, got {sorted(unknown)}")
    print(machine(), flush=True)
    for part in arguments.parts or ["speed"]:
        parts[part]()


if __name__ == "__main__":
    main()
