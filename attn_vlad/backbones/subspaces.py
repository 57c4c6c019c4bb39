"""Independent subspace analysis: orthonormal filters whose pairs respond as sparsely as possible."""

import torch
from torch import Tensor

from ..layers.devices import off_mps
from ..ops.products import product

# Keeps the norm of a pair differentiable at zero.
SMOOTHING = 1e-4
_BLOCK = 2048


def pair_norms(responses: Tensor) -> Tensor:
    """[n,F/2,...] from `responses` [n,F,...]. Filter f is paired with filter f + F/2."""
    first, second = responses.chunk(2, dim=1)
    return torch.addcmul(first.square(), second, second).add(SMOOTHING).sqrt()


@torch.no_grad()
def fit_subspaces(white: Tensor, steps: int, generator: torch.Generator) -> Tensor:
    """Orthonormal filters [F,F] that lower the summed pair norms of whitened patches [n,F], from a random start.

    Descent alone ends with unrelated filters locked in one pair. So for the first half of the steps each filter stands
    alone, and those that respond together are then paired.
    """
    size = white.shape[1]
    filters = _orthonormal(torch.randn(size, size, generator=generator).to(white))
    if not steps:
        return filters
    filters = _descend(white, filters, steps // 2, paired=False)
    return _descend(white, filters[_pairing(white @ filters.T)], steps - steps // 2, paired=True)


def _descend(white: Tensor, filters: Tensor, steps: int, paired: bool) -> Tensor:
    """Projected gradient descent on the whole batch, with momentum. A step that fails to lower the cost is undone."""
    cost, gradient = _cost_and_gradient(white, filters, paired)
    velocity, rate = torch.zeros_like(filters), 1.0
    for _ in range(steps):
        # The part of the gradient that only stretches the filters would be projected away.
        turn = gradient @ filters.T
        trial = _orthonormal(filters + 0.9 * velocity - rate * (turn - turn.T) @ filters)
        trial_cost, trial_gradient = _cost_and_gradient(white, trial, paired)
        if trial_cost < cost:
            velocity, rate = trial - filters, 1.05 * rate
            filters, cost, gradient = trial, trial_cost, trial_gradient
        else:
            velocity, rate = torch.zeros_like(filters), 0.7 * rate
    return filters


def _cost_and_gradient(white: Tensor, filters: Tensor, paired: bool) -> tuple[float, Tensor]:
    costs, gradient = [], torch.zeros_like(filters)
    for block in white.split(_BLOCK):
        responses = product(filters, block.T[None])[0].T
        norms = pair_norms(responses) if paired else responses.square().add_(SMOOTHING).sqrt_()
        costs.append(norms.sum())
        responses.unflatten(1, (1 + paired, -1)).div_(norms[:, None])
        gradient += product(responses.T, block[None])[0]
    return sum(torch.stack(costs).tolist()) / len(white), gradient / len(white)


def _pairing(responses: Tensor) -> Tensor:
    """An order [F] of the filters that pairs, greedily, those whose `responses` [n,F] are large together."""
    size = responses.shape[1]
    likeness = torch.corrcoef(responses.abs_().T).nan_to_num_().fill_diagonal_(-torch.inf).cpu()
    pairs = []
    for _ in range(size // 2):
        pairs.append(pair := list(divmod(int(likeness.argmax()), size)))
        likeness[pair] = likeness[:, pair] = -torch.inf
    return torch.tensor(pairs, device=responses.device).T.flatten()


def _orthonormal(matrix: Tensor) -> Tensor:
    """The nearest orthonormal matrix, (MMᵀ)^-½ M."""
    wide = off_mps(matrix).double()
    values, vectors = torch.linalg.eigh(wide @ wide.T)
    return ((vectors * values.rsqrt()) @ vectors.T @ wide).to(matrix.dtype).to(matrix.device)
