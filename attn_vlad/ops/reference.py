"""The formulas, written out for a reader. Export, `torch.func` and double backward run them too."""

import torch
from torch import Tensor
from torch.nn.functional import threshold

from .operands import ZERO_NORM, Aggregate, Operands, Options, Residuals

# The signed square root turns linear below this entry of a unit-length Z, which caps its slope at 100.
ROOT_KNEE = 1e-4


def length(v: Tensor, at_least: float = ZERO_NORM) -> Tensor:
    """The norm along the last axis, kept as an axis of one. Clamping before the root keeps all derivatives finite."""
    return v.square().sum(-1, keepdim=True).clamp_min(at_least**2).sqrt()


def reciprocal(norms: Tensor) -> Tensor:
    """1 / norms, and 0 for vectors without a direction."""
    return threshold(norms, 2 * ZERO_NORM, torch.inf).reciprocal()


def unit(v: Tensor) -> Tensor:
    """L2 normalisation of the last axis. Zero stays zero."""
    return v * reciprocal(length(v))


def multiply(*factors: Tensor | None) -> Tensor | None:
    """The product of the factors that are present."""
    result = None
    for factor in factors:
        if factor is not None:
            result = factor if result is None else result * factor
    return result


def gate(logits: Tensor) -> Tensor:
    """A weight between 0 and 2 that is exactly 1 at zero."""
    return 2 * logits.sigmoid()


def spatial_gate(scores: Tensor, operands: Operands, options: Options) -> Tensor | None:
    """The gate [B,N] from the scores [B,R,N], or None if there is none."""
    return None if operands.gate_bias is None else gate(scores[:, options.choices] + operands.gate_bias)


def assign(scores: Tensor, operands: Operands, options: Options) -> Tensor:
    """The assignments [B,K,N] from the scores [B,R,N]."""
    logits = scores[:, : options.choices]
    spatial = spatial_gate(scores, operands, options)
    if spatial is not None and options.gate_descriptors:
        logits, spatial = logits * spatial[:, None], None
    if operands.bias is not None:
        logits = logits + operands.bias[:, None]
    assignments = logits.softmax(1)[:, : options.clusters]
    factor = multiply(spatial, operands.weights, operands.mask)
    return assignments if factor is None else assignments * factor[:, None]


def aggregate(operands: Operands, options: Options) -> Aggregate:
    """Softly assign each descriptor to the clusters, and sum."""
    x = operands.x.to(operands.weight.dtype)
    if operands.mask is not None:
        x = torch.where(operands.mask[..., None], x, 0)
    if operands.channel_gate is not None:
        x = x * operands.channel_gate[:, None]
    norms = length(x) if options.normalize else torch.ones_like(x[..., :1])
    descriptors = x * reciprocal(norms)

    scores = (descriptors @ operands.weight.transpose(0, 1)).transpose(1, 2)
    assignments = assign(scores, operands, options)
    spatial = spatial_gate(scores, operands, options)
    if spatial is not None and options.gate_descriptors:
        descriptors = descriptors * spatial[..., None]
    return Aggregate(assignments @ descriptors, assignments.sum(2), scores, norms[..., 0])


def normalize(residuals: Residuals, eps: float, dtype: torch.dtype) -> Tensor:
    """The descriptor [B, K·D + E]. A cluster whose residual is shorter than `eps` fades out."""
    rows = residuals.sums - residuals.mass[..., None] * residuals.centroids
    vlad = unit((rows / length(rows, eps)).flatten(1))
    if residuals.tail is not None:
        vlad = unit(torch.cat([vlad, residuals.tail], 1))
    return vlad.to(dtype)


def second_moment(columns: Tensor, weights: Tensor) -> Tensor:
    """The sum [B,d,d] of the outer products of `columns` [B,d,N], each with its weight [B,N]."""
    return (columns * weights[:, None]) @ columns.transpose(1, 2)


def attend(queries: Tensor, keys: Tensor, values: Tensor, key_bias: Tensor | None) -> Tensor:
    """Rows of `values` [B,N,K] averaged by the row softmax of `queries`·`keys`ᵀ [B,N,N] plus `key_bias` [B,1,N]."""
    affinity = queries @ keys.transpose(1, 2)
    return (affinity if key_bias is None else affinity + key_bias).softmax(2) @ values


def dot_correlation(projected_sums: Tensor) -> Tensor:
    """Z [B,K,K] of the "dot" branch, from each cluster's sum times both projections [B,K,2d]."""
    theta, phi = projected_sums.chunk(2, dim=2)
    return theta @ phi.transpose(1, 2)


def signed_root(correlation: Tensor) -> Tensor:
    """The unit vector [B,K²] that stands for Z [B,K,K] in a descriptor."""
    # In units of the knee: ONNX's optimiser takes an added 1e-8 for zero, and drops it.
    flat = unit(correlation.flatten(1)) / ROOT_KNEE
    return unit(flat * (flat.square() + 1).rsqrt().sqrt())


def matrix_root(covariance: Tensor) -> Tensor:
    """The unit vector [B,d²] that stands for a covariance [B,d,d]: two Newton-Schulz steps towards its square root."""
    matrix = unit(covariance.flatten(1)).view_as(covariance)
    diagonal = 1.5 * torch.eye(matrix.shape[1], dtype=matrix.dtype, device=matrix.device)
    step = torch.sub(diagonal, matrix, alpha=0.5)
    root = matrix @ step
    return unit((root @ torch.sub(diagonal, step @ root, alpha=0.5)).flatten(1))
