"""Checkpoints of version 1, which numbered the optimiser's parameters and did not store their rates."""

from typing import Any

from torch import Tensor

from ..models import Model
from .rates import Rates

_ADDED_SETTINGS = {"last_blocks": 0, "accumulate": 1, "mixup": 0.0, "cutmix": 0.0, "ema": 0.0}
_METRIC_LOSS = {"alpha": 2.0, "beta": 50.0, "base": 0.5}
_RATE_BY_PREFIX = {
    ("backbone.", "whitening."): "backbone_lr",
    ("pool.spatial.", "pool.channel.", "pool.branches."): "gate_lr",
    ("pool.", "reduce."): "pool_lr",
    ("head.",): "head_lr",
}


def from_version_1(
    tensors: dict[str, Tensor], state: dict[str, Any], model: Model
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the state as version 2 has them. The numbers followed the order of `model`'s parameters."""
    run = _ADDED_SETTINGS | state["run"]
    if run.get("objective") == "MetricLearning":
        run["loss"] = _METRIC_LOSS
    rates: Rates = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            rate = next(rate for prefixes, rate in _RATE_BY_PREFIX.items() if name.startswith(prefixes))
            decays = parameter.ndim > 1 and name.startswith(("backbone.", "head."))
            rates[name] = run[rate], run["weight_decay"] if decays else 0.0
    was_frozen = (state["epoch"], state["step"]) <= (run["frozen_epochs"], 0)
    groups: dict[tuple[float, float], list[str]] = {}
    for name, group in rates.items():
        if not (was_frozen and name.startswith("backbone.")):
            groups.setdefault(group, []).append(name)
    in_order = [name for group in groups.values() for name in group]
    names = {str(number): name for number, name in enumerate(in_order)}
    renamed = {key: tensor for key, tensor in tensors.items() if key.startswith("model/")}
    for key in tensors.keys() - renamed.keys():
        _, number, moment = key.split("/")
        # A number too many is from another model, which the run's settings will show.
        renamed[f"optimizer/{names.get(number, number)}/{moment}"] = tensors[key]
    return renamed, state | {"run": run, "rates": rates, "updates": 0, "scores": {}}
