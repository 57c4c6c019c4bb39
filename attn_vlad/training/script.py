"""What the training scripts share: their options, their model and their error messages."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from ..backbones import Backbone
from ..data.labelled import LOG
from ..extras import MissingExtraError
from ..layers import VLAD, AttnVLAD, list_pools
from ..layers.attn_vlad import DEFAULT_BRANCHES
from ..models import Model, create_model, load_model, upgrade_model
from ..models.saving import CONFIG
from .recipe import Recipe

# What changes when there are no pretrained weights to protect.
_FROM_SCRATCH: dict[str, Any] = {"frozen_epochs": 0, "epochs": 90, "backbone_lr": 2e-3, "freeze_batch_norm": False}


def parser(description: str | None, recipe: Recipe, **defaults: Any) -> argparse.ArgumentParser:
    """Options for the data, the model and each field of `recipe`. `defaults` replaces those of the model."""
    defaults = {"backbone": "resnet18", "pool": "attn_vlad", "num_clusters": 32, "image_size": 224} | defaults
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, switch = result.add_argument, argparse.BooleanOptionalAction
    add("--data", type=Path, required=True)
    add("--output", "-o", type=Path, default=Path("run"), help="a run in this folder is resumed (default: run)")
    add("--backbone", help="a timm or torchvision name, five_conv, or a saved model's folder (default: resnet18)")
    add("--pretrained", action=switch, default=True, help=f"without, the defaults are {_FROM_SCRATCH}")
    add("--pool", choices=list_pools(), help=f"(default: {defaults['pool']})")
    add("--num-clusters", type=int, help=f"(default: {defaults['num_clusters']})")
    add("--features", help='a stage such as "layer3", or a ViT\'s facet (default: the last stage)')
    add("--reduce-dim", type=int, help="channels before pooling (default: 128 for a VLAD classifier)")
    add("--image-size", type=int, help=f"(default: {defaults['image_size']}, or a saved model's own)")
    add(
        "--model",
        type=Path,
        help="fine-tune this saved model (a classifier gets a new head); --pool attn_vlad upgrades a NetVLAD",
    )
    for field in fields(recipe):
        default = getattr(recipe, field.name)
        kind: dict[str, Any] = {"action": switch} if isinstance(default, bool) else {"type": type(default)}
        add(f"--{field.name.replace('_', '-')}", help=f"{field.metadata['help']} (default: {default})", **kind)
    result.set_defaults(recipe=recipe, model_defaults=defaults)
    return result


def run(options: argparse.ArgumentParser, job: Callable[[argparse.Namespace], dict[str, float]]) -> None:
    """Parse the command line, complete its `recipe`, run `job`, and print the metrics or one line of error."""
    arguments = options.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("attn_vlad").setLevel(logging.INFO)
    LOG.disabled = os.environ.get("RANK", "0") != "0"  # Every process reads the data set; one reports it.
    given = {field.name: value for field in fields(Recipe) if (value := getattr(arguments, field.name)) is not None}
    try:
        arguments.recipe = replace(arguments.recipe, **({} if arguments.pretrained else _FROM_SCRATCH) | given)
        metrics = job(arguments)
    except (OSError, ValueError, FloatingPointError, MissingExtraError) as error:
        sys.exit(f"error: {error}")
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        print(
            *(f"{name} {value:.4g}" for name, value in metrics.items()),
            f"model in {arguments.output / 'model'}",
            sep=", ",
        )
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def model(arguments: argparse.Namespace, num_classes: int, backbone: Backbone | None = None) -> Model:
    """The model that the options describe, on `backbone` if the script has made its own."""
    torch.manual_seed(arguments.recipe.seed)
    names = ("backbone", "pool", "num_clusters", "features", "image_size", "reduce_dim")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if arguments.model is not None and backbone is not None:
        raise ValueError("this script builds its own backbone; fine-tune a saved --model with one of the others")
    if arguments.model is not None:
        return _saved_model(arguments.model, given).reset_head(num_classes)
    options = arguments.model_defaults | given
    name = options.pop("backbone")
    if backbone is None and (Path(name) / CONFIG).is_file():
        backbone = load_model(name).backbone
    if backbone is not None:
        options["image_size"] = arguments.image_size
    return create_model(backbone or name, num_classes=num_classes, pretrained=arguments.pretrained, **options)


def _saved_model(folder: Path, given: dict[str, Any]) -> Model:
    model = load_model(folder).reset_head(0)
    if "image_size" in given:
        model.backbone = model.backbone.for_size(given.pop("image_size"))
    if given.get("pool") == "attn_vlad" and isinstance(model.pool, VLAD):
        model = model if isinstance(model.pool, AttnVLAD) else upgrade_model(model, non_local=DEFAULT_BRANCHES)
        del given["pool"]
    if given:
        option = "--" + next(iter(given)).replace("_", "-")
        raise ValueError(f"{option} does not go with --model; --backbone {folder} takes its backbone alone")
    return model
