"""Building a model by name, or from a timm or torchvision model."""

from typing import Any

from torch import nn

from ..backbones import Backbone, ImageSize, create_backbone, wrap_network
from ..layers import VLAD
from ..layers.inputs import check_choice, check_count
from .model import POOLS, Model

# A classifier has K·D weights per class, so it reduces D to this by default.
_CLASSIFIER_DIM = 128


def create_model(
    name: str | Backbone,
    pool: str = "attn_vlad",
    num_classes: int = 0,
    pretrained: bool = True,
    *,
    num_clusters: int | None = None,
    features: str | int | None = None,
    image_size: ImageSize | None = None,
    reduce_dim: int | None = None,
    backbone_options: dict[str, Any] | None = None,
    **pool_options: Any,
) -> Model:
    """A timm or torchvision backbone under a pooling layer. Call its `init_from_data` before use.

    Args:
        name: a timm name, or a torchvision one such as "r3d_18" or "torchvision/resnet18", or "five_conv". Or a
            backbone, which the new model shares: a `MultiScale`, a `StackedISA`, or another model's.
        pool: "attn_vlad", "netvlad", "ghost_vlad", "action_vlad", "avg" or "gem".
        num_classes: 0 for a model that gives descriptors.
        pretrained: whether to download the backbone's weights.
        num_clusters: K, 64 by default. "avg" and "gem" ignore it.
        features: where to pool: None for the last stage, a stage such as "layer3", a ViT's facet, such as "value"
            for the last block's values or "key:9", or the classifier's own "pre_logits" or "logits".
        image_size: the side, or (height, width), that photos are resized to. By default the backbone's own.
        reduce_dim: the channels to project to before pooling, or 0 for no projection. By default 128 for a VLAD
            classifier, and none otherwise.
        backbone_options: keyword arguments for the backbone's constructor, such as {"in_chans": 1}.
        pool_options: keyword arguments for the pooling layer.
    """
    check_choice("pool", pool, POOLS)
    if not isinstance(name, Backbone):
        backbone = create_backbone(name, pretrained, features, image_size, backbone_options)
    elif features is not None or backbone_options is not None:
        raise ValueError("features and backbone_options go with a backbone's name, not with a finished backbone")
    else:
        name.check_ready()
        backbone = name if image_size is None else name.for_size(image_size)
    return _assemble(backbone, pool, num_classes, num_clusters, reduce_dim, pool_options)


def replace_pooling(
    model: nn.Module,
    pool: str = "attn_vlad",
    num_clusters: int | None = None,
    num_classes: int | None = None,
    *,
    features: str | int | None = None,
    image_size: ImageSize | None = None,
    reduce_dim: int | None = None,
    **pool_options: Any,
) -> Model:
    """A new model with a copy of a timm or torchvision model's trunk, and a new pooling layer and head.

    `model` is left as it is. `num_classes` defaults to its own; see `create_model` for the other arguments.
    """
    check_choice("pool", pool, POOLS)
    if isinstance(model, Model):
        raise TypeError(
            "expected a timm or torchvision model; for one of this package's, call upgrade_model(model) to keep its "
            "vocabulary, or create_model(model.backbone, pool)"
        )
    backbone = wrap_network(model, features, image_size)
    classes = _count_classes(model) if num_classes is None else num_classes
    return _assemble(backbone, pool, classes, num_clusters, reduce_dim, pool_options)


def _assemble(
    backbone: Backbone, pool: str, classes: int, clusters: int | None, reduce_dim: int | None, options: dict[str, Any]
) -> Model:
    is_vlad = issubclass(POOLS[pool], VLAD)
    if reduce_dim is None:
        reduce_dim = min(backbone.dim, _CLASSIFIER_DIM) if is_vlad and classes else 0
    check_count("reduce_dim", reduce_dim, least=0)
    if reduce_dim > backbone.dim:
        raise ValueError(f"expected a reduce_dim of at most the backbone's {backbone.dim} channels, got {reduce_dim}")
    if is_vlad and clusters is not None:
        options = options | {"num_clusters": clusters}
    model = Model(backbone, POOLS[pool](reduce_dim or backbone.dim, layout="channels_last", **options), classes)
    like = next(backbone.parameters())
    for part in model.children():
        if part is not backbone:
            part.to(like).train(backbone.training)
    model.training = backbone.training
    return model


def _count_classes(model: nn.Module) -> int:
    if isinstance(classes := getattr(model, "num_classes", None), int):
        return classes
    head = next(getattr(model, name) for name in ("fc", "classifier", "head", "heads") if hasattr(model, name))
    weights = [part.weight for part in head.modules() if isinstance(part, nn.Linear | nn.Conv2d | nn.Conv3d)]
    return len(weights[-1]) if weights else 0
