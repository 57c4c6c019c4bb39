"""torchvision's image and video classifiers as backbones."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import video
from torchvision.models.maxvit import MaxVitBlock
from torchvision.models.vision_transformer import Encoder
from torchvision.ops.misc import ConvNormActivation

from ..ops import private
from .base import (
    HEAD_OUTPUTS,
    IMAGENET_MEAN,
    IMAGENET_STD,
    Backbone,
    ImageSize,
    Preprocessing,
    UnsupportedModelError,
    as_size,
    channel_statistics,
    evaluating,
    first_convolution,
)
from .downloads import fetching
from .grid_pools import replace_grid_pools


class _Family(NamedTuple):
    last: str  # The child that gives the last local descriptors. Those before it run in the order they are listed.
    channels_last: bool = False  # Whether the stages inside do.
    fixed_size: bool = False


_FAMILIES: dict[type, _Family] = {
    **dict.fromkeys(
        [models.AlexNet, models.VGG, models.SqueezeNet, models.ConvNeXt, models.EfficientNet, video.S3D],
        _Family("features"),
    ),
    **dict.fromkeys([models.MobileNetV2, models.MobileNetV3, models.DenseNet], _Family("features")),
    models.ResNet: _Family("layer4"),
    video.VideoResNet: _Family("layer4"),
    models.RegNet: _Family("trunk_output"),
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
    """The local descriptors of a torchvision model.

    `features` is None for the last ones, a module's name, or "pre_logits" or "logits" as a 1×1 map.
    """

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
        options = dict(options or {})
        self.came_ready_made = name is None or any(map(callable, options.values()))
        name = name or _closest_name(network)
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
        size = as_size(options.get("image_size", preset.crop_size[0]) if image_size is None else image_size)
        self.preprocessing = Preprocessing(mean, std, size, "stretch" if family.fixed_size else "area", 32)

        if family.channels_last and str(features).count(".") > 1:
            raise ValueError(f"expected a whole stage of a Swin, such as 'features.5', got features={features!r}")
        self._whole = features in HEAD_OUTPUTS
        self.network = _classifier(network, features) if self._whole else _trunk(network, family.last, features)
        replace_grid_pools(self.network)
        self.training = network.training
        self._channels_last, self.fixed_size = family.channels_last, family.fixed_size
        with evaluating(self), torch.no_grad():
            self.record_shape(self(self.example()))

    @classmethod
    def create(
        cls,
        name: str,
        pretrained: bool,
        features: str | int | None,
        image_size: ImageSize | None,
        options: dict[str, Any],
    ) -> Self:
        if name.startswith("vit_") and image_size is not None:
            options = {"image_size": as_size(image_size)[0]} | options
        if pretrained:
            with fetching(name):
                network = models.get_model(name, weights="DEFAULT", **options)
        elif not name.startswith(("vgg", "alexnet")) or features in HEAD_OUTPUTS:
            network = models.get_model(name, weights=None, **options)
        else:
            network = _without_classifier(name, options)
        return cls(network, features, image_size, name, options)

    def blocks(self) -> list[list[nn.Parameter]]:
        """The parameters of each block, in the order they run. A lone layer is a block, with the norm that follows."""
        blocks = [list[nn.Parameter]()]
        for part in _each_block(self.network):
            if isinstance(part, private.BatchNorm | nn.LayerNorm | nn.GroupNorm):
                blocks[-1] += part.parameters()
            elif parameters := list(part.parameters()):
                blocks.append(parameters)
        # What is left, such as position embeddings, comes before the first block.
        placed = {parameter for block in blocks for parameter in block}
        blocks[0] += [parameter for parameter in self.network.parameters() if parameter not in placed]
        return [block for block in blocks if block]

    def _untrained(self) -> Self:
        size = list(self.preprocessing.size)
        return self.create(self.config["name"], False, self.config["features"], size, self.config["options"])

    def forward(self, images: Tensor) -> Tensor:
        output = self.network(images)
        if self._whole:
            return output.view(*output.shape, *[1] * (images.ndim - 2))
        return output.movedim(-1, 1) if self._channels_last else output


class _PatchTokens(nn.Module):
    """Puts all patch tokens where a ViT's `forward` takes the class token from."""

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens[:, None, 1:]


class _InceptionInput(nn.Module):
    """From ImageNet's normalisation to the range ±1, as `transform_input=True` does."""

    def forward(self, images: Tensor) -> Tensor:
        channels = zip(images.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
        return torch.stack([2 * (channel * std + mean) - 1 for channel, mean, std in channels], 1)


def _each_block(stages: nn.Module) -> Iterator[nn.Module]:
    for part in stages.children():
        is_stage = isinstance(part, nn.Sequential | nn.ModuleList | nn.ModuleDict | Encoder | MaxVitBlock)
        if is_stage and not isinstance(part, ConvNormActivation):
            yield from _each_block(part)
        else:
            yield part


def _without_classifier(name: str, options: dict[str, Any]) -> nn.Module:
    """A random VGG or AlexNet. Filling the classifier, which is cut off anyway, would take most of a second."""
    with torch.device("meta"):
        network = models.get_model(name, **options)
    for part in network.features.to_empty(device=torch.get_default_device()):
        # Each as torchvision initialises it.
        if isinstance(part, nn.Conv2d) and isinstance(network, models.VGG):
            nn.init.kaiming_normal_(part.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(part.get_parameter("bias"))
        elif hasattr(part, "reset_parameters"):
            part.reset_parameters()
    return network


def _classifier(network: Any, features: str | int | None) -> nn.Module:
    """The whole network without its auxiliary heads, and for "pre_logits" without its last layer."""
    for name in {"AuxLogits", "aux1", "aux2"} & set(dict(network.named_children())):
        setattr(network, name, None)
        network.aux_logits = False
    if features == "pre_logits":
        layers = [name for name, part in network.named_modules() if isinstance(part, nn.Linear)]
        if not layers:
            raise UnsupportedModelError(f"{type(network).__name__} has no fully connected layer")
        network.set_submodule(layers[-1], nn.Identity())
    return network


def _trunk(network: Any, last: str, features: str | int | None) -> nn.Module:
    if isinstance(network, models.VisionTransformer | video.MViT):
        if features is not None:
            raise ValueError(
                f"torchvision's {type(network).__name__} gives only its last tokens, got features={features!r}"
            )
        setattr(network, last, nn.Sequential(getattr(network, last), _PatchTokens()))
        setattr(network, "heads" if hasattr(network, "heads") else "head", nn.Identity())
        return network
    stages: list[tuple[str, nn.Module]] = (
        [("rescale", _InceptionInput())] if getattr(network, "transform_input", False) else []
    )
    for name, child in network.named_children():
        if name != "AuxLogits":
            stages.append((name, nn.Sequential(*child) if isinstance(child, nn.ModuleList) else child))
    trunk = _up_to(nn.Sequential(OrderedDict(stages)), last)
    if features is not None:
        return _up_to(trunk, str(features))
    return trunk.append(nn.ReLU()) if isinstance(network, models.DenseNet) else trunk


def _up_to(stages: nn.Module, path: str) -> nn.Sequential:
    """The stages as far as the one named by `path`, such as "layer3" or "features.28"."""
    name, _, rest = path.partition(".")
    children = private.all_children(stages) if isinstance(stages, nn.Sequential) else []
    names = [key for key, _ in children]
    if name not in names:
        raise ValueError(f"expected features to name one of the stages {names}, got {name!r}")
    kept: Any = OrderedDict(children[: names.index(name) + 1])
    if rest:
        kept[name] = _up_to(kept[name], rest)
    return nn.Sequential(kept)


def _closest_name(network: nn.Module) -> str:
    """The builder of the same family with the closest parameter count."""
    count = sum(parameter.numel() for parameter in network.parameters())
    names = [name for name in models.list_models() if models.get_model_builder(name).__module__ == network.__module__]
    return min(names, key=lambda name: abs(models.get_model_weights(name)["DEFAULT"].meta["num_params"] - count))
