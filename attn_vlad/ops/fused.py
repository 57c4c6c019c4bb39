"""The aggregation in PyTorch ops, piece by piece, with a hand-written backward pass. It runs on any device.

1/‖x‖ is folded into the small [B,R,N] tensors, so x is read by two matrix products forward and four backward.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import narrow, pieces
from .operands import (
    Aggregate,
    Operands,
    Options,
    empty_aggregate,
    empty_gradient,
    empty_per_position,
    is_channels_first,
)
from .products import prepare_left, product
from .reference import multiply, reciprocal, spatial_gate

# Smaller probabilities become 0, or the products would meet subnormal numbers, which many CPUs handle slowly.
_NEGLIGIBLE = {torch.float32: 1e-28, torch.float64: 1e-250}


class _Assignment(NamedTuple):
    probabilities: Tensor  # [B,K+G,N]
    factor: Tensor | None  # [B,1,N]: assignments over probabilities
    stretch: Tensor | None  # [B,1,N]: the spatial gate, where it scales the descriptor
    gate: Tensor | None  # [B,N]


def aggregate(operands: Operands, options: Options) -> Aggregate:
    """See `reference.aggregate`."""
    result = empty_aggregate(operands, options)
    rows, is_narrow = len(operands.weight), pieces.stays_narrow(operands)
    if not is_narrow:
        weight = prepare_left(operands.weight, operands.x.mT)
    elif options.weight_fits_x:
        weight = operands.weight.to(operands.x.dtype)
    else:
        weight = narrow.halves(operands.weight, operands.x.dtype)
    for samples, positions in pieces.cut(operands):
        piece = pieces.select(operands, samples, positions, widen=not is_narrow)
        x = pieces.gated(piece)
        # The product goes first: its arithmetic hides the wait for x, which the norms then find in cache.
        scores = narrow.scores(weight, x, rows) if is_narrow else product(weight, x.mT)
        norms = pieces.lengths(x, options)
        inverse = reciprocal(norms).unsqueeze(1)
        if options.keep_positions:
            result.norms[samples, positions] = norms
            scores = torch.mul(scores, inverse, out=result.scores[samples, :, positions])
        else:
            scores.mul_(inverse)

        probabilities, factor, stretch, _ = _assign(scores, piece, options, scratch=not options.keep_positions)
        del scores
        assignments = probabilities[:, : options.clusters] if options.ghosts else probabilities
        if factor is not None:
            assignments = assignments.mul_(factor)
        scale = inverse if stretch is None else inverse * stretch
        if positions.start == 0:
            torch.sum(assignments, 2, out=result.mass[samples])
            _weighted_sums(assignments, scale, x, result.sums[samples])
        else:
            result.mass[samples].add_(assignments.sum(2))
            result.sums[samples].add_(_weighted_sums(assignments, scale, x))
    return result


def _weighted_sums(coefficients: Tensor, scale: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    """`coefficients` [B,R,N], which it may overwrite, times `scale` [B,1,N] times x [B,N,D]."""
    if x.dtype != coefficients.dtype:
        return narrow.product(coefficients, x, out, scale)
    return product(coefficients.mul_(scale), x, out)


def aggregate_backward(
    operands: Operands,
    options: Options,
    scores: Tensor,
    norms: Tensor,
    upstream: list[Tensor | None],
    needs: list[bool],
) -> list[Tensor | None]:
    """Gradients of the operands that `needs` marks, from those of the `Aggregate`, whose last two may be None."""
    grads = [empty_gradient(operands.x) if needs[0] else None]
    for operand, needed in zip(operands[1:], needs[1:], strict=True):
        grads.append(operand.new_zeros(operand.shape) if needed and operand is not None else None)
    for samples, positions in pieces.cut(operands, len(operands.weight) + options.clusters):
        per_sample, per_position = (samples,), (samples, ..., positions)
        _backward_piece(
            pieces.select(operands, samples, positions, widen=not pieces.stays_narrow(operands)),
            options,
            scores[per_position],
            norms[per_position],
            _index(upstream, [per_sample, per_sample, per_position, per_position]),
            _index(grads, [(samples, positions), ..., ..., ..., per_sample, per_position, ...]),
        )
    return grads


def _backward_piece(
    piece: Operands,
    options: Options,
    scores: Tensor,
    norms: Tensor,
    upstream: list[Tensor | None],
    grads: list[Tensor | None],
) -> None:
    """Write one piece's share of each gradient into the views `grads`."""
    d_sums, d_mass, d_kept_scores, d_norms = upstream
    d_x, d_weight, d_bias, d_gate_bias, d_channel_gate, d_weights, _ = grads
    assert d_sums is not None
    assert d_mass is not None
    clusters, choices, rows = options.clusters, options.choices, scores.shape[1]
    x = pieces.gated(piece)
    is_narrow = x.dtype != scores.dtype
    times = narrow.product if is_narrow else product
    inverse = reciprocal(norms)[:, None]
    probabilities, factor, stretch, gate = _assign(scores, piece, options)
    kept = probabilities[:, :clusters]

    # `mix` ends as the coefficients that turn the rows of [weight; d_sums] into each descriptor's gradient.
    mix = empty_per_position(x, rows + clusters, scores.dtype).mT
    d_scores, shares = mix[:, :rows], mix[:, rows:]
    d_logits = d_scores[:, :choices]

    # Through the sums and the softmax.
    weighted_slopes = times(d_sums, x.mT).mul_(inverse if stretch is None else inverse * stretch).mul_(kept)
    radial = weighted_slopes.sum(1, keepdim=True)
    weighted_slopes = weighted_slopes.addcmul_(kept, d_mass[..., None])
    d_factor = weighted_slopes.sum(1, keepdim=True)
    torch.mul(probabilities, -d_factor, out=d_logits)[:, :clusters].add_(weighted_slopes)
    if factor is not None:
        d_logits.mul_(factor)
        radial.mul_(factor)
    if d_bias is not None:
        d_bias.add_(d_logits.sum((0, 2)))

    # Through the per-position factors.
    if d_weights is not None:
        others = multiply(piece.mask, gate if stretch is None else None)
        d_weights.copy_(d_factor[:, 0] if others is None else d_factor[:, 0] * others)
    d_scores[:, choices:].zero_()
    if gate is not None:
        if stretch is None:
            assert factor is not None
            d_log_gate = d_factor * factor
        else:
            d_log_gate = radial + (d_logits.mul_(stretch) * scores[:, :choices]).sum(1, keepdim=True)
        torch.mul(d_log_gate[:, 0], 1 - gate / 2, out=d_scores[:, choices])
        if d_gate_bias is not None:
            d_gate_bias.add_(d_scores[:, choices].sum())
    if d_kept_scores is not None:
        d_scores.add_(d_kept_scores)

    # Through the products and the L2, which removes the part of the gradient along the descriptor.
    if d_x is None and d_channel_gate is None:
        d_scores.mul_(inverse)
    else:
        radial += (d_scores * scores).sum(1, keepdim=True)
        if d_norms is not None:
            radial -= (d_norms * norms)[:, None]
        d_scores.mul_(inverse)
        torch.mul(kept, multiply(inverse, factor, stretch), out=shares)  # type: ignore[arg-type]
        directions = torch.cat([piece.weight.expand(len(x), -1, -1), d_sums], 1)
        if is_narrow:
            d_gated = narrow.combine(mix, directions, x)
        else:
            d_gated = product(directions.mT, mix).mT if is_channels_first(x) else product(mix.mT, directions)
        last_step = piece.channel_gate is None and piece.mask is None
        if options.normalize:
            along = radial.mul_(inverse).mul_(inverse).mT
            d_gated = torch.addcmul(d_gated, x, along, value=-1, out=d_x if last_step else d_gated)
        if d_channel_gate is not None:
            d_channel_gate.add_((d_gated * piece.x).sum(1))
        if d_x is not None and d_gated is not d_x:
            if piece.mask is not None:
                d_gated.mul_(piece.mask[..., None].to(d_gated.dtype))
            if piece.channel_gate is None:
                d_x.copy_(d_gated)
            else:
                torch.mul(d_gated, piece.channel_gate[:, None], out=d_x)
    if d_weight is not None:
        d_weight.add_(times(d_scores, x).sum(0))


def _assign(scores: Tensor, piece: Operands, options: Options, scratch: bool = False) -> _Assignment:
    """The parts of `reference.assign`, before they are multiplied. With `scratch`, it may overwrite `scores`."""
    gate = spatial_gate(scores, piece, options)
    stretch = gate[:, None] if gate is not None and options.gate_descriptors else None
    logits = scores if scores.shape[1] == options.choices else scores[:, : options.choices]
    if stretch is not None:
        logits = logits * stretch
    if piece.bias is not None:
        logits = torch.add(logits, piece.bias.unsqueeze(1), out=scores if scratch and logits is scores else None)
    # `softmax` would copy its input into row-major order.
    probabilities = logits.mT.softmax(2).mT if logits.stride(1) == 1 else logits.softmax(1)
    if scores.is_cpu:
        torch.threshold_(probabilities, _NEGLIGIBLE[scores.dtype], 0.0)
    factor = multiply(gate if stretch is None else None, piece.weights, piece.mask)
    return _Assignment(probabilities, None if factor is None else factor.to(scores.dtype)[:, None], stretch, gate)


def _index(tensors: list[Tensor | None], indices: list) -> list[Tensor | None]:
    return [None if tensor is None else tensor[index] for tensor, index in zip(tensors, indices, strict=True)]
