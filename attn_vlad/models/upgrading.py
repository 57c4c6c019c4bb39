"""From a trained NetVLAD model to an AttnVLAD one that starts out with the same outputs."""

import copy
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..layers import AttnVLAD, Whitening
from .model import Model


@torch.no_grad()
def upgrade_model(model: Model, **options: Any) -> Model:
    """A copy of `model` with gates and non-local branches to fine-tune. `options` are those of `AttnVLAD`.

    The branches enter the whitening, or else the head, through weights that start at zero. A model with neither would
    give longer descriptors, so it gets branches only if `non_local` asks for them. Clips come out the same only
    from an ActionVLAD: the other two pool frame by frame.

    Examples:
        >>> images = torch.randn(2, 3, 64, 64)
        >>> model = av.create_model("test_resnet", "netvlad", num_classes=10, pretrained=False).eval()
        >>> torch.allclose(av.upgrade_model(model)(images), model(images), atol=1e-5)
        True
    """
    if not isinstance(model, Model):
        raise TypeError("expected a Model with a VLAD layer; for a layer alone, call AttnVLAD.from_netvlad")
    if model.whitening is None and model.head is None:
        options = {"non_local": None} | options
    pool = AttnVLAD.from_netvlad(model.pool, **options)
    upgraded = copy.deepcopy(model)
    upgraded.pool = pool
    added = pool.out_features - model.pool.out_features
    # The branches take their share of the descriptor's unit length.
    shrinkage = math.hypot(1, *pool.non_local_weight.values())

    def widened(weight: Tensor) -> Tensor:
        return pad(weight, (0, added)).mul_(shrinkage)

    if model.whitening is not None:
        upgraded.whitening = Whitening.from_weights(widened(model.whitening.weight), model.whitening.bias.clone())
    elif model.head is not None:
        head = upgraded.reset_head(model.num_classes).head
        assert head is not None
        centre = pad(model.head.centre, (0, added)) / shrinkage
        upgraded.class_names = model.class_names
        head.load_state_dict({"weight": widened(model.head.weight), "bias": model.head.bias, "centre": centre})
    return upgraded
