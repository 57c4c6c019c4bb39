"""Burstiness weighting, as in VLAD-BuFF (Khaliq et al., 2024)."""

import torch
from torch import Tensor, nn

from .. import ops
from ..ops.neighbours import count_neighbours
from .inputs import Descriptors
from .recorded import Resettable


class Burstiness(Resettable):
    """Weights that make a repeated pattern count about once: (Σ_j sigmoid(offset − slope·‖x̂_i − x̂_j‖²))^−power."""

    def __init__(self) -> None:
        super().__init__()
        self.slope = nn.Parameter(torch.tensor(8.0))
        self.offset = nn.Parameter(torch.tensor(7.0))
        self.power = nn.Parameter(torch.tensor(1.0))

    def forward(self, local: Descriptors, backend: str) -> Tensor:
        """The weights [B,N] in float32 or wider, times any that were given."""
        slope, offset, power = (part.to(ops.wide(local.source.dtype)) for part in (self.slope, self.offset, self.power))
        # Not `2 * slope`: torch 2.11 cannot export a scalar parameter times a number to ONNX.
        per_cosine = slope + slope
        with ops.full_precision(local.source):
            counts = count_neighbours(local.x, local.mask, per_cosine, offset - per_cosine, ops.choose_backend(backend))
            if local.mask is not None:
                counts = torch.where(local.mask, counts, 1)
            # A zero descriptor is not even like itself.
            weights = counts.clamp_min(1e-12).pow(-power)
        return weights if local.weights is None else weights * local.weights
