"""A run's state in one safetensors file. docs/formats.md describes it."""

import json
import zlib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..files import replacing
from ..models import Model
from ..models.saving import config_text, model_config
from ..models.tensor_files import check_version, read_safetensors, to_safetensors
from .batches import Loader
from .objectives import Objective
from .rates import Rates
from .recipe import Recipe
from .upgrading import from_version_1

FORMAT, VERSION = "attn_vlad.checkpoint", 2
CHECKPOINT = "checkpoint.safetensors"
_MAY_CHANGE = ("workers", "checkpoint_minutes", "compile")


@dataclass
class Progress:
    """All of a run's state that is not tensors."""

    run: dict[str, Any]
    """From `run_settings`."""
    rates: Rates
    epoch: int = 0
    """Epochs finished, counted through both stages."""
    step: int = 0
    """Batches finished in the next epoch."""
    updates: int = 0
    """The optimiser's steps, through both stages."""
    scaler: dict[str, Any] | None = None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)
    """The validation metrics before "training" and before "fine-tuning", where they were taken."""

    def has_begun(self, epoch: int) -> bool:
        """Whether any batch of `epoch`, or of a later one, is finished."""
        return self.epoch > epoch or (self.epoch == epoch and self.step > 0)


@dataclass
class Checkpoint:
    progress: Progress
    model: dict[str, Tensor]
    optimizer: dict[str, dict[str, Tensor]]
    """By the parameter's name."""
    average: dict[str, Tensor]
    """The moving average of `model`, or empty."""
    most_alike: Tensor | None
    """See `MetricLearning.most_alike`."""


def run_settings(model: Model, objective: Objective, loader: Loader, recipe: Recipe) -> dict[str, Any]:
    """What a resumed run must share with the one that wrote the checkpoint."""
    samples = loader.samples
    labels = samples.labels[:, :2] if samples.labels.ndim == 2 else samples.labels  # The names hold the headings.
    names = [file.parts[-2:] for file in getattr(samples, "files", [])]
    settings = {name: value for name, value in asdict(recipe).items() if name not in _MAY_CHANGE}
    settings |= {
        "model": model_config(model),
        "starting weights": model.backbone.origin,
        "objective": type(objective).__name__,
        "miner": getattr(objective, "miner_margin", None),
        "loss": getattr(objective, "loss_settings", None),
        "augmentation": getattr(samples, "augmentation", None),
        "labels": zlib.crc32(labels.numpy().tobytes()),
        "file names": zlib.crc32(ascii(names).encode()),
        "sample shape": loader.sample_shape,
    }
    return json.loads(config_text(settings))


def check_same_run(path: Path, stored: dict[str, Any], current: dict[str, Any]) -> None:
    if difference := _difference(stored, current):
        raise ValueError(
            f"{path} is of a run with {difference}; repeat its settings to resume it, or choose another output folder"
        )


def stored_sample_shape(path: Path) -> list[int] | None:
    """Without reading the tensors. What is wrong with the file is left for `load_checkpoint` to say."""
    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["state"])["run"]["sample shape"]
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None


def save_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in checkpoint.model.items()}
    tensors |= {f"average/{name}": tensor for name, tensor in checkpoint.average.items()}
    for parameter, moments in checkpoint.optimizer.items():
        tensors |= {f"optimizer/{parameter}/{name}": tensor for name, tensor in moments.items()}
    if checkpoint.most_alike is not None:
        tensors["most_alike"] = checkpoint.most_alike
    header = {"format": FORMAT, "version": str(VERSION), "state": json.dumps(asdict(checkpoint.progress))}
    with replacing(path) as partial:
        partial.write_bytes(to_safetensors(tensors, header))


def load_checkpoint(path: Path, model: Model) -> Checkpoint:
    """`model` is only read, for an older version's sake."""
    tensors, header = read_safetensors(path)
    if header.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by attn_vlad; choose another output folder")
    version = header.get("version", "")
    check_version(path, int(version) if version.isdecimal() else version, VERSION)
    try:
        state = json.loads(header["state"])
        if version == "1":
            tensors, state = from_version_1(tensors, state, model)
        return _unpacked(tensors, state)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


def _unpacked(tensors: dict[str, Tensor], state: dict[str, Any]) -> Checkpoint:
    rates = {name: (rate, decay) for name, (rate, decay) in state["rates"].items()}
    progress = replace(Progress(**state), rates=rates, run=dict(state["run"]))
    checkpoint = Checkpoint(progress, {}, {}, {}, tensors.pop("most_alike", None))
    weights = {"model": checkpoint.model, "average": checkpoint.average}
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if kind == "optimizer":
            parameter, _, name = name.rpartition("/")
            checkpoint.optimizer.setdefault(parameter, {})[name] = tensor
        else:
            weights[kind][name] = tensor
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
