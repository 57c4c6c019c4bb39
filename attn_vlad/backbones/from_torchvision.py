"""torchvision's image and video classifiers as backbones."""

from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import video
from torchvision.models.feature_extraction import create_feature_extractor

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


class _Family(NamedTuple):
    last: str  # The node that gives the last local descriptors.
    channels_last: bool = False  # Whether the stages inside do.
    fixed_size: bool = False


_FAMILIES: dict[type, _Family] = {
    **dict.fromkeys(
        [models.AlexNet, models.VGG, models.SqueezeNet, models.ConvNeXt, models.EfficientNet, video.S3D],
        _Family("features"),
    ),
    models.MobileNetV2: _Family("features"),
    models.MobileNetV3: _Family("features"),
    models.ResNet: _Family("layer4"),
    video.VideoResNet: _Family("layer4"),
    models.RegNet: _Family("trunk_output"),
    models.DenseNet: _Family("relu"),
    models.ShuffleNetV2: _Family("conv5"),
    models.MNASNet: _Family("layers"),
    models.GoogLeNet: _Family("inception5b"),
    models.Inception3: _Family("Mixed_7c"),
    models.MaxVit: _Family("blocks", fixed_size=True),
    models.SwinTransformer: _Family("norm", channels_last=True),
    video.SwinTransformer3d: _Family("norm", channels_last=True),
    models.VisionTransformer: _Family("encoder", fixed_size=True),
    video.MViT: _Family("norm", fixed_size=True),
}


class TorchvisionBackbone(Backbone):
    """The local descriptors of a torchvision model. `features` is None for the last ones, or a module's name."""

    def __init__(
        self,
        network: nn.Module,
        features: str | int | None = None,
        image_size: ImageSize | None = None,
        name: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        # Exact types only: a subclass may compute anything.
        family = _FAMILIES.get(type(network))
        if family is None:
            raise UnsupportedModelError(
                f"{type(network).__name__} is neither a timm model nor one of torchvision's classifiers; "
                "call a layer such as AttnVLAD on its feature map instead"
            )
        self.config_is_guessed = name is None
        name = name or _closest_name(network)
        options = dict(options or {})
        if hasattr(network, "transform_input"):
            options |= {"transform_input": network.transform_input, "aux_logits": False, "init_weights": False}
        if isinstance(network, models.VisionTransformer):
            options["image_size"] = network.image_size
        self.config = {"kind": "torchvision", "name": name, "features": features, "options": options}

        convolution = first_convolution(network)
        assert convolution is not None
        self.takes_clips = isinstance(convolution, nn.Conv3d)
        preset = models.get_model_weights(name)["DEFAULT"].transforms()
        mean, std = (channel_statistics(values, convolution.in_channels) for values in (preset.mean, preset.std))
        size = as_size(image_size or options.get("image_size") or preset.crop_size[0])
        self.preprocessing = Preprocessing(mean, std, size, "stretch" if family.fixed_size else "area", 32)

        # The extractor stops at the node, and keeps only the modules before it.
        self.network = create_feature_extractor(
            network, {str(features or family.last): "features"}, suppress_diff_warning=True
        )
        self.training = network.training
        self._channels_last = family.channels_last
        with evaluating(self), torch.no_grad():
            output = self(self.example())
        if output.ndim < 3:
            raise ValueError(f"expected local descriptors from features={features!r}, got shape {list(output.shape)}")
        self.record_shape(output)

    @classmethod
    def create(
        cls, name: str, pretrained: bool, features: str | int | None, image_size: ImageSize | None, options: dict[str, Any]
    ) -> Self:
        if name.startswith("vit_") and image_size is not None:
            options = {"image_size": as_size(image_size)[0]} | options
        network = models.get_model(name, weights="DEFAULT" if pretrained else None, **options)
        return cls(network, features, image_size, name, options)

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)["features"]
        if output.ndim == 3:
            return output[:, 1:]  # ViT and MViT put their class token first.
        return output.movedim(-1, 1) if self._channels_last else output


def _closest_name(network: nn.Module) -> str:
    """The builder of the same family with the closest parameter count."""
    count = sum(parameter.numel() for parameter in network.parameters())
    names = [name for name in models.list_models() if models.get_model_builder(name).__module__ == network.__module__]
    return min(names, key=lambda name: abs(models.get_model_weights(name)["DEFAULT"].meta["num_params"] - count))
