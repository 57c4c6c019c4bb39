"""From a checkpoint's tensors to a model or a layer, with every weight accounted for."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...backbones import ImageSize
from ...files import PathLike
from ...layers import NetVLAD, Whitening
from ...layers.inputs import Layout, check_choice
from ...layers.netvlad import Order
from ..model import Model
from .reading import Contents, Tensors, read_checkpoint, read_openibl_whitening
from .sources import SOURCES, Source
from .trunks import empty_trunk

# `F.normalize`'s, which every one of the projects uses.
_EPS = 1e-12
# Batch norm's counter is absent from older files, and no result depends on it.
_COUNTER = ".num_batches_tracked"


def import_checkpoint(
    path: PathLike,
    *,
    source: str | None = None,
    whitening: PathLike | None = None,
    image_size: ImageSize | None = None,
    use_exif: bool = False,
    layer_only: bool = False,
) -> Model | NetVLAD:
    """Another project's weights as a `Model` with its pre-processing, or as a layer if the file has no backbone.

    It is on the CPU, in float32 and in eval mode, and gives that project's descriptors. See docs/migrating.md.

    Args:
        source: "pytorch-netvlad", "patch-netvlad", "lyakaap", "openibl", "hloc" or "dvg". By default the keys tell.
        whitening: OpenIBL's separate .h5 file.
        image_size: resize photos to this instead of as the project does.
        use_exif: turn photos upright by their EXIF tag, which none of the projects does.
        layer_only: take the pooling layer alone, from under any backbone.
    """
    path = Path(path).expanduser()
    if source is not None:
        check_choice("source", source, SOURCES)
    contents = read_checkpoint(path)
    name, keys = _recognise(path, contents, source)
    tensors = {key: t for key, t in contents.tensors.items() if not key.endswith(_COUNTER)}
    if whitening is not None:
        if name != "openibl" or f"{keys.whitening}weight" in tensors:
            raise ValueError(f"a separate whitening goes with an OpenIBL file that has none, which {path} is not")
        tensors |= {f"{keys.whitening}{k}": t for k, t in read_openibl_whitening(Path(whitening).expanduser()).items()}
    if layer_only:
        tensors = {key: t for key, t in tensors.items() if key.startswith(keys.layer)}
    stock = _Stock(path, name, tensors)
    if all(key.startswith(keys.layer) for key in tensors):
        # hloc's own layer takes [B,D,N].
        layer = _layer(stock, keys, "channels_first" if name == "hloc" else "auto")
        stock.finish()
        return layer.eval()

    rule = replace(keys.preprocessing, mean=contents.mean or keys.preprocessing.mean, use_exif=use_exif)
    below = {key.removeprefix(keys.trunk): t for key, t in tensors.items() if key.startswith(keys.trunk)}
    backbone, trunk_keys = empty_trunk(below, rule if image_size is None else rule.resized(image_size))
    trunk = {
        key: torch.tensor(0) if key.endswith(_COUNTER) else stock.take(keys.trunk + trunk_keys[key], empty.shape)
        for key, empty in backbone.state_dict().items()
    }
    layer = _layer(stock, keys, "channels_last", backbone.dim)
    projection = _whitening(stock, keys, layer.out_features, promised="num_pcs" in contents.beside)
    stock.finish()
    backbone.load_state_dict(trunk, assign=True)
    logging.getLogger("attn_vlad").info("read %s as %s's %s", path.name, name, backbone.config["name"])
    return Model(backbone, layer, whitening=projection).eval()


class _Stock:
    """Hands out a file's tensors, and at the end reports those that were missing, misshapen or left over."""

    def __init__(self, path: Path, source: str, tensors: Tensors) -> None:
        self.tensors, self._subject = dict(tensors), f"{path} does not fit {source}'s format"
        self._found = list(tensors)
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

    def finish(self) -> None:
        faults = self._faults | {"unexpected": list(self.tensors)}
        if report := "; ".join(f"{kind}: {_some(keys)}" for kind, keys in faults.items() if keys):
            hint = ". In Python, layer_only=True takes the pooling layer from under another backbone"
            raise ValueError(
                f"{self._subject}. Expected keys that are {report}. Found {_some(self._found)}"
                + hint * (len(self.tensors) > 0 and len(self._faults["missing"]) > 2)
            )


def _recognise(path: Path, contents: Contents, wanted: str | None) -> tuple[str, Source]:
    """Of the formats whose pooling layer is in the file, the one that explains most keys."""
    tensors = contents.tensors
    options = [(name, keys) for name, variants in SOURCES.items() for keys in variants if wanted in (None, name)]
    bare = [(name, keys._replace(layer="")) for name, keys in options if all(key.count(".") < 2 for key in tensors)]

    def evidence(option: tuple[str, Source]) -> tuple[bool, int, bool]:
        name, keys = option
        has_layer = any(keys.layer + key in tensors for key in (keys.centroids, f"{keys.assign}.weight"))
        prefixes = tuple(filter(None, (keys.trunk, keys.layer, keys.whitening)))
        explained = sum(key.startswith(prefixes) for key in tensors)
        # Only its further entries tell a Patch-NetVLAD training file from pytorch-NetVlad's.
        return has_layer, explained, name == "patch-netvlad" and bool({"not_improved", "num_pcs"} & contents.beside)

    best = max(options + bare, key=evidence)
    if not evidence(best)[0]:
        expected = dict.fromkeys(keys.layer + keys.centroids for _, keys in options + bare)
        raise ValueError(
            f"{path} has no NetVLAD layer in a known format. Expected one of the keys {', '.join(expected)}. "
            f"Found {_some(list(tensors))}"
        )
    return best


def _layer(stock: _Stock, keys: Source, layout: Layout, dim: int | None = None) -> NetVLAD:
    assign, centres = f"{keys.layer}{keys.assign}.", keys.layer + keys.centroids
    sizes = (1, 1)
    if (weight := stock.tensors.get(assign + "weight")) is not None and weight.ndim >= 2:
        sizes = (weight.shape[0], weight.shape[1])
    clusters, dim = sizes[0], dim or sizes[1]
    state = {
        "assign.weight": stock.take(assign + "weight", (clusters, dim)),
        "centroids": stock.take(centres, (dim, clusters)).T if keys.d_major else stock.take(centres, (clusters, dim)),
    }
    if keys.always_biased or assign + "bias" in stock.tensors:
        state["assign.bias"] = stock.take(assign + "bias", (clusters,))
    order: Order = "d_major" if keys.d_major else "k_major"
    layer = NetVLAD(dim, clusters, bias="assign.bias" in state, eps=_EPS, layout=layout, order=order)
    layer.load_state_dict(state)
    return layer


def _whitening(stock: _Stock, keys: Source, inputs: int, promised: bool) -> Whitening | None:
    parts = [stock.tensors.get(f"{keys.whitening}{name}") for name in ("weight", "bias")]
    sizes = [len(part) for part in parts if part is not None and part.ndim] + [1] * promised
    if keys.whitening is None or not sizes:
        return None
    weight = stock.take(keys.whitening + "weight", (sizes[0], inputs))
    return Whitening.from_weights(weight, stock.take(keys.whitening + "bias", sizes[:1]))


def _some(keys: list[str], most: int = 8) -> str:
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return ", ".join(keys[:most]) + more if keys else "no tensors"
