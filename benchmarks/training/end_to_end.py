"""The matched comparison of pooling heads with the whole network trained from scratch.

    python -m benchmarks.training.end_to_end RESULTS --imagenette DIR --tiny-imagenet DIR [--tune-only]

Each head gets the same narrow ResNet-10 with an 8×8 map of 128 channels, four tuning runs on each set's validation
data, and then three seeds on its test data. All of it takes about three hours of one core. RESULTS keeps each finished
run, so the same command goes on after a break. Empty it after changing the code.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import attn_vlad as av
from attn_vlad.data import splits
from attn_vlad.training import Recipe, train

from ..timing import print_table
from .accuracy import CHANNELS, CLUSTERS, HEADS, TUNING_SEED
from .accuracy_data import rank_in_class
from .comparing import OURS, Marking, grid, kept, report
from .small_images import SmallImages

SIDE, SEEDS, TRAINING, VALIDATION = 64, 3, 3000, 1000
NETWORK = {"channels": [32, 64, CHANNELS, CHANNELS], "stem_width": 16, "output_stride": 8}
RECIPE = Recipe(frozen_epochs=0, epochs=10, pretrained=False, freeze_batch_norm=False, mixed_precision=False, workers=0)
# The first rates of each are its defaults.
UNIT_GRID = grid(head_lr=(5e-2, 1.5e-2), pool_lr=(1e-3, 1e-2))
GRIDS = {
    "average": grid(head_lr=(1e-2, 5e-2), backbone_lr=(2e-3, 6e-3)),
    OURS: UNIT_GRID,
    "NetVLAD": UNIT_GRID,
    "covariance pooling": grid(head_lr=(1e-2, 2e-3), backbone_lr=(2e-3, 6e-3)),
    "NeXtVLAD": grid(head_lr=(1e-2, 1e-3), pool_lr=(1e-3, 1e-2)),
    "SALAD": UNIT_GRID,
}


class Task(NamedTuple):
    training: SmallImages
    validation: SmallImages
    test: SmallImages


def load(root: Path, classes: int) -> Task:
    """Of the first `classes`: two parts of the training folder, and the whole of the set's own validation folder."""
    first, second = (data.where(data.labels < classes) for data in splits.classification_splits(root))
    rank = rank_in_class(first) * classes
    parts = (first.where(rank < TRAINING), first.where((rank >= TRAINING) & (rank < TRAINING + VALIDATION)), second)
    return Task(*(SmallImages(part, SIDE) for part in parts))


def correct(task: Task, head: dict, rates: dict, seed: int, split: str) -> Tensor:
    torch.manual_seed(seed)
    options = {"num_clusters": CLUSTERS, "features": "layer3", "image_size": SIDE, "backbone_options": NETWORK} | head
    model = av.create_model("resnet10t", num_classes=int(task.training.labels.max()) + 1, pretrained=False, **options)
    train(model, objective := Marking(), task.training, getattr(task, split), None, replace(RECIPE, seed=seed, **rates))
    return objective.correct


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--imagenette", type=Path, required=True)
    parser.add_argument("--tiny-imagenet", type=Path, required=True)
    parser.add_argument("--tune-only", action="store_true", help="stop before the test data is used")
    parser.add_argument("--plot", type=Path, default=Path("end_to_end.png"))
    arguments = parser.parse_args()
    tasks = {"Imagenette": load(arguments.imagenette, 10), "Tiny ImageNet": load(arguments.tiny_imagenet, 20)}

    def marks(data: str, name: str, rates: dict, seed: int, split: str) -> Tensor:
        settings = {"data": data, "head": HEADS[name], "rates": rates, "seed": seed, "split": split, "network": NETWORK}
        return kept(arguments.results, settings, partial(correct, tasks[data], HEADS[name], rates, seed, split))

    # Every head's defaults come first, so that a run cut short has compared those.
    rows = [
        {"head": name, "rates": candidates[place]}
        | {data: 100 * float(marks(data, name, candidates[place], TUNING_SEED, "validation").mean()) for data in tasks}
        for place in range(len(UNIT_GRID))
        for name, candidates in GRIDS.items()
    ]
    print_table("Validation accuracy", sorted(rows, key=lambda row: row["head"]))
    if arguments.tune_only:
        return
    results: dict[str, dict[str, Tensor]] = {name: {} for name in GRIDS}
    for data in tasks:
        for name in GRIDS:
            best = max((row for row in rows if row["head"] == name), key=lambda row, data=data: row[data])["rates"]
            results[name][data] = torch.stack([marks(data, name, best, seed, "test") for seed in range(SEEDS)])
    groups = {data: torch.arange(len(task.test)) for data, task in tasks.items()}
    report(results, [name for name in GRIDS if name != OURS], groups, arguments.plot)


if __name__ == "__main__":
    main()
