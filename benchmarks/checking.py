"""Showing that two contenders compute one function, before they are timed."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def disturb(module: nn.Module) -> None:
    """Move every weight and statistic. New gates and norms change nothing, so a form without them would agree."""
    for value in [*module.parameters(), *module.buffers()]:
        if value.is_floating_point():
            change = torch.empty_like(value).uniform_(0.1, 0.3) * torch.randn_like(value).sign()
            value.add_(value * change if value.any() else change)


def check_same(name: str, actual: Tensor, expected: Tensor, tolerance: float = 1e-3) -> None:
    """By each sample's relative distance [B,n]. A bound on single values says little of a long unit vector."""
    distance = ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
    assert distance <= tolerance, f"{name} is {distance:.1e} from the expected output"
