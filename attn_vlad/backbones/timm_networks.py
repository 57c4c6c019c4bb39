"""Building timm networks, and reading their stages and pre-processing. timm itself loads on first use."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from .base import ImageSize, Preprocessing, as_size, channel_statistics, first_convolution
from .downloads import fetching
from .five_conv import FIVE_CONV, FiveConv

# The families that can resample their position embedding for each input.
_ANY_SIZE = ["vision_transformer", "vision_transformer_hybrid", "eva", "deit"]
_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


def is_timm_name(name: str) -> bool:
    import timm

    return name == FIVE_CONV or timm.is_model(name) or name.startswith(_SOURCES)


def is_foreign(network: Any) -> bool:
    """Whether it was built from a config on the Hub or in a folder, which its architecture's name does not tell."""
    return network.pretrained_cfg.get("source") in ("hf-hub", "local-dir")


def registered_name(name: str) -> str:
    """`name`, less a tag that timm does not know. A foreign config may bring any."""
    import timm

    if name == FIVE_CONV:
        return name
    if not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no backbone {name!r}")
    try:
        timm.get_pretrained_cfg(name)
    except RuntimeError:
        return name.partition(".")[0]
    return name


def create_network(
    name: str, pretrained: bool, image_size: ImageSize | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The network, and all options that make it again from its architecture's name and let it take `image_size`."""
    import timm

    if name == FIVE_CONV:
        if pretrained:
            raise ValueError(f"{FIVE_CONV} has no pretrained weights; pass pretrained=False, or --no-pretrained")
        return FiveConv(**options), options
    if name.startswith(_SOURCES):
        return _create_foreign(name, pretrained, image_size, options)
    if registered_name(name) != name:
        tags = timm.list_pretrained(name.partition(".")[0])
        raise ValueError(f"timm has no weights called {name!r}; it has {tags}")
    if timm.models.is_model_in_modules(name, _ANY_SIZE):
        pads = "hybrid" not in timm.models.model_entrypoint(name).__module__
        options = {"dynamic_img_size": True, "dynamic_img_pad": pads} | options
    elif image_size is not None and timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        options = {"img_size": list(as_size(image_size))} | options
    with fetching(name) if pretrained else nullcontext():
        return _create(name, pretrained, options), options


def _create(name: str, pretrained: bool, options: dict[str, Any]) -> Any:
    import timm

    arguments: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in options.items()
    }
    adaptations = {key: arguments.pop(key) for key in ("position_grid", "unit_tokens") if key in arguments}
    # Naming `checkpoint_path` here keeps a saved config from pointing timm at a file.
    network = timm.create_model(name, pretrained=pretrained, checkpoint_path=None, **arguments)
    if adaptations:
        from .dinov2 import adapt

        adapt(network, **adaptations)
    return network


def _create_foreign(
    name: str, pretrained: bool, image_size: ImageSize | None, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    import timm

    with fetching(name):
        if image_size is not None:
            resolved = timm.models.resolve_model_input_args(name, {"img_size": as_size(image_size)})
            if "img_size" in resolved:
                options = {"img_size": list(as_size(image_size))} | options
        network = _create(name, pretrained, options)
    built_with = network.pretrained_model_args | timm.models.get_model_args(network)
    if timm.models.is_model_in_modules(name_of(network), _ANY_SIZE):
        built_with = {"dynamic_img_size": False, "dynamic_img_pad": False} | built_with
    # As JSON will give them back.
    built_with = {key: list(value) if isinstance(value, tuple) else value for key, value in built_with.items()}
    return network, built_with | options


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
