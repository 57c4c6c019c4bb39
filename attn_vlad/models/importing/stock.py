"""A checkpoint's tensors, every one of which has to be accounted for."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from ...layers import Whitening
from .reading import Tensors

# Batch norm's counter is absent from older files, and no result depends on it.
COUNTER = ".num_batches_tracked"


class Stock:
    """Hands out a file's tensors, and at the end reports those that were missing, misshapen or left over."""

    def __init__(self, path: Path, source: str, tensors: Tensors) -> None:
        self.tensors = {key: tensor for key, tensor in tensors.items() if not key.endswith(COUNTER)}
        self.path, self._subject = path, f"{path} does not fit {source}'s format"
        self._found = list(self.tensors)
        self._faults: dict[str, list[str]] = {"missing": [], "misshapen": [], "not finite": []}

    def take(self, key: str, shape: Iterable[int]) -> Tensor:
        """The tensor in float32 and in `shape`, to which its own may add axes of size 1."""
        tensor, sizes = self.tensors.pop(key, None), list(shape)
        if tensor is None:
            self._faults["missing"].append(key)
        elif list(tensor.shape[: len(sizes)]) != sizes or tensor.numel() != torch.Size(sizes).numel():
            self._faults["misshapen"].append(f"{key} {list(tensor.shape)} for {sizes}")
        elif not tensor.sum().isfinite() and not tensor.isfinite().all():
            self._faults["not finite"].append(key)
        else:
            return tensor.detach().reshape(sizes).float().contiguous()
        return torch.zeros(()).expand(sizes)

    def size(self, key: str, axis: int = 0) -> int:
        """One of a tensor's sizes, or 1 if it has no such size, which `take` will report."""
        shape = self.tensors[key].shape if key in self.tensors else ()
        return max(1, shape[axis]) if axis < len(shape) else 1

    def take_state(self, module: nn.Module, their_key: Callable[[str], str]) -> Tensors:
        """A state dict for `module`, from the tensors that `their_key` names for each of its keys."""
        return {
            key: torch.tensor(0) if key.endswith(COUNTER) else self.take(their_key(key), empty.shape)
            for key, empty in module.state_dict().items()
        }

    def take_whitening(self, prefix: str, inputs: int) -> Whitening:
        outputs = self.size(prefix + ("weight" if prefix + "weight" in self.tensors else "bias"))
        weight, bias = self.take(prefix + "weight", (outputs, inputs)), self.take(prefix + "bias", (outputs,))
        return Whitening.from_weights(weight, bias)

    def discard(self, *prefixes: str) -> None:
        """Drop tensors that the project stores, but on which its descriptors do not depend."""
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if not key.startswith(prefixes)}

    def finish(self) -> None:
        faults = self._faults | {"unexpected": list(self.tensors)}
        if report := "; ".join(f"{kind}: {some(keys)}" for kind, keys in faults.items() if keys):
            message = f"{self._subject}. Expected keys that are {report}. Found {some(self._found)}"
            if faults["unexpected"] and len(faults["missing"]) > 2:
                message += ". In Python, layer_only=True takes the pooling layer from under another backbone"
            raise ValueError(message)


def some(keys: list[str], most: int = 8) -> str:
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return ", ".join(keys[:most]) + more if keys else "no tensors"
