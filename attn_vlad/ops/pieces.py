"""Cutting an aggregation into pieces that stay in cache, and reading one piece."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import narrow
from .operands import Operands, Options, is_channels_first, wide

# Elements of x in one piece, per CPU thread. A GPU has no cache to fit, so there the limit only bounds temporaries.
CPU_PIECE = 1_200_000
ACCELERATOR_PIECE = 64_000_000
# One sample is cut along its positions only when it exceeds this many pieces, since that copies a feature map.
_LONG_SAMPLE = 8


def cut(operands: Operands, rows_per_sample: int = 0) -> Iterator[tuple[slice, slice]]:
    """Slices of samples and positions that cover x [B,N,D]. A sample's first piece starts at position 0.

    `rows_per_sample` counts the [D] rows that each sample needs beside its positions.
    """
    samples, positions, dim = operands.x.shape
    budget = ACCELERATOR_PIECE
    if operands.x.is_cpu:
        # Squares or gated values share the cache with x.
        copied = operands.channel_gate is not None or is_channels_first(operands.x)
        budget = CPU_PIECE * torch.get_num_threads() // (3 if copied else 1)
    width = max(dim, operands.weight.shape[0])
    step = max(1, budget // (width * max(1, positions, rows_per_sample)))
    length = max(1, positions if positions * width <= _LONG_SAMPLE * budget else budget // width)
    for first in range(0, samples, step):
        for start in range(0, max(1, positions), length):
            yield slice(first, first + step), slice(start, start + length)


def stays_narrow(operands: Operands) -> bool:
    """Whether the products read a 16-bit x as it is. Rounding it after a channel gate would cost precision."""
    return narrow.can_multiply(operands.x) and operands.channel_gate is None and operands.x.numel() > 0


def select(operands: Operands, samples: slice, positions: slice, widen: bool) -> Operands:
    """The operands of one piece, with x zero wherever it is masked."""
    x, weight, bias, gate_bias, channel_gate, weights, mask = operands
    if samples.stop - samples.start < x.shape[0] or positions.stop - positions.start < x.shape[1]:
        x = x[samples, positions]
        channel_gate = None if channel_gate is None else channel_gate[samples]
        weights = None if weights is None else weights[samples, positions]
        mask = None if mask is None else mask[samples, positions]
    if widen:
        x = x.to(wide(x.dtype))
    if mask is not None:
        x = _zero_masked(x, mask)
    return Operands(x, weight, bias, gate_bias, channel_gate, weights, mask)


def gated(piece: Operands) -> Tensor:
    """x [B,N,D] times its channel gate."""
    return piece.x if piece.channel_gate is None else piece.x * piece.channel_gate[:, None]


def lengths(x: Tensor, options: Options) -> Tensor:
    """What each descriptor of x [B,N,D] is divided by, as [B,N]."""
    if not options.normalize:
        return x.new_ones(x.shape[:2], dtype=wide(x.dtype))
    if x.dtype != wide(x.dtype):
        return torch.linalg.vector_norm(x, dim=2, dtype=wide(x.dtype))
    if x.is_cpu and is_channels_first(x):
        # `vector_norm` is not vectorised across a strided axis. Summing in halves keeps a lone sample's squares
        # on the cores that wrote them.
        squares = x.square().mT
        if len(x) == 1 and x.shape[2] % 2 == 0:
            squares = squares.unflatten(1, (2, -1)).sum(2)
        return squares.sum(1).sqrt_()
    return torch.linalg.vector_norm(x, dim=2)


def _zero_masked(x: Tensor, mask: Tensor) -> Tensor:
    """A bitwise AND clears NaN as `torch.where` does, but is vectorised on a CPU."""
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()]
    return (x.view(bits) & mask.to(bits).neg_()[..., None]).view(x.dtype)
