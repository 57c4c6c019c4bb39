"""Removing the parameters that a backbone's output does not depend on. They would break distributed training."""

import torch
from torch import Tensor, nn


def drop_unused(module: nn.Module, example: Tensor) -> Tensor:
    """Remove from `module` all that `module(example)` does not use, and return that output."""
    frozen = [parameter for parameter in module.parameters() if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    called: set[nn.Module] = set()
    hooks = [part.register_forward_pre_hook(lambda part, _: called.add(part)) for part in module.modules()]
    with torch.enable_grad():
        output = module(example)
    for hook in hooks:
        hook.remove()
    _drop(module, _leaves(output), called)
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


def _drop(module: nn.Module, used: set[int], called: set[nn.Module]) -> None:
    for name, parameter in list(module.named_parameters(recurse=False)):
        if id(parameter) not in used:
            # The network may still read its shape or dtype.
            delattr(module, name)
            module.register_buffer(name, parameter.detach())
    for name, child in list(module.named_children()):
        parameters = {id(parameter) for parameter in child.parameters()}
        if parameters and not parameters & used and called.isdisjoint(child.modules()):
            setattr(module, name, nn.Sequential())
        else:
            _drop(child, used, called)
