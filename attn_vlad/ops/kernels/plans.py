"""Tile sizes and work division. They are fixed rules, so nothing is tuned at run time."""

from functools import cache
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

MAX_DIM, MAX_CHOICES = 4096, 256
# At 512 channels the one-pass kernel fits in Hopper's shared memory, but spills registers.
ONE_PASS_MAX_DIM = 256


class Chip(NamedTuple):
    processors: int
    shared_bytes: int


class Tiles(NamedTuple):
    """A kernel's launch options, by the names that it takes."""

    BLOCK_K: int
    BLOCK_N: int
    BLOCK_D: int
    num_warps: int
    num_stages: int


@cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(4, 232_448)  # For the interpreter.
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def precision(dtype: torch.dtype) -> str:
    """How products run. Without TF32 allowed, three TF32 products stand in for one of float32."""
    if dtype == torch.bfloat16:
        return "bf16"
    return "tf32" if dtype == torch.float16 or torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def _rows(choices: int) -> int:
    return max(64, next_power_of_2(choices))


def one_pass_tiles(dim: int, choices: int, kind: str, on: Chip) -> Tiles | None:
    """Tiles that hold the weight and a sample's sums whole, so that x is read once; or None if they do not fit."""
    width = max(128, next_power_of_2(dim))
    if kind != "bf16" or choices > 64 or width > ONE_PASS_MAX_DIM:
        return None
    # The weight, three stages of x and a masked copy of it, and room for the softmax.
    fits = 2 * width * (64 + 4 * 32) + 16_384 <= on.shared_bytes
    return Tiles(64, 32, width, 8, 3) if fits else None


def assign_tiles(choices: int, kind: str, few: bool) -> Tiles:
    """`few` says that tiles of 64 positions would leave processors idle."""
    rows = _rows(choices)
    positions = 32 if few or rows > 128 else 64
    return Tiles(
        rows, positions, 64 if kind == "bf16" and rows == 64 else 32, 4 if rows == 64 else 8, 3 if rows < 256 else 2
    )


def backward_tiles(choices: int, kind: str, few: bool) -> Tiles:
    rows = _rows(choices)
    if kind == "bf16":
        return Tiles(rows, 32 if few or rows > 64 else 64, 4096 // rows, 8, 2)
    return Tiles(
        rows, 32 if rows == 64 else 16, 32 if rows < 256 else 16, 4 if rows == 64 else 8, 2 if rows < 256 else 1
    )


def sum_tiles(kind: str) -> Tiles:
    return Tiles(64, 64, 128, 4, 3) if kind == "bf16" else Tiles(64, 32, 64, 4, 2)


def split(count: int, parts: int) -> tuple[int, int]:
    """Cut `count` items into at most `parts` runs: their length and their number."""
    length = cdiv(count, max(1, parts))
    return length, cdiv(count, length)
