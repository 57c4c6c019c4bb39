"""From another project's checkpoint to a model or a layer."""

import logging
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ...backbones import ImageSize, Preprocessing
from ...files import PathLike
from ...layers import Pooling
from ...layers.inputs import check_choice
from ..model import Model
from .aggregators import import_aggregator
from .netvlads import import_netvlad
from .reading import read_checkpoint
from .sources import MARKERS, SOURCES, recognise_aggregator


def import_checkpoint(
    path: PathLike,
    *,
    source: str | None = None,
    whitening: PathLike | None = None,
    image_size: ImageSize | None = None,
    use_exif: bool = False,
    layer_only: bool = False,
    num_ghosts: int | None = None,
) -> Model | Pooling:
    """Another project's weights as a `Model` with its pre-processing, or as a layer if the file has no backbone.

    It is on the CPU, in float32 and in eval mode, and gives that project's descriptors. See docs/migrating.md.

    Args:
        path: the project's file.
        source: "megaloc", "salad", "boq", "supervlad", "vlad-buff", "pytorch-netvlad", "patch-netvlad", "lyakaap",
            "openibl", "hloc" or "dvg". By default the keys tell.
        whitening: OpenIBL's separate .h5 file.
        image_size: resize photos to this instead of as the project does.
        use_exif: turn photos upright by their EXIF tag, which none of the projects does.
        layer_only: take the pooling layer alone, from under any backbone.
        num_ghosts: SuperVLAD's ghost clusters, which its files do not record. By default those of its releases.

    Examples:
        >>> torch.save({"conv.weight": torch.randn(8, 32, 1, 1), "centroids": torch.rand(8, 32)}, "layer.pth")
        >>> av.import_checkpoint("layer.pth")(torch.randn(2, 32, 7, 7)).shape
        torch.Size([2, 256])
    """
    path = Path(path).expanduser()
    if source is not None:
        check_choice("source", source, [*MARKERS, *SOURCES])
    contents = read_checkpoint(path)
    name = source or recognise_aggregator(contents.tensors)
    if num_ghosts is not None and name != "supervlad":
        raise ValueError(f"num_ghosts goes with a SuperVLAD file, which {path} is not")
    imported: Model | Pooling
    if name is None or name in SOURCES:
        separate = None if whitening is None else Path(whitening).expanduser()
        name, imported = import_netvlad(path, contents, source, separate, layer_only)
    elif whitening is not None:
        raise ValueError(f"a separate whitening goes with an OpenIBL file, which {path} is not")
    else:
        imported = import_aggregator(path, contents, name, layer_only, num_ghosts)
    if isinstance(imported, Model):
        backbone, rule = imported.backbone, replace(imported.preprocessing, use_exif=use_exif)
        backbone.preprocessing = rule if image_size is None else _resized(rule, image_size, backbone.has_class_token)
        logging.getLogger("attn_vlad").info("read %s as %s's %s", path.name, name, backbone.config["name"])
    return imported.eval()


def is_importable(path: Path) -> bool:
    """Whether `path` is a safetensors file with another project's aggregator. Only its header is read."""
    try:
        with safe_open(path, "pt") as file:
            return recognise_aggregator(file.keys()) is not None
    except (OSError, SafetensorError):
        return False


def _resized(rule: Preprocessing, size: ImageSize, in_patches: bool) -> Preprocessing:
    """Meta's DINOv2 takes whole patches only, so its size is rounded as MegaLoc rounds it."""
    rule = rule.resized(size)
    if not in_patches:
        return rule
    return rule.resized([max(1, round(side / rule.multiple)) * rule.multiple for side in rule.size])
