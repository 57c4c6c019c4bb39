"""Writing a model as a folder: config.json and model.safetensors. docs/formats.md describes both."""

import json
import warnings
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from ..files import PathLike, replacing
from ..layers import POOLS, Pooling
from ..layers.fittable import Fittable
from ..layers.weights import plain_name
from .network import Network
from .rebuilding import can_rebuild, json_number, probe
from .tensor_files import to_safetensors

FORMAT, VERSION = "attn_vlad.model", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def save_model(model: Network, folder: PathLike) -> None:
    folder = Path(folder).expanduser()
    if (folder / CONFIG).exists() and FORMAT.encode() not in (folder / CONFIG).read_bytes():
        raise FileExistsError(f"{folder / CONFIG} belongs to something else; save the model in another folder")
    weights = _weights(model)
    if model.class_names is not None and len(model.class_names) != model.num_classes:
        raise ValueError(f"expected {model.num_classes} class_names, got {len(model.class_names)}")
    unfitted = [name for name, part in fittable_parts(model).items() if part.needs_fitting]
    config: dict[str, Any] = model_config(model) | {"needs_fitting": unfitted, "class_names": model.class_names}
    metadata = {}
    if not all(can_rebuild(backbone) for backbone in model.backbone.networks()):
        if config["backbone"]["kind"] == "registered":
            raise ValueError(
                f"the backbone {config['backbone']['name']!r} cannot be saved: built again from its constructor's "
                "arguments, which must be JSON values, it is another network"
            )
        if config["backbone"]["kind"] not in ("timm", "torchvision"):
            raise ValueError(
                "a combined or multi-scale model cannot be saved with a network that differs from its stock version"
            )
        config["backbone"] = config["backbone"] | {"name": None}
        metadata["probe"] = json.dumps(probe(model.backbone))
        warnings.warn(
            "this backbone differs from its library's stock version, so load it with "
            "load_model(folder, network=...), passing the timm or torchvision model with the same changes",
            stacklevel=3,
        )
    content = to_safetensors(weights, metadata)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as config_path, replacing(folder / WEIGHTS) as weights_path:
        config_path.write_text(config_text(config), "utf-8")
        weights_path.write_bytes(content)


def model_config(model: Network) -> dict[str, Any]:
    """Every option of `model` as resolved, so that a later change of defaults leaves it as it was."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "backbone": model.backbone.config,
        "preprocessing": asdict(model.preprocessing),
        "pool": _pool_config(model.pool),
        "whitening": None if model.whitening is None else model.whitening.out_features,
        "num_classes": model.num_classes,
    }


def config_text(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, default=_plain) + "\n"


def fittable_parts(model: Network) -> dict[str, Fittable]:
    parts = {"reduce": model.reduce, "pool": model.pool, "head": model.head}
    return {name: part for name, part in parts.items() if part is not None}


def _pool_config(pool: Pooling) -> dict[str, Any]:
    """An unregistered pool has no name."""
    options = {key: value for key, value in pool.options.items() if key != "backend"}
    return {"name": POOLS.name_of(parametrize.type_before_parametrizations(pool)), "dim": pool.dim, "options": options}


def _pool_weights(pool: Pooling) -> dict[str, Tensor]:
    """Its state dict, or an error if loading would not give this pool back."""
    config, kind = _pool_config(pool), parametrize.type_before_parametrizations(pool).__name__
    if config["name"] is None:
        raise TypeError(f'to save a model with the pool {kind}, put @av.register_pool("a_name") above its class')
    try:
        options = json.loads(json.dumps(config["options"], default=json_number))
    except TypeError as error:
        raise TypeError(f"to save the pool {kind}, its options must be JSON values: {error}") from error
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        rebuilt = POOLS[config["name"]](pool.dim, **options).state_dict()
    stored = pool.state_dict()
    # A weight that the user has parametrised is stored as the plain one that it amounts to.
    for name in stored.keys() - rebuilt.keys():
        if plain_name(name) in rebuilt:
            del stored[name]
            stored[plain_name(name)] = attrgetter(plain_name(name))(pool).detach()
    shapes, expected = ({(name, value.shape) for name, value in weights.items()} for weights in (stored, rebuilt))
    if shapes != expected:
        raise ValueError(
            f"the pool {kind} cannot be saved: its options do not build its weights "
            f"{sorted({name for name, _ in shapes ^ expected})}. If they are an adapter's, merge it first"
        )
    return stored


def _weights(model: Network) -> dict[str, Tensor]:
    """The state dict as loading will expect it, for the model and any models inside it."""
    weights = model.state_dict()
    for path, network in model.named_modules():
        if isinstance(network, Network):
            prefix = f"{path}.pool.".removeprefix(".")
            weights = {name: value for name, value in weights.items() if not name.startswith(prefix)}
            weights |= {prefix + name: value for name, value in _pool_weights(network.pool).items()}
    return weights


def _plain(option: Any) -> Any:
    """A NumPy number as Python's. A class or a function is only named: `can_rebuild` knows that it is lost."""
    return option.item() if hasattr(option, "item") else getattr(option, "__qualname__", type(option).__name__)
