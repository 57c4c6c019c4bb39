"""Reading a saved model. docs/formats.md describes its files."""

import json
import math
import zlib
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor, nn

from ..backbones import Backbone, Preprocessing, build_backbone, wrap_network
from ..files import PathLike
from ..layers import POOLS, Whitening, vocabulary
from ..layers.inputs import check_count
from .ensemble import Ensemble
from .importing import import_checkpoint, is_importable
from .model import Model
from .rebuilding import matches_probe
from .saving import CONFIG, FORMAT, VERSION, WEIGHTS, fittable_parts
from .tensor_files import check_version, raw_bytes, read_safetensors


def load_model(source: PathLike, *, network: nn.Module | None = None) -> Model:
    """The model that `save_pretrained` wrote, from a folder or a Hugging Face name, on the CPU and in eval mode.

    `network` is needed only where the backbone was a customised one: pass the model that `replace_pooling` was given.
    A release that `import_checkpoint` knows, such as "gberton/MegaLoc", is converted, and turns photos upright.

    Examples:
        >>> av.create_model("test_resnet", "gem", num_classes=10, pretrained=False).save_pretrained("my_model")
        >>> av.load_model("my_model")(torch.randn(2, 3, 64, 64)).shape
        torch.Size([2, 10])
    """
    folder = _locate(source)
    if is_importable(folder / WEIGHTS):
        model = import_checkpoint(folder / WEIGHTS, use_exif=True)
        if not isinstance(model, Model):
            raise ValueError(f"{source} has a pooling layer but no backbone; load it with attn_vlad.import_checkpoint")
    else:
        model = _read_model(folder, network)
    model.backbone.origin = 0
    for tensor in model.backbone.state_dict().values():
        model.backbone.origin = zlib.crc32(raw_bytes(tensor), model.backbone.origin)
    return model.eval()


def _read_model(folder: Path, network: nn.Module | None) -> Model:
    config = _read_config(folder / CONFIG)
    tensors, metadata = read_safetensors(folder / WEIGHTS)
    try:
        model = build_model(config, network)
    except ValueError as error:
        raise ValueError(f"{folder / CONFIG}: {error}") from error
    except Exception as error:  # Its options reach the libraries' constructors, which raise all kinds of errors.
        raise ValueError(f"{folder / CONFIG} is damaged: {error!r}") from error
    load_strictly(model, tensors, str(folder / WEIGHTS))
    _restore_state(model, config, folder / CONFIG)
    if "probe" in metadata and not matches_probe(model.backbone, json.loads(metadata["probe"])):
        raise ValueError(f"the given network computes something else than the one that was saved in {folder}")
    return model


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
        model_of_run = path.parent / "model"
        hint = f"; try {model_of_run}" if (model_of_run / CONFIG).is_file() else ""
        raise FileNotFoundError(f"{path.parent} is not a saved model: it has no {CONFIG}{hint}")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise ValueError(f"{path} was not written by attn_vlad")
    check_version(path, config.get("version"), VERSION)
    return config


def _restore_state(model: Model, config: dict[str, Any], path: Path) -> None:
    """What the weights do not hold: which parts still need fitting, and the classes' names."""
    unfitted = config["needs_fitting"] if "needs_fitting" in config else _unfitted_in_release_0_1(model, config)
    names = config.get("class_names")
    if not isinstance(unfitted, list):
        raise ValueError(f"{path} is damaged: expected needs_fitting as a list, got {unfitted!r}")
    if names is not None and (not isinstance(names, list) or len(names) != model.num_classes):
        raise ValueError(f"{path} is damaged: expected {model.num_classes} class_names")
    for name, part in fittable_parts(model).items():
        part.needs_fitting = name in unfitted
    model.class_names = names


@torch.no_grad()
def _unfitted_in_release_0_1(model: Model, config: dict[str, Any]) -> list[str]:
    """Its files do not say. But its constructors gave weights that neither fitting nor training leaves in place."""
    unfitted, pool = [], model.pool
    if model.reduce is not None and model.reduce.weight.abs().max() <= model.reduce.in_features**-0.5:
        unfitted.append("reduce")
    if config["pool"]["name"] in ("attn_vlad", "netvlad", "ghost_vlad", "action_vlad"):
        weights, options = pool.state_dict(), pool.options
        centroids = weights["centroids"].float()
        start = vocabulary.assignment_weights(centroids, options["bias"])[0] * (options["alpha"] or math.sqrt(pool.dim))
        tolerance = max(1e-5, 4 * torch.finfo(weights["centroids"].dtype).eps)
        are_unit = bool(((centroids.norm(dim=1) - 1).abs() < tolerance).all())
        if are_unit and torch.allclose(weights["assign.weight"][: len(start)].float(), start, tolerance, tolerance):
            unfitted.append("pool")
    if model.head is not None and not model.head.centre.any():
        unfitted.append("head")
    return unfitted
