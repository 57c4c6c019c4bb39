"""What the training scripts share: their options, their model and their error messages."""

import argparse
import logging
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from ..extras import MissingExtraError
from ..models import Model, create_model
from ..models.model import POOLS
from .recipe import Recipe

# What changes when there are no pretrained weights to protect.
_FROM_SCRATCH: dict[str, Any] = {"frozen_epochs": 0, "epochs": 90, "backbone_lr": 2e-3, "freeze_batch_norm": False}


def parser(description: str | None, recipe: Recipe, image_size: int = 224) -> argparse.ArgumentParser:
    """Options for the data, the model and each field of `recipe`. A script may add its own."""
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, switch = result.add_argument, argparse.BooleanOptionalAction
    add("--data", type=Path, required=True)
    add("--output", "-o", type=Path, default=Path("run"), help="a run in this folder is resumed (default: run)")
    add("--backbone", default="resnet18", help="a timm or torchvision name (default: resnet18)")
    add("--pretrained", action=switch, default=True, help=f"without, the defaults are {_FROM_SCRATCH}")
    add("--pool", choices=list(POOLS), default="attn_vlad")
    add("--num-clusters", type=int, default=32, help="(default: 32)")
    add("--features", help='a stage such as "layer3", or a ViT\'s facet (default: the last stage)')
    add("--reduce-dim", type=int, help="channels before pooling (default: 128 for a VLAD classifier)")
    add("--image-size", type=int, default=image_size, help=f"(default: {image_size})")
    for field in fields(recipe):
        default = getattr(recipe, field.name)
        kind: dict[str, Any] = {"action": switch} if isinstance(default, bool) else {"type": type(default)}
        add(f"--{field.name.replace('_', '-')}", help=f"{field.metadata['help']} (default: {default})", **kind)
    result.set_defaults(recipe=recipe)
    return result


def run(options: argparse.ArgumentParser, job: Callable[[argparse.Namespace], dict[str, float]]) -> None:
    """Parse the command line, complete its `recipe`, run `job`, and print the metrics or one line of error."""
    arguments = options.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("attn_vlad").setLevel(logging.INFO)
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


def model(arguments: argparse.Namespace, num_classes: int) -> Model:
    torch.manual_seed(arguments.recipe.seed)
    options = {name: getattr(arguments, name) for name in ("num_clusters", "features", "image_size", "reduce_dim")}
    return create_model(arguments.backbone, arguments.pool, num_classes, arguments.pretrained, **options)
