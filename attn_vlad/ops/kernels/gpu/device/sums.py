"""Sums of x over positions: the residuals of `reference.normalize` forward, and the weights' gradients backward."""

import triton
import triton.language as tl

from ..tuning import MAX_SPLITS
from .tiles import GATE_WIDTH, add_product, inside, load_channels, load_x, multiple_of, used_positions

_MAX_SPLITS = tl.constexpr(MAX_SPLITS)


@triton.jit
def _columns(d, rows, ROWS: tl.constexpr, DIM: tl.constexpr):
    """The offsets [d,rows] into a dense [ROWS,DIM] matrix, and their mask."""
    return d[:, None] + rows[None, :] * DIM, tl.trans(inside(rows < ROWS, d, DIM))


@triton.jit
def _store_residuals(
    total, sample, block, k, d, tile_masses, centroids, sums, residuals, block_squares, masses, tiles,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, SIZE: tl.constexpr, BLOCK_CHOICES: tl.constexpr,
):  # fmt: skip
    """From `total` [d,k]: the residuals, and this block of channels' part of their squared lengths."""
    offsets, valid = _columns(d, k, CLUSTERS, DIM)
    if sums is not None:
        # For the "dot" branch. Sums that are much shorter than mass·centroids would not survive in a rounded residual.
        tl.store(sums + sample * CLUSTERS * DIM + offsets, total, valid)
    if centroids is not None:
        mass = tl.zeros(k.shape, tl.float32)
        for start in range(0, tiles, 32):
            tile = start + tl.arange(0, 32)
            places = tile_masses + (sample * tiles + tile)[:, None] * BLOCK_CHOICES + k[None, :]
            mass += tl.sum(tl.load(places, (tile < tiles)[:, None], 0), 0)
        total -= mass[None, :] * tl.load(centroids + offsets, valid, 0).to(tl.float32)
        if masses is not None:
            tl.store(masses + sample * CLUSTERS + k, mass, (k < CLUSTERS) & (block == 0))
    tl.store(residuals + sample * SIZE + offsets, total, valid)
    blocks = tl.cdiv(DIM, d.shape[0])
    tl.store(block_squares + (sample * blocks + block) * CLUSTERS + k, tl.sum(total * total, 0), k < CLUSTERS)


@triton.jit(do_not_specialize=["positions", "sample_stride", "stride", "tiles", "group_tiles", "splits", "span"])
def weighted_sums(
    x, mask, channel_gate, coefficients, d_projected, d_gate_scores, parts,
    tile_masses, centroids, sums, residuals, block_squares, masses,
    positions, sample_stride: tl.int64, stride: tl.int64, tiles, group_tiles, splits, span,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr,
    PART_ROWS: tl.constexpr, PRECISION: tl.constexpr, FIRST: tl.constexpr, DENSE: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_CHOICES: tl.constexpr,
    BLOCK_E: tl.constexpr,
):  # fmt: skip
    """The first ROWS `coefficients` of each position times x, for one block of channels and `span` tiles a program.

    A group, which is a sample or the whole batch, is cut into `splits` spans. Each span's sums go to `parts`, followed
    by those of the two other kinds of coefficients. Without `parts`, a span is a whole sample, and ends as residuals.
    """
    # Last sample first: the kernel before has left that one in the L2 cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    part, block = program // tl.cdiv(DIM, BLOCK_D), program % tl.cdiv(DIM, BLOCK_D)
    group = part // splits
    first = group * group_tiles + part % splits * span
    d = block * BLOCK_D + tl.arange(0, BLOCK_D)
    k, e, column = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_E), tl.arange(0, GATE_WIDTH)
    if FIRST:
        positions = multiple_of(positions, ALIGN)
    sample_stride, stride = multiple_of(sample_stride, ALIGN), multiple_of(stride, ALIGN)

    total = tl.zeros([BLOCK_D, BLOCK_K], tl.float32)
    projection_sums = tl.zeros([BLOCK_D, BLOCK_E], tl.float32)
    gate_sums = tl.zeros([BLOCK_D, GATE_WIDTH], tl.float32)
    for tile_id in range(first, tl.minimum(first + span, (group + 1) * group_tiles)):
        sample = (tile_id // tiles).to(tl.int64)
        n = tile_id % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
        tile = load_x(x + sample * sample_stride, n, d, positions, stride, DIM, FIRST, DENSE)
        if mask is not None:
            # Not part of the load's mask, which would narrow a map's loads to one element.
            tile = tl.where(used_positions(mask, sample, n, positions)[:, None], tile, 0)
        tile = tl.trans(tile)
        rows = (sample * tiles * BLOCK_N + n)[:, None]
        if coefficients is not None:
            total = add_product(total, tile, tl.load(coefficients + rows * BLOCK_CHOICES + k[None, :]), PRECISION)
        if d_projected is not None:
            to_projection = tl.load(d_projected + rows * BLOCK_E + e[None, :])
            projection_sums = add_product(projection_sums, tile, to_projection, PRECISION)
        if d_gate_scores is not None:
            to_gate = tl.load(d_gate_scores + rows * GATE_WIDTH + column[None, :])
            gate_sums = add_product(gate_sums, tile, to_gate, PRECISION)

    if channel_gate is not None:
        gate = load_channels(channel_gate, group.to(tl.int64), d, DIM)[:, None]
        total, projection_sums, gate_sums = total * gate, projection_sums * gate, gate_sums * gate
    if parts is None:
        _store_residuals(
            total, group.to(tl.int64), block, k, d, tile_masses, centroids, sums, residuals, block_squares, masses,
            tiles, DIM, CLUSTERS, SIZE, BLOCK_CHOICES,
        )  # fmt: skip
    else:
        parts += part.to(tl.int64) * PART_ROWS * DIM
        if coefficients is not None:
            offsets, valid = _columns(d, k, ROWS, DIM)
            tl.store(parts + offsets, total, valid)
        if d_projected is not None:
            offsets, valid = _columns(d, e, WIDTH, DIM)
            tl.store(parts + ROWS * DIM + offsets, projection_sums, valid)
        if d_gate_scores is not None:
            offsets, valid = _columns(d, column, 1, DIM)
            tl.store(parts + (PART_ROWS - 1) * DIM + offsets, gate_sums, valid)


@triton.jit(do_not_specialize=["tiles", "splits"])
def join_sums(
    parts, tile_masses, centroids, sums, residuals, block_squares, masses, tiles, splits,
    DIM: tl.constexpr, CLUSTERS: tl.constexpr, SIZE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_CHOICES: tl.constexpr,
):  # fmt: skip
    """The residuals of a batch so small that each sample was split among programs."""
    sample, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    k, d = tl.arange(0, BLOCK_K), block * BLOCK_D + tl.arange(0, BLOCK_D)
    offsets, valid = _columns(d, k, CLUSTERS, DIM)
    total = tl.zeros([BLOCK_D, BLOCK_K], tl.float32)
    for split in tl.static_range(_MAX_SPLITS):
        total += tl.load(parts + (sample * splits + split) * CLUSTERS * DIM + offsets, valid & (split < splits), 0)
    _store_residuals(
        total, sample, block, k, d, tile_masses, centroids, sums, residuals, block_squares, masses, tiles,
        DIM, CLUSTERS, SIZE, BLOCK_CHOICES,
    )  # fmt: skip
