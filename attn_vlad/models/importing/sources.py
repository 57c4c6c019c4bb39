"""What each project calls its tensors, and how it prepares a photo."""

from dataclasses import replace
from typing import NamedTuple

from ...backbones import Preprocessing
from ...backbones.base import IMAGENET_MEAN, IMAGENET_STD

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
