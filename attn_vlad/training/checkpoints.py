"""A run's state in one safetensors file. docs/formats.md describes it."""

import json
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ..files import replacing
from ..models import Model
from ..models.saving import config_text, model_config
from ..models.tensor_files import check_version, read_safetensors, to_safetensors
from .batches import Loader
from .objectives import Objective
from .recipe import Recipe

FORMAT, VERSION = "attn_vlad.checkpoint", 1


class Checkpoint(NamedTuple):
    epoch: int
    """Epochs finished, counted through both stages."""
    step: int
    """Steps finished in the next epoch."""
    model: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]]
    scaler: dict[str, Any] | None


def run_settings(model: Model, objective: Objective, loader: Loader, recipe: Recipe) -> dict[str, Any]:
    """What a resumed run must share with the one that wrote the checkpoint."""
    samples = loader.samples
    labels = samples.labels[:, :2] if samples.labels.ndim == 2 else samples.labels  # The names hold the headings.
    names = [file.parts[-2:] for file in getattr(samples, "files", [])]
    settings = {name: value for name, value in asdict(recipe).items() if name not in ("workers", "checkpoint_minutes")}
    settings |= {
        "model": model_config(model),
        "starting weights": model.backbone.origin,
        "objective": type(objective).__name__,
        "labels": zlib.crc32(labels.numpy().tobytes()),
        "file names": zlib.crc32(ascii(names).encode()),
        "sample shape": loader.sample_shape,
    }
    return json.loads(config_text(settings))


def save_checkpoint(path: Path, checkpoint: Checkpoint, run: dict[str, Any]) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
    for number, moments in checkpoint.optimizer.items():
        tensors |= {f"optimizer/{number}/{name}": tensor for name, tensor in moments.items()}
    state = {"epoch": checkpoint.epoch, "step": checkpoint.step, "scaler": checkpoint.scaler, "run": run}
    with replacing(path) as partial:
        partial.write_bytes(
            to_safetensors(tensors, {"format": FORMAT, "version": str(VERSION), "state": json.dumps(state)})
        )


def load_checkpoint(path: Path, run: dict[str, Any]) -> Checkpoint:
    tensors, header = read_safetensors(path)
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by attn_vlad; choose another output folder")
    version = header.get("version", "")
    check_version(path, int(version) if version.isdecimal() else version, VERSION)
    try:
        state = json.loads(header["state"])
        checkpoint, difference = _unpacked(tensors, state), _difference(state["run"], run)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error
    if difference:
        raise ValueError(
            f"{path} is of a run with {difference}; repeat its settings to resume it, or choose another output folder"
        )
    return checkpoint


def _unpacked(tensors: dict[str, Tensor], state: dict[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint(state["epoch"], state["step"], {}, {}, state["scaler"])
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "model":
            checkpoint.model[name] = tensor
        else:
            number, _, name = name.partition("/")
            checkpoint.optimizer.setdefault(int(number), {})[name] = tensor
    return checkpoint


def _difference(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    """The first setting that differs, at any depth. Settings that were added since it was stored do not count."""
    for name, value in stored.items():
        now = current.get(name, value)
        if isinstance(value, dict) and isinstance(now, dict):
            if inner := _difference(value, now):
                return f"{name}.{inner}"
        elif now != value:
            return f"{name}={value}, not {now}"
    return None
