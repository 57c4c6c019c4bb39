"""What the training scripts share: their options, their model and their error messages."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from torchvision import models as torchvision_models

from ..backbones import Backbone, ImageSize
from ..data.labelled import LOG
from ..data.samples import Samples
from ..data.videos import silence_decoder
from ..extras import MissingExtraError
from ..layers import Pooling, list_pools
from ..layers.attn_vlad import DEFAULT_BRANCHES
from ..models import Model, create_model, load_model, upgrade_model
from ..models.saving import CONFIG, model_config
from .batches import create_accelerator
from .checkpoints import CHECKPOINT, stored_sample_shape
from .loop import MODEL, train
from .named_recipes import NAMED_RECIPES
from .objectives import Objective
from .recipe import Recipe
from .validation import evaluate

# What changes when there are no pretrained weights to protect.
_FROM_SCRATCH: dict[str, Any] = {"frozen_epochs": 0, "epochs": 90, "freeze_batch_norm": False}
_MODEL_OPTIONS = ("backbone", "pool", "num_clusters", "features", "image_size", "reduce_dim")


def parser(description: str | None, recipe: Recipe, **defaults: Any) -> argparse.ArgumentParser:
    """Options for the data, the model and each field of `recipe`.

    `defaults` replaces those of the model. Its `pool` may be a name, a class or an instance.
    """
    defaults = {"backbone": "resnet18", "pool": "attn_vlad", "num_clusters": 32, "image_size": 224} | defaults
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, switch = result.add_argument, argparse.BooleanOptionalAction
    add("--data", type=Path, required=True)
    add("--output", "-o", type=Path, default=Path("run"), help="a run in this folder is resumed (default: run)")
    add("--backbone", help="a timm or torchvision name, five_conv, or a saved model's folder (default: resnet18)")
    add("--pool", choices=list_pools(), help=f"(default: {defaults['pool']})")
    add("--num-clusters", type=int, help=f"(default: {defaults['num_clusters']})")
    add("--features", help='a stage such as "layer3", or a ViT\'s facet (default: the last stage)')
    add("--reduce-dim", type=int, help="channels before pooling (default: 128 for a VLAD classifier)")
    add(
        "--image-size",
        type=int,
        nargs="+",
        help=f"a side, or a height and a width (default: {defaults['image_size']}, or a saved or video model's own)",
    )
    add(
        "--model",
        type=Path,
        help="fine-tune this saved model (a classifier gets a new head); --pool attn_vlad upgrades a NetVLAD",
    )
    for field in fields(recipe):
        default, meaning = getattr(recipe, field.name), field.metadata["help"]
        kind: dict[str, Any] = {"type": float}
        if field.type is bool:
            kind = {"action": switch}
        elif field.type is int:
            kind = {"type": int}
        if field.name == "pretrained":
            meaning += f"; without, the defaults are also {_FROM_SCRATCH}"
        shown = "to suit the model" if default is None else default
        add(f"--{field.name.replace('_', '-')}", help=f"{meaning} (default: {shown})", **kind)
    result.set_defaults(recipe=recipe, model_defaults=defaults, named_recipe=None, evaluate=None)
    return result


def add_full_run_options(options: argparse.ArgumentParser, named_recipe: str) -> argparse.ArgumentParser:
    """Those that `augmentation` and `fit` read, and one of `NAMED_RECIPES`."""
    add = options.add_argument
    add("--recipe", dest="named_recipe", choices=[named_recipe], help=f"the defaults {NAMED_RECIPES[named_recipe]}")
    add("--evaluate", type=Path, metavar="MODEL", help="train nothing, and report this saved model's metrics")
    add("--min-crop", type=float, default=0.35, help="the least share of the area that a crop keeps (default: 0.35)")
    add("--mirror", action=argparse.BooleanOptionalAction, help="half of the crops (default: all but places)")
    add("--colour", type=float, help="strength of colour jitter, up to 1 (default: 0.4 for places, else 0)")
    add("--rand-augment", type=int, default=0, help="magnitude of RandAugment, up to 30 (default: 0, for none)")
    return options


def run(options: argparse.ArgumentParser, job: Callable[[argparse.Namespace], dict[str, float]]) -> None:
    """Parse the command line, complete its `recipe`, run `job`, and print the metrics or one line of error."""
    arguments = _parse(options)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("attn_vlad").setLevel(logging.INFO)
    LOG.disabled = os.environ.get("RANK", "0") != "0"  # Every process reads the data set; one reports it.
    silence_decoder()
    settings = _chosen(arguments, [field.name for field in fields(Recipe)])
    if arguments.pretrained is False:
        settings = _FROM_SCRATCH | settings
    try:
        arguments.recipe = replace(arguments.recipe, **settings)
        arguments.pretrained = arguments.recipe.pretrained
        metrics = job(arguments)
    except (OSError, ValueError, FloatingPointError, MissingExtraError) as error:
        sys.exit(f"error: {error}")
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        results = [f"{name} {value:.4g}" for name, value in metrics.items() if name != "skipped"]
        if skipped := metrics.get("skipped"):
            results.append(f"unreadable files skipped: {skipped}")
        if arguments.evaluate is None and (arguments.output / MODEL).is_dir():
            results.append(f"model in {arguments.output / MODEL}")
        print(*results, sep=", ")
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _chosen(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the options that the command line or a named recipe has set."""
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}


def _parse(options: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = options.parse_args()
    if arguments.named_recipe is not None:
        named = NAMED_RECIPES[arguments.named_recipe]
        for_model = {name: value for name, value in named.items() if name in _MODEL_OPTIONS}
        others = {name: value for name, value in named.items() if name not in _MODEL_OPTIONS}
        options.set_defaults(model_defaults=arguments.model_defaults | for_model, **others)
        arguments = options.parse_args()
    if arguments.image_size is not None:
        sides = arguments.image_size
        arguments.image_size = sides[0] if len(sides) == 1 else tuple(sides)
    return arguments


def augmentation(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `Images` and `Clips`."""
    return {name: getattr(arguments, name) for name in ("min_crop", "mirror", "colour", "rand_augment")}


def resumed_shape(output: Path) -> list[int] | None:
    """The shape of one sample of the run in `output`, if there is one. Only the first process needs to see it."""
    is_first = create_accelerator().is_main_process
    return gather_object([stored_sample_shape(output / CHECKPOINT) if is_first else None])[0]


def fit(
    arguments: argparse.Namespace, model: Model, objective: Objective, training: Samples, validation: Samples
) -> dict[str, float]:
    """Train, or with --evaluate only validate."""
    if arguments.evaluate is not None:
        return evaluate(model, objective, validation, arguments.recipe)
    return train(model, objective, training, validation, arguments.output, arguments.recipe)


def model(arguments: argparse.Namespace, num_classes: int, backbone: Backbone | None = None) -> Model:
    """The model that the options describe, on `backbone` if the script has made its own."""
    torch.manual_seed(arguments.recipe.seed)
    chosen = _chosen(arguments, _MODEL_OPTIONS)
    if arguments.evaluate is not None:
        return _model_to_evaluate(arguments.evaluate, num_classes, arguments.image_size)
    if arguments.model is not None and backbone is not None:
        raise ValueError("this script builds its own backbone; fine-tune a saved --model with one of the others")
    if arguments.model is not None:
        return _saved_model(arguments.model, chosen).reset_head(num_classes)
    options = arguments.model_defaults | chosen
    if isinstance(options["pool"], Pooling):  # A finished pool has its clusters.
        options["num_clusters"] = arguments.num_clusters
    name = options.pop("backbone")
    if backbone is None and (Path(name) / CONFIG).is_file():
        backbone = load_model(name).backbone
    if backbone is not None or name.removeprefix("torchvision/") in _video_networks():
        options["image_size"] = arguments.image_size
    return create_model(backbone or name, num_classes=num_classes, pretrained=arguments.pretrained, **options)


def _video_networks() -> list[str]:
    return torchvision_models.list_models(torchvision_models.video)


def _model_to_evaluate(folder: Path, num_classes: int, image_size: ImageSize | None) -> Model:
    model = load_model(folder)
    if image_size is not None:
        model.backbone = model.backbone.for_size(image_size)
    if num_classes and model.num_classes != num_classes:
        raise ValueError(f"the data has {num_classes} classes, and the model in {folder} has {model.num_classes}")
    return model if num_classes else model.reset_head(0)


def _saved_model(folder: Path, chosen: dict[str, Any]) -> Model:
    model = load_model(folder).reset_head(0)
    if "image_size" in chosen:
        model.backbone = model.backbone.for_size(chosen.pop("image_size"))
    if chosen.get("pool") == model_config(model)["pool"]["name"]:
        del chosen["pool"]
    elif chosen.get("pool") == "attn_vlad":
        try:
            model = upgrade_model(model, non_local=DEFAULT_BRANCHES)
        except TypeError as error:
            raise ValueError(f"--pool attn_vlad cannot upgrade the model in {folder}: {error}") from error
        del chosen["pool"]
    if chosen:
        option = "--" + next(iter(chosen)).replace("_", "-")
        raise ValueError(f"{option} does not go with --model; --backbone {folder} takes its backbone alone")
    return model
