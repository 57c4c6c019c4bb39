"""The NetVLAD models of other projects."""

from dataclasses import replace
from pathlib import Path

from ...layers import NetVLAD
from ...layers.inputs import Layout
from ...layers.netvlad import Order
from ..model import Model
from .reading import Contents, read_openibl_whitening
from .sources import EPS, MARKERS, SOURCES, Source
from .stock import Stock, some
from .trunks import sequential_trunk


def import_netvlad(
    path: Path, contents: Contents, source: str | None, whitening: Path | None, layer_only: bool
) -> tuple[str, Model | NetVLAD]:
    """The project's name, and its model or layer."""
    name, keys = _recognise(path, contents, source)
    tensors = contents.tensors
    if whitening is not None:
        if name != "openibl" or f"{keys.whitening}weight" in tensors:
            raise ValueError(f"a separate whitening goes with an OpenIBL file that has none, which {path} is not")
        tensors = tensors | {f"{keys.whitening}{key}": t for key, t in read_openibl_whitening(whitening).items()}
    if layer_only:
        tensors = {key: t for key, t in tensors.items() if key.startswith(keys.layer)}
    stock = Stock(path, name, tensors)
    if all(key.startswith(keys.layer) for key in stock.tensors):
        # hloc's own layer takes [B,D,N].
        layer = _layer(stock, keys, "channels_first" if name == "hloc" else "auto")
        stock.finish()
        return name, layer

    rule = replace(keys.preprocessing, mean=contents.mean or keys.preprocessing.mean)
    backbone = sequential_trunk(stock, keys.trunk, rule)
    layer, projection = _layer(stock, keys, "channels_last", backbone.dim), None
    if keys.whitening is not None:
        is_present = any(keys.whitening + part in tensors for part in ("weight", "bias"))
        if is_present or "num_pcs" in contents.beside:
            projection = stock.take_whitening(keys.whitening, layer.out_features)
    stock.finish()
    return name, Model(backbone, layer, whitening=projection)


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
        has_further_entries = name == "patch-netvlad" and not {"not_improved", "num_pcs"}.isdisjoint(contents.beside)
        return has_layer, explained, has_further_entries

    best = max(options + bare, key=evidence)
    if not evidence(best)[0]:
        expected = dict.fromkeys(keys.layer + keys.centroids for _, keys in options + bare)
        if wanted is None:
            expected |= dict.fromkeys(MARKERS.values())
        raise ValueError(
            f"{path} has no pooling layer in a known format. Expected one of the keys {', '.join(expected)}. "
            f"Found {some(list(tensors))}"
        )
    return best


def _layer(stock: Stock, keys: Source, layout: Layout, dim: int | None = None) -> NetVLAD:
    assign, centres = f"{keys.layer}{keys.assign}.", keys.layer + keys.centroids
    clusters, dim = stock.size(assign + "weight"), dim or stock.size(assign + "weight", 1)
    state = {
        "assign.weight": stock.take(assign + "weight", (clusters, dim)),
        "centroids": stock.take(centres, (dim, clusters)).T if keys.d_major else stock.take(centres, (clusters, dim)),
    }
    if keys.always_biased or assign + "bias" in stock.tensors:
        state["assign.bias"] = stock.take(assign + "bias", (clusters,))
    order: Order = "d_major" if keys.d_major else "k_major"
    layer = NetVLAD(dim, clusters, bias="assign.bias" in state, eps=EPS, layout=layout, order=order)
    layer.load_state_dict(state)
    return layer
