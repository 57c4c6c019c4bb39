"""What each project calls its tensors, and how it prepares a photo."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from ...backbones import Preprocessing
from ...backbones.base import IMAGENET_MEAN, IMAGENET_STD

# `F.normalize`'s, which every one of the projects uses.
EPS = 1e-12

_IMAGENET = Preprocessing(IMAGENET_MEAN, IMAGENET_STD, (480, 640), "keep")
# MatConvNet's VGG-16 takes pixels from 0 to 255, less this mean.
_MATCONVNET = replace(_IMAGENET, mean=(123.68 / 255, 116.779 / 255, 103.939 / 255), std=(1 / 255,) * 3)


class Source(NamedTuple):
    """Prefixes of keys, without any `module.`"""

    trunk: str
    layer: str
    whitening: str | None
    preprocessing: Preprocessing
    assign: str = "conv"
    centroids: str = "centroids"
    always_biased: bool = False
    d_major: bool = False
    """The centres are [D,K], and the descriptor lists channel after channel."""


_DVG = replace(_IMAGENET, resize="stretch", resampling="torch_bilinear")

SOURCES: dict[str, list[Source]] = {
    "pytorch-netvlad": [Source("encoder.", "pool.", None, _IMAGENET)],
    "patch-netvlad": [
        Source("encoder.", "pool.", "WPCA.0.", replace(_IMAGENET, resize="stretch", resampling="pillow_bilinear"))
    ],
    "openibl": [
        Source(
            "base_model.base.",
            "net_vlad.",
            "pca_layer.",
            replace(_MATCONVNET, resize="stretch", resampling="pillow_bilinear"),
        )
    ],
    "lyakaap": [
        Source(f"{outer}base_model.", f"{outer}net_vlad.", None, _IMAGENET, always_biased=True)
        for outer in ("", "embed_net.")
    ],
    "hloc": [
        Source(
            "backbone.",
            "netvlad.",
            "whiten.",
            replace(_MATCONVNET, max_side=1024, resampling="opencv_area"),
            assign="score_proj",
            centroids="centers",
            d_major=True,
        )
    ],
    "dvg": [
        Source("backbone.", "aggregation.", None, _DVG),
        Source("backbone.", "aggregation.0.", "aggregation.1.", _DVG),
    ],
}

MARKERS = {
    "megaloc": "aggregator.agg.",
    "salad": "aggregator.cluster_features.",
    "boq": "aggregator.boqs.",
    "vlad-buff": "aggregator.centroids",
    "supervlad": "aggregation.conv.weight",
}
"""For the projects with another aggregator than NetVLAD: how some key begins in their files alone."""

_SQUARE = replace(_IMAGENET, size=(322, 322), resize="stretch", multiple=14)
PREPROCESSING = {
    "megaloc": replace(_SQUARE, resampling="torch_bilinear"),
    "salad": replace(_SQUARE, resampling="pillow_bilinear"),
    "boq": replace(_SQUARE, resampling="torch_bicubic"),
    "vlad-buff": replace(_SQUARE, resampling="pillow_bilinear"),
    "supervlad": replace(_SQUARE, resampling="torch_bilinear_aliased"),
}
BOQ_RESNET_SIZE = (384, 384)


def recognise_aggregator(keys: Collection[str]) -> str | None:
    """Which of the projects in `MARKERS` these keys come from, if any."""
    found = next((name for name, marker in MARKERS.items() if any(key.startswith(marker) for key in keys)), None)
    # SuperVLAD's code descends from dvg's, and so a dvg file that lacks its centroids looks like one of its own.
    if found == "supervlad" and ("backbone.cls_token" not in keys or "aggregation.centroids" in keys):
        return None
    return found
