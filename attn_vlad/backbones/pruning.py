"""Removing the parameters that a backbone's output does not depend on. They would break distributed training."""

import torch
from torch import Tensor, nn


def drop_unused(module: nn.Module, example: Tensor) -> Tensor:
    """Remove from `module` all that `module(example)` does not use, and return that output."""
    frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    with torch.enable_grad():
        output = module(example)
    _drop(module, _leaves(output))
    for parameter in frozen:
        parameter.requires_grad_(False)
    return output.detach()


def _leaves(output: Tensor) -> set[int]:
    """The ids of the tensors that a backward pass from `output` would reach."""
    seen, stack = set(), [output.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [following for following, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _drop(module: nn.Module, used: set[int]) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        if id(parameter) not in used:
            # The network may still read its shape or dtype.
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
    for name, child in list(module.named_children()):
        parameters = {id(parameter) for parameter in child.parameters()}
        if parameters and not parameters & used:
            setattr(module, name, _Removed())
        else:
            _drop(child, used)


class _Removed(nn.Sequential):
    """Stands for a module, or a list of them, whose result is never used."""

    def forward(self, input: Tensor, *_: object, **__: object) -> Tensor:
        return input
