"""A whole layer as a sequence of steps in PyTorch. On the "reference" backend, this defines what the kernels compute.

Call these with autocast off, and with a backend from `choose_backend`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .dispatch import aggregate, attend, normalize, second_moment
from .operands import Inputs, Operands, Options, Residuals, Settings, as_positions, wide
from .products import project

# Unit descriptors give affinities within ±1, too flat for a softmax.
SOFTMAX_SCALE = 10.0


class State(NamedTuple):
    """Sums over the positions seen so far. Its size does not depend on their number."""

    sums: Tensor  # [B,K,D]
    mass: Tensor  # [B,K]
    correlations: dict[str, Tensor]
    dtype: torch.dtype


class Positions(NamedTuple):
    """What a layer gave each position."""

    assignments: Tensor | None = None  # [B,K,N]
    spatial_gate: Tensor | None = None  # [B,N]


def pool(inputs: Inputs, settings: Settings, backend: str) -> Tensor:
    """The descriptors [B, size] in the dtype of x."""
    return finish(accumulate(inputs, settings, backend)[0], inputs, settings, backend)


def accumulate(inputs: Inputs, settings: Settings, backend: str, explain: bool = False) -> tuple[State, Positions]:
    """Everything that sums over positions. `Positions` is complete only with `explain`."""
    x = as_positions(inputs.x, settings.channels_first)
    if inputs.weight is None:
        return _accumulate_assigned(x, inputs, settings), Positions()

    # The spatial gate and the projections of each position are further rows of the assignment's weight.
    dtype = wide(x.dtype)
    positional = [form for form, _ in settings.branches if form != "dot"]
    rows = [inputs.weight] if inputs.gate_weight is None else [inputs.weight, inputs.gate_weight]
    rows += [inputs.projection(form) for form in positional]
    weight = (torch.cat(rows) if len(rows) > 1 else rows[0]).to(dtype)
    bias, gate_bias = (None if part is None else part.to(dtype) for part in (inputs.bias, inputs.gate_bias))
    operands = Operands(x, weight, bias, gate_bias, inputs.channel_gate, inputs.weights, inputs.mask)
    ghosts, keep_positions = inputs.weight.shape[0] - settings.clusters, explain or len(positional) > 0
    options = Options(
        settings.clusters,
        ghosts,
        settings.normalize,
        settings.gate_descriptors,
        keep_positions,
        inputs.weight.dtype == x.dtype,
    )
    result = aggregate(operands, options, backend)
    state = State(result.sums, result.mass, {}, x.dtype)
    if not keep_positions:
        return state, Positions()

    # One split, since each separate slice would fill a whole [B,R,N] gradient.
    scores = result.scores.split([row.shape[0] for row in rows], 1)
    gate = None if gate_bias is None else reference.gate(scores[1][:, 0] + gate_bias)
    assignments = reference.assign(result.scores, operands, options) if explain or "softmax" in positional else None
    for form, projected in zip(positional, scores[len(rows) - len(positional) :], strict=True):
        if form == "covariance":
            factor = reference.multiply(result.norms, gate, inputs.weights)
            assert factor is not None
            state.correlations[form] = second_moment(projected, factor.square(), backend)
        else:
            assert assignments is not None
            if gate is not None and settings.gate_descriptors:
                projected = projected * gate[:, None]
            state.correlations[form] = softmax_correlation(projected, assignments, inputs.mask, backend)
    return state, Positions(assignments, gate)


def finish(state: State, inputs: Inputs, settings: Settings, backend: str) -> Tensor:
    """The descriptors [B, size] of a state. Of `inputs`, it reads the parameters alone."""
    parts = [weight * describe(form, correlation(form, state, inputs)) for form, weight in settings.branches]
    tail = None
    if parts:
        tail = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
    sums = state.sums
    centroids = sums.new_zeros(sums.shape[1:]) if inputs.centroids is None else inputs.centroids.to(sums.dtype)
    return normalize(Residuals(sums, state.mass, centroids, tail), settings.eps, state.dtype, backend)


def correlation(form: str, state: State, inputs: Inputs) -> Tensor:
    """A branch's matrix: Z [B,K,K], or the covariance [B,d,d]."""
    return dot_correlation(state.sums, inputs.projection(form)) if form == "dot" else state.correlations[form]


def dot_correlation(sums: Tensor, projection: Tensor) -> Tensor:
    """Z for "dot" from M = AᵀX̂ [B,K,D], at a cost that does not depend on N."""
    return reference.dot_correlation(project(sums, projection.to(sums.dtype)))


def softmax_correlation(projected: Tensor, assignments: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    """Z for "softmax" from each descriptor's projections [B,2d,N] and the assignments [B,K,N]."""
    theta, phi = projected.transpose(1, 2).chunk(2, dim=2)
    return assignments @ attend(SOFTMAX_SCALE * theta, phi, assignments.transpose(1, 2), mask, backend)


def describe(form: str, matrix: Tensor) -> Tensor:
    """The unit vector that stands for a branch's matrix in a descriptor."""
    return reference.matrix_root(matrix) if form == "covariance" else reference.signed_root(matrix)


def _accumulate_assigned(x: Tensor, inputs: Inputs, settings: Settings) -> State:
    assert inputs.assignments is not None
    descriptors, assignments = x.to(wide(x.dtype)), inputs.assignments.to(wide(x.dtype))
    if inputs.mask is not None:
        descriptors, assignments = (torch.where(inputs.mask[..., None], part, 0) for part in (descriptors, assignments))
    if inputs.weights is not None:
        assignments = assignments * inputs.weights[..., None]
    shares = assignments * reference.reciprocal(reference.length(descriptors)) if settings.normalize else assignments
    return State(shares.transpose(1, 2) @ descriptors, assignments.sum(1), {}, x.dtype)
