"""Reading and writing the weights of submodules that users may have parametrised or wrapped."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class ZeroLinear(nn.Linear):
    """A linear layer that starts at zero."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


def linear_weights(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """The weight [R,D] and bias [R] that `module` applies, for ops that read them instead of calling it."""
    # accelerate's hook only moves tensors between devices.
    is_patched = "forward" in module.__dict__ and not hasattr(module, "_hf_hook")
    if type(module).forward is nn.Linear.forward and not is_patched:
        return module.weight, module.bias
    if not hasattr(module, "base_layer"):
        raise TypeError(
            f"expected {name} to be an nn.Linear, got {type(module).__name__} with a forward of its own, which the "
            "fused op would not call; change the weight with torch.nn.utils.parametrize or a PEFT adapter instead"
        )
    # PEFT's adapters are affine, so their answers to zero and to each axis are their weights.
    like = module.base_layer.weight
    with torch.autocast(like.device.type, enabled=False):
        answers = module(torch.eye(like.shape[1] + 1, like.shape[1], dtype=like.dtype, device=like.device))
    return (answers[:-1] - answers[-1]).T, answers[-1]


def plain_name(name: str) -> str:
    """The name that a weight is read under, from that of any tensor of its parametrisation."""
    return re.sub(r"(^|\.)parametrizations\.(\w+)\..*", r"\1\2", name)


@torch.no_grad()
def set_weight(root: nn.Module, path: str, value: Tensor) -> None:
    """Make the tensor at `path`, such as "assign.weight", read `value`, as far as a parametrisation allows."""
    owner_path, _, name = path.rpartition(".")
    owner: Any = root.get_submodule(owner_path)
    if hasattr(owner, "base_layer"):
        raise TypeError(f"cannot set `{path}` under its adapter; initialise the layer first, and add the adapter then")
    if not parametrize.is_parametrized(owner, name):
        getattr(owner, name).copy_(value)
    elif all(hasattr(step, "right_inverse") for step in owner.parametrizations[name]):
        setattr(owner, name, value.to(getattr(owner, name), copy=True))
    else:
        owner.parametrizations[name].original.copy_(value)
