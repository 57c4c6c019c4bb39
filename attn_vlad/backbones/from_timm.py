"""Any timm model as a backbone."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from .base import (
    HEAD_OUTPUTS,
    Backbone,
    ImageSize,
    UnsupportedModelError,
    evaluating,
)
from .facets import FACETS, cut_at_facet
from .grid_pools import replace_grid_pools
from .pruning import drop_unused
from .timm_networks import (
    create_network,
    is_foreign,
    name_of,
    preprocessing_of,
    registered_name,
    stage_index,
    stage_maps,
)


class TimmBackbone(Backbone):
    """The local descriptors of a timm model, which it takes over and cuts down.

    `features` is None for the last ones, a stage's name or number ("layer3", -2), a ViT's facet ("value", "key:9"),
    or "pre_logits" or "logits" as a 1×1 map.
    """

    def __init__(
        self,
        network: Any,
        features: str | int | None = None,
        image_size: ImageSize | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        replace_grid_pools(network)
        self.network, self.training = network, network.training
        self.came_ready_made = options is None or is_foreign(network) or any(map(callable, options.values()))
        name = name_of(network)
        options = _guess_options(network, features) if options is None else options
        self.config = {"kind": "timm", "name": name, "features": features, "options": options}
        self.preprocessing = preprocessing_of(network, image_size)
        self.fixed_size = self.preprocessing.resize == "stretch"
        self.dim = network.num_features
        self._stage: int | None = None
        self._format = "map"
        self._prefix = getattr(network, "num_prefix_tokens", 0)

        small = (4 * self.preprocessing.multiple,) * 2 if getattr(network, "dynamic_img_size", False) else None
        with evaluating(self):
            example = self.example(small)
            if isinstance(features, str) and features.partition(":")[0] in FACETS:
                cut_at_facet(network, features)
                self.dim = network.num_features
            elif features in HEAD_OUTPUTS:
                if not hasattr(network, "forward_head"):
                    raise UnsupportedModelError(f"{name} has no classifier, so it has no {features}")
                self._format = str(features)
            elif features is not None:
                self._stage = stage_index(network, features)
            if self._stage is None and features not in HEAD_OUTPUTS and not self._recognise_output(example):
                self._stage = -1
            if self._stage is not None and not self._gives_stage(example):
                raise UnsupportedModelError(f"cannot tell which outputs of {name} are its local descriptors")
            self.record_shape(drop_unused(self, example))
        is_grid = self._format == "grid" and self._stage is None
        self.has_class_token = is_grid and getattr(network, "cls_token", None) is not None

    @classmethod
    def create(
        cls,
        name: str,
        pretrained: bool,
        features: str | int | None,
        image_size: ImageSize | None,
        options: dict[str, Any],
    ) -> Self:
        network, options = create_network(name, pretrained, image_size, options)
        return cls(network, features, image_size, options)

    def _untrained(self) -> Self:
        name, size = registered_name(self.config["name"]), list(self.preprocessing.size)
        return self.create(name, False, self.config["features"], size, self.config["options"])

    def forward(self, images: Tensor, with_class_token: bool = False) -> Any:
        if self._stage is not None:
            return stage_maps(self.network, images, [self._stage])[0]
        if self._format in HEAD_OUTPUTS:
            output = self.network.forward_features(images)
            return self.network.forward_head(output, pre_logits=self._format == "pre_logits")[..., None, None]
        output = self.network.forward_features(images)
        if self._format in ("map", "channels_last"):
            return output if self._format == "map" else output.permute(0, 3, 1, 2)
        tokens = output[:, self._prefix :]
        if self._format == "tokens":
            return tokens
        maps = tokens.transpose(1, 2).unflatten(2, self._grid(images))
        return (maps, output[:, 0]) if with_class_token else maps

    def _grid(self, images: Tensor) -> tuple[int, int]:
        return self.network.patch_embed.dynamic_feat_size(images.shape[2:])

    @torch.no_grad()
    def _gives_stage(self, example: Tensor) -> bool:
        """Whether `forward_intermediates` gives a map as wide as `feature_info` says that the stage is."""
        try:
            output, stage = self(example), self.network.feature_info[self._stage]
        except (AttributeError, RuntimeError, TypeError):
            return False
        return isinstance(output, Tensor) and output.ndim == 4 and output.shape[1] == stage["num_chs"]

    @torch.no_grad()
    def _recognise_output(self, example: Tensor) -> bool:
        """Set the format of `forward_features`, or return False unless it plainly gives one vector per position."""
        output = self.network.forward_features(example)
        if not isinstance(output, Tensor):
            return False
        if output.ndim == 4:
            is_channels_last = getattr(self.network, "output_fmt", None) == "NHWC"
            self._format = "channels_last" if is_channels_last else "map"
            return output.shape[3 if is_channels_last else 1] == self.dim
        if output.ndim != 3 or output.shape[2] != self.dim:
            return False
        count = output.shape[1] - self._prefix
        embedding = getattr(self.network, "patch_embed", None)
        drops_patches = getattr(getattr(self.network, "patch_drop", None), "prob", 0) > 0
        if not drops_patches and hasattr(embedding, "dynamic_feat_size") and math.prod(self._grid(example)) == count:
            self._format = "grid"
            return True
        # Tokens that fill no grid of the image's proportions include, or are only, an undeclared class token.
        self._format = "tokens"
        height, width = example.shape[2:]
        return count > 1 and math.isqrt(count * height * width) ** 2 == count * height * width


def _guess_options(network: Any, features: str | int | None) -> dict[str, Any]:
    """The common arguments of `timm.create_model` that change a network's trunk."""
    options: dict[str, Any] = {}
    if getattr(network, "in_chans", 3) != 3:
        options["in_chans"] = network.in_chans
    embedding = getattr(network, "patch_embed", None)
    built_for = getattr(embedding, "img_size", None)
    if built_for and tuple(built_for) != tuple(network.pretrained_cfg["input_size"][1:]):
        options["img_size"] = list(built_for)
    if getattr(network, "dynamic_img_size", False):
        options |= {"dynamic_img_size": True, "dynamic_img_pad": getattr(embedding, "dynamic_img_pad", False)}
    if features in HEAD_OUTPUTS:
        options["num_classes"] = network.num_classes
    if hasattr(network, "fc_norm") and isinstance(network.global_pool, str):
        options["global_pool"] = network.global_pool
    return options
