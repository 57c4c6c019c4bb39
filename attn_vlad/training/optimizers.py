"""A stage's optimiser, and its state by the parameters' names."""

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..models import Model
from .rates import Rates


def create_optimizer(model: Model, rates: Rates) -> Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups.setdefault(rates[name], []).append(parameter)
    if not groups:
        raise ValueError("this stage has nothing to train; with average pooling and no head, set frozen_epochs=0")
    return torch.optim.AdamW(
        [
            {"params": params, "lr": rate, "peak_lr": rate, "weight_decay": decay}
            for (rate, decay), params in groups.items()
        ],
        fused=True,
    )


def moments(optimizer: Optimizer, model: Model) -> dict[str, dict[str, Tensor]]:
    return {name: optimizer.state[value] for name, value in model.named_parameters() if value in optimizer.state}


def restore_moments(optimizer: Optimizer, model: Model, stored: dict[str, dict[str, Tensor]]) -> None:
    parameters = dict(model.named_parameters())
    for name, state in stored.items():
        if name not in parameters or state["exp_avg"].shape != parameters[name].shape:
            raise ValueError(f"the checkpoint's optimiser does not fit the model at {name}")
        parameter = parameters[name]
        # The fused step walks a parameter and its moments in memory order, so they must share their strides.
        optimizer.state[parameter] = {
            key: value.to(parameter.device) if key == "step" else torch.empty_like(parameter).copy_(value)
            for key, value in state.items()
        }
