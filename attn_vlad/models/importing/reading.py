"""The tensors in another project's files. No code in a file is run."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy._core import multiarray
from safetensors.torch import load_file
from torch import Tensor

from ...extras import require
from .old_format import load_old_format

type Tensors = dict[str, Tensor]

# Training files keep their recalls as NumPy values, under the names of NumPy 1 or 2.
_NUMPY_VALUES: list[Any] = [
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhiqlefd"),
    *(
        (getattr(multiarray, name), f"numpy.{package}.multiarray.{name}")
        for name in ("scalar", "_reconstruct")
        for package in ("core", "_core")
    ),
]
# Places in the original network's list of layers.
_CONVOLUTIONS, _VLAD, _WHITENING = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28), 30, 33


class Contents(NamedTuple):
    tensors: Tensors
    """By key, without any `module.` in it."""
    beside: Mapping[str, Any] = MappingProxyType({})
    """What the file has beside its state dict."""
    mean: tuple[float, ...] | None = None
    """The RGB mean from 0 to 1, if the file has one."""


def read_checkpoint(path: Path) -> Contents:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() == ".mat":
        return _read_matlab(path)
    try:
        content = _load(path)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is damaged, or holds objects whose code would have to run; expected tensors and plain values, as "
            f"from torch.save(model.state_dict(), ...){_first_object(error)}"
        ) from None
    except Exception as error:  # The readers raise all kinds of errors on damaged files.
        raise ValueError(f"{path} is truncated, or is not a PyTorch checkpoint: {error!r}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a state dict")
    inner = next((key for key in ("state_dict", "model_state_dict") if isinstance(content.get(key), dict)), None)
    state: Any = content if inner is None else content[inner]
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ValueError(
            f'{path}: expected tensors, bare or under "state_dict" or "model_state_dict"; found {others[:8]}'
        )
    tensors = {".".join(part for part in str(key).split(".") if part != "module"): t for key, t in state.items()}
    if len(tensors) < len(state):
        raise ValueError(f"{path} has some tensors twice, with and without `module.` in the key")
    return Contents(tensors, {} if inner is None else {key: content[key] for key in content if key != inner})


def read_openibl_whitening(path: Path) -> Tensors:
    """`weight` [P,K·D] and `bias` [P] from OpenIBL's PCA file."""
    try:
        with require("h5py", "export").File(path) as file:
            if missing := {"U", "lams", "mu"} - set(file):
                raise ValueError(f"{path}: expected OpenIBL's {sorted(missing)}, found {list(file)[:8]}")
            axes, variances, mean = (torch.from_numpy(file[name][...]).float() for name in ("U", "lams", "mu"))
    except OSError as error:
        raise ValueError(f"{path} is not a readable HDF5 file: {error}") from error
    if axes.shape != (mean.numel(), variances.numel()):
        raise ValueError(f"{path}: U {list(axes.shape)} fits neither mu {list(mean.shape)} nor lams")
    weight = axes.mul_(variances.flatten().rsqrt()).T
    return {"weight": weight, "bias": -(weight @ mean.flatten())}


def _load(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        return load_file(path)
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if not is_zip:
        return load_old_format(path)
    with torch.serialization.safe_globals(_NUMPY_VALUES):
        return torch.load(path, "cpu", weights_only=True)


def _first_object(error: Exception) -> str:
    _, found, rest = str(error).partition("GLOBAL ")
    return f"; found {rest.split()[0]}" if found else ""


def _read_matlab(path: Path) -> Contents:
    """The original network as a plain struct, under hloc's keys."""
    loadmat = require("scipy.io", "export").loadmat
    try:
        content = loadmat(path, struct_as_record=False)
    except Exception as error:
        raise ValueError(f"{path} is truncated, or is not a MATLAB file of version 7 or earlier: {error!r}") from error
    place = "net.layers"
    try:
        net = content["net"].item()
        layers = [layer if hasattr(layer, "_fieldnames") else layer.item() for layer in net.layers.ravel()]

        def weights(number: int) -> list[Tensor]:
            nonlocal place
            place = f"net.layers[{number}].weights"
            return [torch.from_numpy(array).float() for array in layers[number].weights.ravel()]

        tensors: Tensors = {}
        for number in _CONVOLUTIONS:
            kernel, bias = weights(number)
            tensors |= {
                f"backbone.{number}.weight": kernel.permute(3, 2, 0, 1),
                f"backbone.{number}.bias": bias.ravel(),
            }
        assign, *biases, negated = weights(_VLAD)
        if biases:
            tensors["netvlad.score_proj.bias"] = torch.cat(biases).ravel()
        dim = len(tensors[f"backbone.{_CONVOLUTIONS[-1]}.bias"])
        tensors |= {
            "netvlad.score_proj.weight": assign.reshape(dim, -1).T,
            "netvlad.centers": -negated.reshape(dim, -1),
        }
        if len(layers) > _WHITENING:
            projection, bias = weights(_WHITENING)
            tensors |= {"whiten.weight": projection.reshape(-1, bias.numel()).T, "whiten.bias": bias.ravel()}
        place = "net.meta.normalization.averageImage"
        mean = np.asarray(net.meta.item().normalization.item().averageImage, np.float32).reshape(-1, 3)[0]
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        found = [key for key in content if not key.startswith("__")]
        raise ValueError(
            f"{path}: expected NetVLAD's VGG-16 as a plain struct, as net_class2struct.m writes it, but {place} is "
            f"missing or different; found the variables {found}"
        ) from error
    return Contents(tensors, mean=tuple(float(value) / 255 for value in mean))
