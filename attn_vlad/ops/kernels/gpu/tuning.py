"""Tile sizes and the division of work. They are fixed rules, so nothing is tuned at run time.

The tiles for bfloat16 with K+G ≤ 64 were the best of four on an H200. The others are the nearest that fit.
"""

from functools import cache
from typing import Any, NamedTuple

import torch

from ..variants import Formula, Variant

# The most programs that share one sample's sums.
MAX_SPLITS = 8


class Chip(NamedTuple):
    capability: int
    processors: int
    shared_bytes: int


class Tiles(NamedTuple):
    """How a kernel is compiled."""

    channels: int
    warps: int = 4
    stages: int = 3
    """The depth of its loop's pipeline."""
    registers: int | None = None
    """A limit per thread, where the compiler would take a few more, and so fit fewer programs on a multiprocessor."""


@cache
def chip(device: torch.device) -> Chip:
    if device.type != "cuda":
        return Chip(90, 2, 232_448)  # For the interpreter.
    card: Any = torch.cuda.get_device_properties(device)
    return Chip(10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_2(count: int) -> int:
    """The least that holds `count`."""
    return 1 << max(count - 1, 0).bit_length()


def padded(count: int) -> int:
    """The side of a product's tile that holds `count`."""
    return max(16, power_of_2(count))


def padded_rows(formula: Formula) -> int:
    """`Formula.position_rows`, with each kind padded to a product's tile."""
    rows = padded(formula.choices)
    if formula.has("covariance_projection"):
        rows += padded(formula.width)
    if formula.has("gate_weight"):
        rows += padded(1)
    return rows


def tile_positions(formula: Formula) -> int:
    """The positions of a tile, which all kernels share."""
    row_bytes = padded(formula.choices) * formula.operand_dtype.itemsize
    return min(64, 16_384 // row_bytes)


def assignment_tiles(variant: Variant, on: Chip) -> Tiles:
    formula, layout = variant.formula, variant.layout
    # Maps whose rows align to 8 bytes alone are faster in narrow blocks.
    is_narrow = formula.dtype() == torch.float32 or (layout.first and layout.align == 4)
    channel_bytes = formula.dtype().itemsize * (tile_positions(formula) + _loaded_rows(formula))
    if variant.precision == "tf32x3":
        channel_bytes *= 2  # Each operand is split in two.
    registers = None
    if _is_as_measured(variant, on) and formula.has("covariance_projection"):
        if is_narrow:
            registers = 128
        elif formula.choices <= 32 and not formula.narrows_weights:
            registers = 168
    return _fit(Tiles(32 if is_narrow else 64, _warps(variant), 4, registers), channel_bytes, on)


def assignment_backward_tiles(variant: Variant, on: Chip) -> Tiles:
    formula = variant.formula
    channel_bytes = formula.dtype().itemsize * (tile_positions(formula) + _loaded_rows(formula))
    channel_bytes += formula.operand_dtype.itemsize * padded(formula.choices)
    if variant.precision == "bf16":
        return _fit(Tiles(64, _warps(variant), 3), channel_bytes, on)
    # Widened or split operands take further places.
    copies = 3 if variant.precision == "tf32x3" else 2
    return _fit(Tiles(32, _warps(variant), 3), copies * channel_bytes, on)


def sum_tiles(variant: Variant, columns: int, on: Chip) -> Tiles:
    """For sums with `columns` coefficients at each position."""
    formula = variant.formula
    stage_bytes = tile_positions(formula) * formula.operand_dtype.itemsize * (64 + columns)
    stages = on.shared_bytes // stage_bytes
    if variant.precision != "bf16":
        # Widened or split operands take the room of further stages.
        stages -= 2 if variant.precision == "tf32x3" else 1
        if not _buffers_every_stage(on):
            stages += 1
    return Tiles(64, _warps(variant), max(1, min(4, stages)))


def splits_per_sample(formula: Formula, samples: int, tiles: int, on: Chip) -> int:
    """Enough programs for two on each multiprocessor, if the batch alone has too few."""
    room = 2 * on.processors // (samples * ceil_div(formula.dim, 64))
    return max(1, min(MAX_SPLITS, room, tiles))


def gradient_span(formula: Formula, tiles: int, on: Chip) -> int:
    """How many of the batch's `tiles` one program sums into the weights' gradients."""
    per_processor = 2 if formula.has("covariance_projection") else 3
    return max(4, ceil_div(tiles, max(1, per_processor * on.processors // ceil_div(formula.dim, 64))))


def branch_clusters(variant: Variant) -> int:
    """The side of the "dot" branch's tiles."""
    clusters = padded(variant.formula.clusters)
    return min(32, clusters) if clusters > 64 or variant.precision == "tf32x3" else clusters


def branch_tiles(variant: Variant, backward: bool) -> Tiles:
    return Tiles(64 if variant.precision == "bf16" else 32, warps=8 if backward else 4)


def rows_to_scale(formula: Formula) -> int:
    """How many of a descriptor's rows one program scales."""
    return max(1, min(8, 4096 // power_of_2(formula.dim)))


def scaling_tiles(variant: Variant, on: Chip, backward: bool) -> Tiles:
    """A program takes whole rows."""
    formula, registers = variant.formula, None
    if variant.precision == "bf16" and not formula.has("channel_gate") and formula.dim > 256:
        if backward:
            registers = 128
        elif _is_as_measured(variant, on) and not formula.branches:
            registers = 40
    return Tiles(power_of_2(formula.dim), registers=registers)


NARROWING_TILES = Tiles(128, warps=1)
GRADIENT_TILES = Tiles(128, registers=64)


def _is_as_measured(variant: Variant, on: Chip) -> bool:
    """Whether this is Hopper, on the kind of call that the tiles were chosen for."""
    formula = variant.formula
    is_plain = not any(formula.has(name) for name in ("mask", "weights", "channel_gate"))
    return on.capability == 90 and variant.precision == "bf16" and formula.choices <= 64 and is_plain


def _warps(variant: Variant) -> int:
    formula = variant.formula
    splits_many_operands = variant.precision == "tf32x3" and formula.has("covariance_projection")
    return 8 if formula.choices > 64 or splits_many_operands else 4


def _buffers_every_stage(on: Chip) -> bool:
    """Where products read shared memory while they run, as on Hopper, the last stage needs a buffer too."""
    return 90 <= on.capability < 120


def _loaded_rows(formula: Formula) -> int:
    """The rows of weights that go with each tile of x."""
    has_low_half = formula.narrows_weights and formula.dtype() != torch.float32
    return padded_rows(formula) + (padded(formula.choices) if has_low_half else 0)


def _fit(tiles: Tiles, channel_bytes: int, on: Chip) -> Tiles:
    """`tiles`, with fewer stages and then fewer channels until its pipeline fits in shared memory."""
    channels, stages = tiles.channels, tiles.stages
    while True:
        buffers = stages if _buffers_every_stage(on) else max(1, stages - 1)
        if buffers * channels * channel_bytes <= on.shared_bytes - 8192 or (channels, stages) == (16, 1):
            return tiles._replace(channels=channels, stages=stages)
        if stages > 3 or channels == 16:
            stages -= 1
        else:
            channels //= 2
