"""A model as a folder: config.json and model.safetensors. docs/formats.md describes both."""

import json
import warnings
import zlib
from dataclasses import asdict
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn

from ..backbones import Backbone, Preprocessing, build_backbone, wrap_network
from ..files import PathLike, replacing
from ..layers import Whitening
from ..layers.inputs import check_choice, check_count
from .ensemble import Ensemble
from .model import POOLS, Model
from .rebuilding import can_rebuild, matches_probe, probe
from .tensor_files import check_version, raw_bytes, read_safetensors, to_safetensors

FORMAT, VERSION = "attn_vlad.model", 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


def save_model(model: Model, folder: PathLike) -> None:
    folder = Path(folder).expanduser()
    if (folder / CONFIG).exists() and FORMAT.encode() not in (folder / CONFIG).read_bytes():
        raise FileExistsError(f"{folder / CONFIG} belongs to something else; save the model in another folder")
    config, metadata = model_config(model), {}
    if not _can_rebuild(model.backbone):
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
    weights = to_safetensors(model.state_dict(), metadata)
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / CONFIG) as config_path, replacing(folder / WEIGHTS) as weights_path:
        config_path.write_text(config_text(config), "utf-8")
        weights_path.write_bytes(weights)


def load_model(source: PathLike, *, network: nn.Module | None = None) -> Model:
    """The model that `save_pretrained` wrote, from a folder or a Hugging Face name, on the CPU and in eval mode.

    `network` is needed only where the backbone was a customised one: pass the model that `replace_pooling` was given.
    """
    folder = _locate(source)
    config = _read_config(folder / CONFIG)
    tensors, metadata = read_safetensors(folder / WEIGHTS)
    try:
        model = build_model(config, network)
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from error
    except Exception as error:  # Its options reach the libraries' constructors, which raise all kinds of errors.
        raise ValueError(f"{folder / CONFIG} is damaged: {error!r}") from error
    load_strictly(model, tensors, str(folder / WEIGHTS))
    if "probe" in metadata and not matches_probe(model.backbone, json.loads(metadata["probe"])):
        raise ValueError(f"the given network computes something else than the one that was saved in {folder}")
    model.backbone.origin = 0
    for tensor in model.backbone.state_dict().values():
        model.backbone.origin = zlib.crc32(raw_bytes(tensor), model.backbone.origin)
    return model.eval()


def model_config(model: Model) -> dict[str, Any]:
    """Every option of `model` as resolved, so that a later change of defaults leaves it as it was."""
    names = {kind: name for name, kind in POOLS.items()}
    if type(model.pool) not in names:
        raise TypeError(f"expected one of this package's pooling layers, got {type(model.pool).__name__}")
    options = {key: value for key, value in model.pool.options.items() if key != "backend"}
    return {
        "format": FORMAT,
        "version": VERSION,
        "backbone": _backbone_config(model.backbone),
        "preprocessing": asdict(model.preprocessing),
        "pool": {"name": names[type(model.pool)], "dim": model.pool.dim, "options": options},
        "whitening": None if model.whitening is None else model.whitening.out_features,
        "num_classes": model.num_classes,
    }


def config_text(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, default=_plain) + "\n"


def build_model(config: dict[str, Any], network: nn.Module | None = None) -> Model:
    """The model that `config` describes, ready for `load_strictly`."""
    preprocessing = Preprocessing(**config["preprocessing"])
    backbone: Backbone
    if config["backbone"]["kind"] == "ensemble":
        backbone = Ensemble([build_model(member) for member in config["backbone"]["members"]])
    elif network is not None:
        backbone = wrap_network(network, config["backbone"]["features"], list(preprocessing.size))
    elif config["backbone"]["name"] is None:
        raise ValueError("this model has a customised backbone: pass it as load_model(folder, network=...)")
    else:
        backbone = build_backbone(config["backbone"], list(preprocessing.size))
    backbone.preprocessing = preprocessing
    check_choice("the pool's name", config["pool"]["name"], POOLS)
    pool = POOLS[config["pool"]["name"]](config["pool"]["dim"], **config["pool"]["options"])
    whitening = None
    if (size := config["whitening"]) is not None:
        check_count("whitening", size)
        whitening = Whitening.from_weights(torch.empty(size, pool.out_features), torch.empty(size))
    return Model(backbone, pool, config["num_classes"], whitening)


def load_strictly(module: nn.Module, tensors: dict[str, Tensor], source: str) -> None:
    """Give `module` exactly `tensors`, in their dtype, or say which keys and shapes differ."""
    try:
        module.load_state_dict(tensors, strict=True, assign=True)
    except RuntimeError as error:
        raise ValueError(f"{source} does not fit its {CONFIG}: {error}") from error
    # Buffers that are not stored, such as attention masks, follow the weights.
    if len(dtypes := {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()}) == 1:
        module.to(dtypes.pop())


def _backbone_config(backbone: Backbone) -> dict[str, Any]:
    if isinstance(backbone, Ensemble):
        return {"kind": "ensemble", "members": [model_config(member) for member in backbone.parts()]}
    return backbone.config


def _locate(source: PathLike) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.is_file():
        raise ValueError(f"{source} is a file; `attn-vlad import` turns another project's checkpoint into a model")
    is_hub_name = isinstance(source, str) and source.count("/") == 1 and source[0].isalnum()
    if not is_hub_name or folder.parent.is_dir():
        raise FileNotFoundError(f"there is no model folder {source}")
    try:
        return Path(huggingface_hub.snapshot_download(str(source), allow_patterns=[CONFIG, WEIGHTS]))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"{source} is neither a folder nor a model that Hugging Face serves: {error}"
        ) from error
    except Exception as error:  # The HTTP client has exceptions of its own.
        raise OSError(f"the download of {source} broke off; try again: {error!r}") from error


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        hint = f"; try {path.parent / 'model'}" * (path.parent / "model" / CONFIG).is_file()
        raise FileNotFoundError(f"{path.parent} is not a saved model: it has no {CONFIG}{hint}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by attn_vlad")
    check_version(path, config.get("version"), VERSION)
    return config


def _plain(option: Any) -> Any:
    """A NumPy number as Python's. A class or a function is only named: `can_rebuild` knows that it is lost."""
    return option.item() if hasattr(option, "item") else getattr(option, "__qualname__", type(option).__name__)


def _can_rebuild(backbone: Backbone) -> bool:
    if isinstance(backbone, Ensemble):
        return all(_can_rebuild(member.backbone) for member in backbone.parts())
    return can_rebuild(backbone)
