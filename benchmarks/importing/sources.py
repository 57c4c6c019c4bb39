"""The released models of other projects, built by those projects' own code with a stock trunk and a random head.

This runs the code in the folder that it is given. Nothing of those projects is copied here.
"""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import timm
import torchvision
from torch import Tensor, nn
from torchvision import transforms

from attn_vlad.backbones.base import IMAGENET_MEAN, IMAGENET_STD

# A file that only that project has.
_SIGNS = {
    "megaloc": "megaloc_model.py",
    "boq": "src/boq.py",
    "supervlad": "model/supervlad_layer.py",
    "vlad-buff": "add_pca.py",
    "salad": "models/aggregators/salad.py",
}
_NORMALIZE = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)

type Size = tuple[int, int]


class Release(NamedTuple):
    name: str
    model: nn.Module
    describe: Callable[[Tensor], Tensor]
    transform: Callable[[Size], list[Callable]]
    """The steps of its test-time pre-processing."""
    content: Callable[[dict[str, Tensor]], Any] = lambda state: state
    """What its file holds."""
    sizes: tuple[Size, ...] = ((322, 322), (224, 308), (518, 518))


def project_of(folder: Path) -> str:
    for name, sign in _SIGNS.items():
        if (folder / sign).is_file():
            return name
    raise SystemExit(f"{folder} is not a checkout of any of {list(_SIGNS)}")


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """The projects' modules share names, and some import libraries that serve their training alone."""
    lightning = type("LightningModule", (nn.Module,), {"save_hyperparameters": lambda self: None})
    absent = {"pytorch_lightning": Namespace(LightningModule=lightning), "wandb": mock.Mock(), "utils": mock.Mock()}
    import_module("transformers.modeling_utils")  # For SuperVLAD. It must not find the stand-in for wandb.
    sys.modules.update(absent)  # type: ignore[arg-type]
    try:
        with mock.patch("sys.path", [str(folder), *sys.path]), mock.patch("sys.argv", ["hub"]):
            yield
    finally:
        for name, module in list(sys.modules.items()):
            if name in absent or str(vars(module).get("__file__")).startswith(str(folder)):
                del sys.modules[name]


def releases(folder: Path, dinov2: Path | None) -> Iterator[Release]:
    """`dinov2` is a checkout of facebookresearch/dinov2, which SALAD, BoQ and VLAD-BuFF would download."""

    def meta_dinov2(repository: str, name: str) -> nn.Module:
        if dinov2 is None:
            raise SystemExit(f"{folder} needs --dinov2, a checkout of {repository}")
        with mock.patch("sys.path", [str(dinov2), *sys.path]):
            return _with_stock_weights(getattr(import_module("dinov2.hub.backbones"), name)(pretrained=False))

    # The hub functions build a model, and then load its release, which is out of reach.
    download = mock.patch("torch.hub.load_state_dict_from_url", return_value={"state_dict": {}})
    with importing_from(folder), mock.patch("torch.hub.load", meta_dinov2), download:
        build = {"megaloc": _megaloc, "salad": _salad, "boq": _boq, "supervlad": _supervlad, "vlad-buff": _vlad_buff}
        yield from build[project_of(folder)]()


def _from_hub(function: str, *arguments: Any, **options: Any) -> Any:
    hub = import_module("hubconf")
    with mock.patch.object(hub.VPRModel, "load_state_dict"):
        return getattr(hub, function)(*arguments, **options)


def _with_stock_weights(trunk: nn.Module) -> nn.Module:
    stock = timm.create_model("vit_base_patch14_dinov2.lvd142m", pretrained=True).state_dict()
    trunk.load_state_dict(stock | {key: value for key, value in trunk.state_dict().items() if key == "mask_token"})
    return trunk


def _pillow_bilinear(size: Size) -> list[Callable]:
    return [transforms.Resize(size), transforms.ToTensor(), _NORMALIZE]


def _megaloc() -> Iterator[Release]:
    model = import_module("megaloc_model").MegaLoc()
    _with_stock_weights(model.backbone)
    yield Release("MegaLoc", model, model, lambda size: [transforms.ToTensor(), _NORMALIZE, transforms.Resize(size)])


def _salad() -> Iterator[Release]:
    model = _from_hub("dinov2_salad")
    yield Release("SALAD", model, model, _pillow_bilinear)
    yield Release("SALAD-CM", model, model, _pillow_bilinear, lambda state: {"state_dict": state, "epoch": 3})


def _boq() -> Iterator[Release]:
    def transform(size: Size) -> list[Callable]:
        return [transforms.ToTensor(), transforms.Resize(size, transforms.InterpolationMode.BICUBIC), _NORMALIZE]

    on_dino = _from_hub("get_trained_boq", "dinov2", 12288)
    yield Release("BoQ, DINOv2", on_dino, lambda x: on_dino(x)[0], transform)
    resnet = torchvision.models.resnet50()
    resnet.load_state_dict(timm.create_model("resnet50.a1_in1k", pretrained=True).state_dict())
    with mock.patch.dict(import_module("backbones").ResNet.AVAILABLE_MODELS, resnet50=lambda weights: resnet):
        on_resnet = _from_hub("get_trained_boq", "resnet50", 16384)
    yield Release("BoQ, ResNet-50", on_resnet, lambda x: on_resnet(x)[0], transform, sizes=((384, 384), (300, 410)))


def _supervlad() -> Iterator[Release]:
    def transform(size: Size) -> list[Callable]:
        # As by default in the torchvision that it pins.
        return [transforms.ToTensor(), _NORMALIZE, transforms.Resize(size, antialias=False)]

    for name, clusters, ghosts in (("SuperVLAD", 4, 1), ("1-ClusterVLAD", 1, 2)):
        options = Namespace(backbone="dino", crossimage_encoder=False, fc_output_dim=None, freeze_te=8)
        options.supervlad_clusters, options.ghost_clusters = clusters, ghosts
        model = import_module("model.network").SuperVLADModel(options)
        _with_stock_weights(model.backbone)
        yield Release(
            name,
            model,
            model,
            transform,
            lambda state: {"model_state_dict": {f"module.{key}": value for key, value in state.items()}},
            sizes=((322, 322), (224, 224), (518, 518)),
        )


def _vlad_buff() -> Iterator[Release]:
    for reduced, size in ((None, 8192), (192, 4096)):
        model = _from_hub("vlad_buff", nv_pca=reduced, num_pcs=size)

        def describe(x: Tensor, model: Any = model) -> Tensor:
            return model.WPCA(model(x)[..., None, None])  # As its eval.py does.

        def content(state: dict[str, Tensor], size: int = size) -> dict[str, Any]:
            return {"num_pcs": size, "state_dict": {k.replace("WPCA.", f"WPCA_{size}."): v for k, v in state.items()}}

        yield Release(f"VLAD-BuFF, {size}", model, describe, _pillow_bilinear, content)
