"""Building timm networks, and reading their stages and pre-processing. timm itself loads on first use."""

from typing import Any

from torch import Tensor

from .base import ImageSize, Preprocessing, as_size, channel_statistics, first_convolution
from .five_conv import FIVE_CONV, FiveConv

# The families that can resample their position embedding for each input.
_ANY_SIZE = ["vision_transformer", "vision_transformer_hybrid", "eva", "deit"]


def is_timm_name(name: str) -> bool:
    import timm

    return name == FIVE_CONV or timm.is_model(name) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))


def create_network(
    name: str, pretrained: bool, image_size: ImageSize | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The network, and `options` with the defaults that let it take `image_size`."""
    import timm

    if timm.models.is_model_in_modules(name, _ANY_SIZE):
        pads = "hybrid" not in timm.models.model_entrypoint(name).__module__
        options = {"dynamic_img_size": True, "dynamic_img_pad": pads} | options
    elif image_size is not None and timm.is_model(name) and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        options = {"img_size": list(as_size(image_size))} | options
    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in options.items()
    }
    if name != FIVE_CONV:
        # Naming `checkpoint_path` here keeps a saved config from pointing timm at a file.
        return timm.create_model(name, pretrained=pretrained, checkpoint_path=None, **arguments), options
    if pretrained:
        raise ValueError(f"{FIVE_CONV} has no pretrained weights; pass pretrained=False, or --no-pretrained")
    return FiveConv(**arguments), options


def name_of(network: Any) -> str:
    return ".".join(filter(None, (network.pretrained_cfg.get(key) for key in ("architecture", "tag"))))


def stage_index(network: Any, stage: str | int) -> int:
    """The negative index of a stage that is given by name or number."""
    names = [info["module"] for info in getattr(network, "feature_info", [])]
    if stage in names:
        return names.index(stage) - len(names)
    if isinstance(stage, int) and -len(names) <= stage < len(names):
        return stage % len(names) - len(names)
    raise ValueError(f"expected a stage among {names}, or its number, got {stage!r}")


def stage_maps(network: Any, images: Tensor, stages: list[int]) -> list[Tensor]:
    """The maps [B,D,h,w] of `stages`, which are in rising order."""
    return network.forward_intermediates(images, indices=stages, norm=True, stop_early=True, intermediates_only=True)


def preprocessing_of(network: Any, image_size: ImageSize | None) -> Preprocessing:
    import timm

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
