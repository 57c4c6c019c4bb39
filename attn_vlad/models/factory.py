"""Building a model by name, or from a timm or torchvision model."""

from typing import Any

from torch import nn

from ..backbones import Backbone, ImageSize, create_backbone, wrap_network
from ..layers import POOLS, Pooling
from ..layers.inputs import check_count
from .model import Model

type PoolSource = str | type[Pooling] | Pooling


def create_model(
    name: str | type[Backbone] | Backbone,
    pool: PoolSource = "attn_vlad",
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
    """A backbone under a pooling layer: images [B,C,H,W] or clips [B,C,T,H,W] to logits or unit descriptors.

    Call its `init_from_data` before you use or train it.

    Args:
        name: a timm name, a torchvision one such as "r3d_18" or "torchvision/resnet18", "five_conv", or a registered
            backbone's name or class. Or a backbone, which the new model shares: a `MultiScale`, or another model's.
        pool: a name from `list_pools`, a subclass of `Pooling`, or a pool, which the new model shares.
        num_classes: 0 for a model that gives descriptors.
        pretrained: whether to download the backbone's weights.
        num_clusters: K, by default the pool's own. A pool without clusters ignores it.
        features: where to pool: None for the last stage, a stage such as "layer3", a ViT's facet, such as "value"
            for the last block's values or "key:9", or the classifier's own "pre_logits" or "logits".
        image_size: the side, or (height, width), that photos are resized to. By default the backbone's own.
        reduce_dim: the channels to project to before pooling, or 0 for no projection. By default 128 for a VLAD
            classifier, and none otherwise.
        backbone_options: keyword arguments for the backbone's constructor, such as {"in_chans": 1}.
        **pool_options: keyword arguments for the pooling layer.

    Examples:
        >>> images = torch.randn(4, 3, 64, 64)
        >>> model = av.create_model("resnet18", num_classes=10, pretrained=False, num_clusters=4)
        >>> model.init_from_data(images)(images).shape
        torch.Size([4, 10])
    """
    chosen = _resolve(pool)
    if not isinstance(name, Backbone):
        backbone = create_backbone(name, pretrained, features, image_size, backbone_options)
    elif features is not None or backbone_options is not None:
        raise ValueError("features and backbone_options go with a backbone's name, not with a finished backbone")
    else:
        name.check_ready()
        backbone = name if image_size is None else name.for_size(image_size)
    return _assemble(backbone, chosen, num_classes, num_clusters, reduce_dim, pool_options)


def replace_pooling(
    model: nn.Module,
    pool: PoolSource = "attn_vlad",
    num_clusters: int | None = None,
    num_classes: int | None = None,
    *,
    features: str | int | None = None,
    image_size: ImageSize | None = None,
    reduce_dim: int | None = None,
    **pool_options: Any,
) -> Model:
    """A new `Model` with a copy of a timm or torchvision model's trunk, and a new pooling layer and head.

    `model` is left as it is. `num_classes` defaults to its own; see `create_model` for the other arguments.

    Examples:
        >>> import timm
        >>> images = torch.randn(4, 3, 64, 64)
        >>> model = av.replace_pooling(timm.create_model("test_resnet", num_classes=10), num_clusters=4)
        >>> model.init_from_data(images)(images).shape
        torch.Size([4, 10])
    """
    chosen = _resolve(pool)
    if isinstance(model, Model):
        raise TypeError(
            "expected a timm or torchvision model; for one of this package's, call upgrade_model(model) to keep its "
            "vocabulary, or create_model(model.backbone, pool)"
        )
    backbone = wrap_network(model, features, image_size)
    classes = _count_classes(model) if num_classes is None else num_classes
    return _assemble(backbone, chosen, classes, num_clusters, reduce_dim, pool_options)


def _resolve(pool: PoolSource) -> type[Pooling] | Pooling:
    if isinstance(pool, str):
        return POOLS[pool]
    if not issubclass(pool if isinstance(pool, type) else type(pool), Pooling):
        raise TypeError(f"expected a pool's name, a subclass of av.Pooling or an instance of one, got {pool!r}")
    return pool


def _assemble(
    backbone: Backbone,
    pool: type[Pooling] | Pooling,
    classes: int,
    clusters: int | None,
    reduce_dim: int | None,
    options: dict[str, Any],
) -> Model:
    backbone.find_shape()
    if not isinstance(pool, type):
        if options or clusters is not None or reduce_dim not in (None, pool.dim):
            raise ValueError("num_clusters, reduce_dim and a pool's options go with its name or class, not an instance")
        reduce_dim = pool.dim
    elif reduce_dim is None:
        reduce_dim = min(backbone.dim, pool.classifier_dim) if classes and pool.classifier_dim else 0
    check_count("reduce_dim", reduce_dim, least=0)
    if reduce_dim > backbone.dim:
        raise ValueError(f"expected a reduce_dim of at most the backbone's {backbone.dim} channels, got {reduce_dim}")
    if isinstance(pool, type):
        pool = pool.for_model(reduce_dim or backbone.dim, clusters, **options)
    model, like = Model(backbone, pool, classes), backbone.like_weights()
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
