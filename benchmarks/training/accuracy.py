"""The matched comparison of pooling heads on frozen features, as a table and a plot.

    python -m benchmarks.training.accuracy RESULTS [--uc-merced DIR] [--cifar-100 DIR] [--ucf101 DIR]
        [--caltech-101 DIR] [--dtd DIR] [--seeds 3] [--ablations] [--plot accuracy.png]

Each head gets the same features and schedule, and four tuning runs on each set that has validation data. Caltech-101
and DTD have none, and take the rates that were best on average. RESULTS keeps the features and each finished run, so
the same command goes on after a break. Empty it after changing the code.
"""

import argparse
import math
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import attn_vlad as av
from attn_vlad.data.samples import Features
from attn_vlad.training import Recipe, train

from . import accuracy_data
from .accuracy_data import Task
from .comparing import OURS, Marking, grid, kept, report

CLUSTERS, CHANNELS, TUNING_SEED = 32, 128, 100
MATCHED = "NetVLAD, as many parameters"
SOURCES = {
    "UC Merced": accuracy_data.uc_merced,
    "CIFAR-100": accuracy_data.cifar_100,
    "UCF101": accuracy_data.ucf101,
    "Caltech-101": accuracy_data.caltech_101,
    "DTD": accuracy_data.dtd,
}
BASELINES: dict[str, dict] = {
    "average": {"pool": "avg"},
    "GeM": {"pool": "gem"},
    "NetVLAD": {"pool": "netvlad"},
    MATCHED: {"pool": "netvlad"},
    "GhostVLAD": {"pool": "ghost_vlad"},
    "ActionVLAD": {"pool": "action_vlad"},
    "NeXtVLAD": {"pool": "next_vlad", "reduce_dim": CHANNELS, "groups": 2},
    "SALAD": {"pool": "salad", "reduce_dim": CHANNELS, "hidden_dim": CHANNELS},
    "covariance pooling": {"pool": "covariance", "reduce_dim": CHANNELS},
}
HEADS = BASELINES | {OURS: {"pool": "attn_vlad"}}
# They take AttnVLAD's rates.
ABLATIONS: dict[str, dict] = {
    "covariance branch alone": {"pool": "attn_vlad", "attention": None, "non_local": "covariance"},
    "both gates and dot alone": {"pool": "attn_vlad", "attention": "both", "non_local": "dot"},
}
# Outputs differ in length and parameters in scale, so each kind of head has its own four pairs of rates.
VLAD_GRID = grid(head_lr=(1.5e-2, 5e-2), pool_lr=(3e-3, 1.5e-2))
GRIDS = {
    "avg": grid(head_lr=(3e-3, 1e-2, 3e-2, 1e-1)),
    "gem": grid(head_lr=(3e-3, 1e-2, 3e-2, 1e-1)),
    "next_vlad": grid(head_lr=(3e-4, 1e-3), pool_lr=(1e-3, 5e-3)),
    "salad": grid(head_lr=(1.5e-2, 5e-2), pool_lr=(1e-3, 5e-3)),
    "covariance": grid(head_lr=(3e-3, 1e-2), pool_lr=(1e-3, 5e-3)),
}


def build(task: Task, head: dict) -> av.Model:
    """The backbone gives only the width here, since the features are cached."""
    options = {"num_clusters": CLUSTERS, "num_classes": int(task.training.labels.max()) + 1} | head
    return av.create_model(**accuracy_data.BACKBONE, pretrained=False, image_size=32, **options)


def widened(task: Task, head: dict) -> dict:
    """`head` with the fewest clusters that give it as many parameters as AttnVLAD's defaults."""

    def size(head: dict) -> int:
        return sum(parameter.numel() for parameter in build(task, head).parameters())

    # From two sizes, since every cluster adds as many parameters.
    base, one_more = size(head), size(head | {"num_clusters": CLUSTERS + 1})
    missing = size(HEADS[OURS]) - base
    return head | {"num_clusters": CLUSTERS + math.ceil(missing / (one_more - base))}


def correct(task: Task, head: dict, rates: dict, seed: int, samples: Features) -> Tensor:
    """Train one head, and return 1 or 0 for each of `samples`."""
    torch.manual_seed(seed)
    model = build(task, head)
    recipe = Recipe(frozen_epochs=task.epochs, epochs=0, batch_size=32, mixed_precision=False, seed=seed)
    train(model, objective := Marking(), task.training, samples, None, replace(recipe, **rates))
    return objective.correct


class Comparison:
    def __init__(self, tasks: dict[str, Task], folder: Path) -> None:
        self.tasks, self.folder = tasks, folder
        self.matched = {data: widened(task, HEADS[MATCHED]) for data, task in tasks.items()}

    def marks(self, data: str, name: str, rates: dict, seed: int, split: str) -> Tensor:
        task = self.tasks[data]
        if name == "ActionVLAD" and task.test.masks is None:
            name = "NetVLAD"  # On still images they are one layer.
        head = self.matched[data] if name == MATCHED else (HEADS | ABLATIONS)[name]
        settings = {"data": data, "head": head, "rates": rates, "seed": seed, "split": split}
        return kept(self.folder, settings, partial(correct, task, head, rates, seed, getattr(task, split)))

    def tuned(self, name: str) -> dict[str, dict]:
        """For each set, the rates that are best on its validation data or, without any, on the others' together."""
        candidates = GRIDS.get(HEADS[name]["pool"], VLAD_GRID)
        scores = {
            data: torch.stack([self.marks(data, name, rates, TUNING_SEED, "validation").mean() for rates in candidates])
            for data, task in self.tasks.items()
            if task.validation is not None
        }
        overall = torch.stack(list(scores.values())).mean(0)
        return {data: candidates[int(scores.get(data, overall).argmax())] for data in self.tasks}

    def tested(self, name: str, seeds: int) -> dict[str, Tensor]:
        """For each set, the marks [seeds, samples]."""
        return {
            data: torch.stack([self.marks(data, name, rates, seed, "test") for seed in range(seeds)])
            for data, rates in self.tuned(OURS if name in ABLATIONS else name).items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    for source in SOURCES.values():
        parser.add_argument(f"--{source.__name__.replace('_', '-')}", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--ablations", action="store_true")
    parser.add_argument("--plot", type=Path, default=Path("accuracy.png"))
    arguments = parser.parse_args()
    tasks = {
        data: accuracy_data.cached(partial(source, root), arguments.results / f"{source.__name__}.pt")
        for data, source in SOURCES.items()
        if (root := getattr(arguments, source.__name__))
    }
    if all(task.validation is None for task in tasks.values()):
        parser.error("name at least one of the first three data sets, on which the rates are chosen")
    comparison = Comparison(tasks, arguments.results)
    names = [*HEADS, *(ABLATIONS if arguments.ablations else ())]
    results = {name: comparison.tested(name, arguments.seeds) for name in names}
    groups = {data: task.test_groups for data, task in tasks.items()}
    untouched = [data for data, task in tasks.items() if task.validation is None]
    report(results, list(BASELINES), groups, arguments.plot, untouched)


if __name__ == "__main__":
    main()
