"""The tensors that kernels hand to each other, by the names that the kernels use."""

import torch

from ..variants import Buffers, Formula
from .tuning import padded

FACTOR_COUNT = 8
_FLOAT = torch.float32


def narrowed_weights(formula: Formula, samples: int) -> Buffers:
    """What `narrow_weights` writes."""
    if not formula.narrows_weights:
        return {}
    copies, dim, dtype = samples if formula.has("channel_gate") else 1, formula.dim, formula.dtype()
    buffers: Buffers = {}
    if formula.has("weight"):
        buffers["weight_high"] = (copies, formula.choices, dim), dtype
        if dtype != torch.float32:
            buffers["weight_low"] = buffers["weight_high"]
    if formula.has("gate_weight"):
        buffers["gate_row"] = (copies, dim), dtype
    if formula.has("covariance_projection"):
        buffers["projection_rows"] = (copies, formula.width, dim), dtype
    return buffers


def saved(formula: Formula, samples: int, positions: int) -> Buffers:
    """What the backward pass needs of the forward pass. It holds nothing of the output, which callers may overwrite."""
    if not formula.wanted:
        return {}
    clusters = formula.clusters
    buffers = narrowed_weights(formula, samples) | {
        "inverse_norms": ((samples, positions), _FLOAT),
        "residuals": ((samples, formula.size), formula.operand_dtype),
        "lengths": ((samples, clusters), _FLOAT),
        "factors": ((samples, FACTOR_COUNT), _FLOAT),
    }
    if formula.has("centroids"):
        buffers["masses"] = (samples, clusters), _FLOAT
    if formula.has("gate_weight"):
        buffers["gate_scores"] = (samples, positions), _FLOAT
    if formula.has("dot_projection"):
        buffers["cluster_projections"] = (samples * clusters, 2 * formula.width), _FLOAT
    if "dot_projection" in formula.wanted:
        buffers["sums"] = (samples * clusters, formula.dim), formula.operand_dtype
    if formula.has("covariance_projection"):
        buffers["covariances"] = (samples, padded(formula.width), padded(formula.width)), _FLOAT
    return buffers


def forward(formula: Formula, samples: int, positions: int, tiles: int, tile_positions: int) -> Buffers:
    """All that the forward pass writes, but for the sums' parts and squares. `tiles` counts those of one sample."""
    choices, width = padded(formula.choices), padded(formula.width)
    buffers = narrowed_weights(formula, samples) | saved(formula, samples, positions)
    buffers |= {
        "descriptors": ((samples, formula.size), formula.dtype()),
        "shares": ((samples, tiles * tile_positions, choices), formula.operand_dtype),
        "tile_masses": ((samples, tiles, choices), _FLOAT),
    }
    # Otherwise the residuals are written straight into the descriptors, and scaled in place.
    if formula.dtype() != formula.operand_dtype:
        buffers["residuals"] = (samples, formula.size), formula.operand_dtype
    if formula.branches:
        buffers["factors"] = (samples, FACTOR_COUNT), _FLOAT
    if formula.has("dot_projection"):
        buffers["sums"] = (samples * formula.clusters, formula.dim), formula.operand_dtype
        buffers["cluster_projections"] = (samples * formula.clusters, 2 * formula.width), _FLOAT
    if formula.has("covariance_projection"):
        buffers["tile_covariances"] = (samples, tiles, width, width), _FLOAT
    return buffers


def backward(formula: Formula, samples: int, tiles: int, tile_positions: int) -> Buffers:
    """What the backward pass writes, but for the inputs' gradients and the parts of the weights' gradients."""
    clusters, dim, operand = formula.clusters, formula.dim, formula.operand_dtype
    buffers: Buffers = {"d_sums": ((samples, clusters, dim), operand)}
    if formula.has("centroids"):
        buffers["d_masses"] = (samples, clusters), _FLOAT
    if formula.has("dot_projection"):
        buffers["d_cluster_projections"] = (samples * clusters, 2 * formula.width), operand
        buffers["d_sums_from_dot"] = (samples * clusters, dim), operand
    # Otherwise the residuals' gradient is that of the sums.
    if "centroids" in formula.wanted and (formula.has("dot_projection") or formula.has("channel_gate")):
        buffers["d_residuals"] = buffers["d_sums"]
    if formula.has("covariance_projection"):
        buffers["d_covariances"] = (samples, padded(formula.width), padded(formula.width)), operand
    if "channel_gate" in formula.wanted:
        buffers["tile_d_channel_gate"] = (samples, tiles, dim), _FLOAT
    if formula.sums_weight_gradients:
        buffers["tile_d_biases"] = (samples * tiles, formula.choices + 1), _FLOAT
        rows = samples * tiles * tile_positions
        buffers["d_scores"] = (rows, padded(formula.choices)), operand
        if formula.has("covariance_projection"):
            buffers["d_projected"] = (rows, padded(formula.width)), operand
        if formula.has("gate_weight"):
            buffers["d_gate_scores"] = (rows, 16), operand
    return buffers
