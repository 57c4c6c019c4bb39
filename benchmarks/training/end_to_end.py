"""The matched comparison of pooling heads with the whole network trained from scratch.

    python -m benchmarks.training.end_to_end RESULTS --imagenette DIR --tiny-imagenet DIR [--tune-only]

Each head gets the same narrow ResNet-10 with a 6×6 map of 128 channels, and three tuning runs on each set's validation
data. The rates that are best over both sets then run with three seeds on the test data, as do the default rates of
AttnVLAD and average pooling. All of it takes about 50 minutes of one core. RESULTS keeps each finished run, so the same
command goes on after a break. Empty it after changing the code.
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
from .comparing import OURS, Marking, kept, report, report_pair
from .small_images import SmallImages

SIDE, SEEDS, TRAINING, VALIDATION = 48, 3, 3000, 1000
NETWORK = {"channels": [16, 32, CHANNELS, CHANNELS], "stem_width": 8, "output_stride": 8}
RECIPE = Recipe(frozen_epochs=0, epochs=8, pretrained=False, freeze_batch_norm=False, mixed_precision=False, workers=0)
# Each head tries its default rates, then a faster backbone, and then that with one change of its own.
FASTER_BACKBONE = {"backbone_lr": 6e-3}
OWN_CHANGE = {
    "average": {"head_lr": 5e-2},
    OURS: {"gate_lr": 3e-2},
    "NetVLAD": {"head_lr": 1.5e-2},
    "covariance pooling": {"head_lr": 2e-3},
    "NeXtVLAD": {"head_lr": 1e-2},
    "SALAD": {"head_lr": 1.5e-2},
}
CANDIDATES = {name: [{}, FASTER_BACKBONE, FASTER_BACKBONE | change] for name, change in OWN_CHANGE.items()}


class Task(NamedTuple):
    training: SmallImages
    validation: SmallImages
    test: SmallImages


def load(root: Path, classes: int) -> Task:
    """Of the first `classes`: two parts of the training folder, and the whole of the set's own validation folder."""
    first, second = (data.where(data.labels < classes) for data in splits.classification_splits(root))
    rank = rank_in_class(first) * classes
    training = first.where(rank < TRAINING)
    validation = first.where((rank >= TRAINING) & (rank < TRAINING + VALIDATION))
    return Task(*(SmallImages(part, SIDE) for part in (training, validation, second)))


def correct(task: Task, head: dict, rates: dict, seed: int, split: str) -> Tensor:
    torch.manual_seed(seed)
    options = {"num_clusters": CLUSTERS, "features": "layer3", "image_size": SIDE, "backbone_options": NETWORK} | head
    model = av.create_model("resnet10t", num_classes=int(task.training.labels.max()) + 1, pretrained=False, **options)
    objective = Marking()
    train(model, objective, task.training, getattr(task, split), None, replace(RECIPE, seed=seed, **rates))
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

    def validated(name: str, rates: dict) -> dict[str, float]:
        return {data: 100 * float(marks(data, name, rates, TUNING_SEED, "validation").mean()) for data in tasks}

    def tested(name: str, rates: dict) -> dict[str, Tensor]:
        return {data: torch.stack([marks(data, name, rates, seed, "test") for seed in range(SEEDS)]) for data in tasks}

    def best_rates(name: str) -> dict:
        return max(CANDIDATES[name], key=lambda rates: sum(validated(name, rates).values()))

    rows = [
        {"head": name, "rates": rates or "defaults"} | validated(name, rates)
        for name, candidates in CANDIDATES.items()
        for rates in candidates
    ]
    print_table("Validation accuracy", rows)
    if arguments.tune_only:
        return
    groups = {data: torch.arange(len(task.test)) for data, task in tasks.items()}
    report_pair("Test accuracy at the default rates", {name: tested(name, {}) for name in ("average", OURS)}, groups)
    results = {name: tested(name, best_rates(name)) for name in CANDIDATES}
    report(results, [name for name in CANDIDATES if name != OURS], groups, arguments.plot)


if __name__ == "__main__":
    main()
