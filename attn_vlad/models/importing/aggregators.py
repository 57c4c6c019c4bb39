"""The models of MegaLoc, SALAD, BoQ, SuperVLAD and VLAD-BuFF."""

import re
from pathlib import Path

from torch import Tensor

from ...backbones import Backbone
from ...layers import SALAD, BoQ, NetVLAD, Pooling, SuperVLAD
from ...layers.boq import HEAD_DIM
from ...layers.inputs import Layout, check_count
from ..model import Model
from .reading import Contents
from .sources import BOQ_RESNET_SIZE, EPS, PREPROCESSING
from .stock import Stock
from .trunks import dinov2_trunk, sequential_trunk

_LAYER = {"megaloc": "aggregator.agg.", "supervlad": "aggregation."}
# By the clusters and ghosts together, in its releases.
_SUPERVLAD_GHOSTS = {5: 1, 3: 2}
# From the beginnings of our keys to those of theirs.
_SALAD_KEYS = {"features.": "cluster_features.", "token.0.": "token_features.0.", "token.3.": "token_features.2."}
_BOQ_KEYS = {"project.": "proj_c.", "norm.": "norm_input.", "mix.": "fc."}
_BOQ_BLOCK_KEYS = {
    "attention.": "encoder.self_attn.",
    "attention_norm.": "encoder.norm1.",
    "mlp.0.": "encoder.linear1.",
    "mlp.2.": "encoder.linear2.",
    "mlp_norm.": "encoder.norm2.",
    "query_attention.": "self_attn.",
    "query_norm.": "norm_q.",
    "answer_attention.": "cross_attn.",
    "answer_norm.": "norm_out.",
}


def import_aggregator(
    path: Path, contents: Contents, name: str, layer_only: bool, num_ghosts: int | None
) -> Model | Pooling:
    """The model or the layer of the project `name`, which is one of `MARKERS`."""
    if name == "supervlad" and not layer_only and any(key.startswith("encoder.") for key in contents.tensors):
        raise ValueError(
            f"{path} is SuperVLAD with its cross-image encoder, whose descriptor of a photo depends on the other "
            'photos in the batch. Import the release "SuperVLAD" without cross-image encoder, the second in the '
            "table of github.com/Lu-Feng/SuperVLAD"
        )
    prefix = _LAYER.get(name, "aggregator.")
    stock = Stock(
        path, name, {key: t for key, t in contents.tensors.items() if not layer_only or key.startswith(prefix)}
    )
    if all(key.startswith(prefix) for key in stock.tensors):
        if "aggregator.pca_rot" in stock.tensors:
            raise ValueError(f"{path} has a VLAD-BuFF layer that needs its projection; import the whole model")
        pool = _pool(stock, name, prefix, None, "auto", num_ghosts)
        stock.finish()
        return pool

    is_reduced = name == "vlad-buff" and any(key.startswith("aggregator.pca_") for key in stock.tensors)
    backbone = _trunk(stock, name, is_reduced)
    pool = _pool(stock, name, prefix, None if is_reduced else backbone.dim, "channels_last", num_ghosts)
    reduction = _reduction(stock, backbone.dim, pool.dim) if is_reduced else None
    whitening = None
    if (projection := _projection(name, contents)) is not None:
        whitening = stock.take_whitening(projection, pool.out_features)
    if name == "vlad-buff":
        # Its script fits several sizes in turn, and saves the earlier ones with each.
        stock.discard("WPCA_")
    stock.finish()
    model = Model(backbone, pool, whitening=whitening)
    if reduction is not None:
        if model.reduce is None:
            raise ValueError(f"{path}: expected pca_rot to reduce the {backbone.dim} channels, but it keeps them all")
        model.reduce.load_state_dict(reduction)
    return model


def _trunk(stock: Stock, name: str, unit_tokens: bool) -> Backbone:
    rule = PREPROCESSING[name]
    if name != "boq":
        is_wrapped = any(key.startswith("backbone.model.") for key in stock.tensors)
        options = {"unit_tokens": True} if unit_tokens else {}
        return dinov2_trunk(stock, "backbone.model." if is_wrapped else "backbone.", rule, **options)
    if any(key.startswith("backbone.net.") for key in stock.tensors):
        return sequential_trunk(stock, "backbone.net.", rule.resized(BOQ_RESNET_SIZE))
    stock.discard("backbone.dino.norm.")
    return dinov2_trunk(stock, "backbone.dino.", rule, final_norm=False)


def _pool(stock: Stock, name: str, prefix: str, dim: int | None, layout: Layout, num_ghosts: int | None) -> Pooling:
    """Without `dim`, the layer's own weights tell it."""
    if name == "supervlad":
        return _super_vlad(stock, prefix, dim, layout, num_ghosts)
    return {"boq": _boq, "vlad-buff": _vlad_buff}.get(name, _salad)(stock, prefix, dim, layout)


def _salad(stock: Stock, prefix: str, dim: int | None, layout: Layout) -> Pooling:
    pool = SALAD(
        dim or stock.size(prefix + "score.0.weight", 1),
        stock.size(prefix + "score.3.weight"),
        cluster_dim=stock.size(prefix + "cluster_features.3.weight"),
        token_dim=stock.size(prefix + "token_features.2.weight"),
        hidden_dim=stock.size(prefix + "score.0.weight"),
        layout=layout,
    )
    stock.discard(prefix + "dust_bin")
    pool.load_state_dict(stock.take_state(pool, lambda key: prefix + _renamed(key, _SALAD_KEYS)))
    return pool


def _boq(stock: Stock, prefix: str, dim: int | None, layout: Layout) -> Pooling:
    blocks = {key.split(".")[2] for key in stock.tensors if key.startswith(prefix + "boqs.")}
    width = max(1, stock.size(prefix + "proj_c.weight") // HEAD_DIM) * HEAD_DIM
    pool = BoQ(
        dim or stock.size(prefix + "proj_c.weight", 1),
        width=width,
        num_queries=stock.size(prefix + "boqs.0.queries", 1),
        num_blocks=max(1, len(blocks)),
        num_rows=stock.size(prefix + "fc.weight"),
        layout=layout,
    )

    def their_key(key: str) -> str:
        if (inner := re.fullmatch(r"blocks\.(\d+)\.(.*)", key)) is None:
            return prefix + _renamed(key, _BOQ_KEYS)
        return f"{prefix}boqs.{inner[1]}." + _renamed(inner[2], _BOQ_BLOCK_KEYS).replace(".out.", ".out_proj.")

    # torch keeps an attention's three projections in one tensor.
    for key, empty in pool.state_dict().items():
        attention, is_query, kind = their_key(key).partition(".query.")
        if is_query:
            thirds = stock.take(f"{attention}.in_proj_{kind}", (3 * width, *empty.shape[1:])).chunk(3)
            for part, third in zip(("query", "key", "value"), thirds, strict=True):
                stock.tensors[f"{attention}.{part}.{kind}"] = third
    pool.load_state_dict(stock.take_state(pool, their_key))
    return pool


def _super_vlad(stock: Stock, prefix: str, dim: int | None, layout: Layout, ghosts: int | None) -> Pooling:
    key = prefix + "conv.weight"
    rows, dim = stock.size(key), dim or stock.size(key, 1)
    if key not in stock.tensors:
        ghosts = 0
    elif ghosts is None and (ghosts := _SUPERVLAD_GHOSTS.get(rows)) is None:
        raise ValueError(
            f"{stock.path} does not say how many of the {rows} clusters in {key} are ghosts: pass num_ghosts, or "
            "--num-ghosts, with the --ghost_clusters that it was trained with"
        )
    check_count("num_ghosts", ghosts, least=0)
    if ghosts >= rows:
        raise ValueError(f"expected num_ghosts below the {rows} clusters of {stock.path}, got {ghosts}")
    pool = SuperVLAD(dim, rows - ghosts, ghosts, eps=EPS, layout=layout)
    pool.load_state_dict({"assign.weight": stock.take(key, (rows, dim))})
    return pool


def _vlad_buff(stock: Stock, prefix: str, dim: int | None, layout: Layout) -> Pooling:
    key = prefix + "conv.weight"
    shape = stock.size(key), dim or stock.size(key, 1)
    pool = NetVLAD(shape[1], shape[0], bias=False, eps=EPS, burstiness=True, layout=layout)
    state = {"assign.weight": stock.take(key, shape), "centroids": stock.take(prefix + "centroids", shape)}
    for name, value in zip(("slope", "offset", "power"), stock.take(prefix + "ab_params", (3,)), strict=True):
        state[f"burstiness.{name}"] = value
    pool.load_state_dict(state)
    return pool


def _reduction(stock: Stock, inputs: int, outputs: int) -> dict[str, Tensor]:
    rotation = stock.take("aggregator.pca_rot", (outputs, inputs))
    return {"weight": rotation, "bias": -rotation @ stock.take("aggregator.pca_mean", (inputs,))}


def _projection(name: str, contents: Contents) -> str | None:
    """The prefix of the linear layer after the pool."""
    if name == "megaloc":
        return "aggregator.linear."
    if name != "vlad-buff":
        return None
    sizes = [int(found[1]) for key in contents.tensors if (found := re.match(r"WPCA_(\d+)\.", key))]
    size = contents.beside.get("num_pcs", max(sizes, default=None))
    return None if size is None else f"WPCA_{size}.0."


def _renamed(key: str, beginnings: dict[str, str]) -> str:
    return next((new + key.removeprefix(old) for old, new in beginnings.items() if key.startswith(old)), key)
