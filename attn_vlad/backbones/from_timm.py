"""Any timm model as a backbone."""

import math
from typing import Any, Self

import timm
import torch
from torch import Tensor

from .base import (
    Backbone,
    ImageSize,
    Preprocessing,
    UnsupportedModelError,
    as_size,
    channel_statistics,
    evaluating,
    first_convolution,
)
from .facets import FACETS, cut_at_facet
from .pruning import drop_unused

# The families that can resample their position embedding for each input.
_ANY_SIZE = ["vision_transformer", "vision_transformer_hybrid", "eva", "deit"]


class TimmBackbone(Backbone):
    """The local descriptors of a timm model, which it takes over and cuts down.

    `features` is None for the last ones, a stage's name or number ("layer3", -2), or a ViT's facet ("value", "key:9").
    """

    def __init__(
        self,
        network: Any,
        features: str | int | None = None,
        image_size: ImageSize | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.network, self.training = network, network.training
        self.config_is_guessed = options is None
        name = ".".join(filter(None, (network.pretrained_cfg.get(key) for key in ("architecture", "tag"))))
        options = _guess_options(network) if options is None else options
        self.config = {"kind": "timm", "name": name, "features": features, "options": options}
        self.preprocessing = _preprocessing(network, image_size)
        self.dim = network.num_features
        self._stage: int | None = None
        self._format = "map"
        self._prefix = getattr(network, "num_prefix_tokens", 0)

        small = (4 * self.preprocessing.multiple,) * 2 if getattr(network, "dynamic_img_size", False) else None
        with evaluating(self):
            example = self.example(small)
            if isinstance(features, str) and features.partition(":")[0] in FACETS:
                cut_at_facet(network, features)
            elif features is not None:
                self._stage = _stage_index(network, features)
            if self._stage is None and not self._recognise_output(example):
                self._stage = -1
            if self._stage is not None and not self._gives_stage(example):
                raise UnsupportedModelError(f"cannot tell which outputs of {name} are its local descriptors")
            self.record_shape(drop_unused(self, example))

    @classmethod
    def create(
        cls,
        name: str,
        pretrained: bool,
        features: str | int | None,
        image_size: ImageSize | None,
        options: dict[str, Any],
    ) -> Self:
        defaults: dict[str, Any] = {}
        if timm.models.is_model_in_modules(name, _ANY_SIZE):
            defaults = {
                "dynamic_img_size": True,
                "dynamic_img_pad": "hybrid" not in timm.models.model_entrypoint(name).__module__,
            }
        elif image_size is not None and timm.is_model(name) and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
            defaults = {"img_size": list(as_size(image_size))}
        options = defaults | options
        return cls(build_network(name, options, pretrained), features, image_size, options)

    def forward(self, images: Tensor) -> Tensor:
        if self._stage is not None:
            return self.network.forward_intermediates(
                images, indices=[self._stage], norm=True, stop_early=True, intermediates_only=True
            )[0]
        output = self.network.forward_features(images)
        if self._format in ("map", "channels_last"):
            return output if self._format == "map" else output.permute(0, 3, 1, 2)
        tokens = output[:, self._prefix :]
        return tokens if self._format == "tokens" else tokens.transpose(1, 2).unflatten(2, self._grid(images))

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
            last = getattr(self.network, "output_fmt", None) == "NHWC"
            self._format = "channels_last" if last else "map"
            return output.shape[3 if last else 1] == self.dim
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


def build_network(name: str, options: dict[str, Any], pretrained: bool = False) -> Any:
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in options.items()
    }
    # Naming `checkpoint_path` here keeps a saved config from pointing timm at a file.
    return timm.create_model(name, pretrained=pretrained, checkpoint_path=None, **arguments)


def _stage_index(network: Any, features: str | int) -> int:
    names = [stage["module"] for stage in getattr(network, "feature_info", [])]
    if features in names:
        return names.index(features) - len(names)
    if isinstance(features, int) and -len(names) <= features < len(names):
        return features
    raise ValueError(f"expected features to be one of {names}, its number, or a ViT's facet {FACETS}, got {features!r}")


def _preprocessing(network: Any, image_size: ImageSize | None) -> Preprocessing:
    data = timm.data.resolve_model_data_config(network)
    embedding = getattr(network, "patch_embed", None)
    built_for = getattr(embedding, "img_size", None) or data["input_size"][1:]
    convolution = first_convolution(network)
    channels = getattr(network, "in_chans", None) or (convolution.in_channels if convolution else 3)
    mean, std = (channel_statistics(data[key], channels) for key in ("mean", "std"))
    size = as_size(built_for if image_size is None else image_size)
    if getattr(network, "dynamic_img_size", False):
        return Preprocessing(mean, std, size, multiple=network.patch_embed.feat_ratio())
    if network.pretrained_cfg.get("fixed_input_size"):
        return Preprocessing(mean, std, size, "stretch")
    return Preprocessing(mean, std, size, multiple=32)


def _guess_options(network: Any) -> dict[str, Any]:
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
    if hasattr(network, "fc_norm") and isinstance(network.global_pool, str):
        options["global_pool"] = network.global_pool
    return options
