"""The gates and the "dot" branch on composed images, where they should matter. There is validation data only.

    python -m benchmarks.training.accuracy_gates RESULTS --cifar-100 DIR --uc-merced DIR [--seeds 2]

Objects come from the first 20 classes of CIFAR-100's training folder, and clutter from UC Merced. The features and the
heads are those of benchmarks.training.accuracy, and RESULTS keeps them in the same way.
"""

import argparse
import itertools
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from attn_vlad.data import splits

from ..timing import print_table
from .accuracy import correct
from .accuracy_data import Task, cached, frozen_features, rank_in_class
from .comparing import kept

SIDE, CLASSES, TRAINING, VALIDATION = 128, 20, 30, 50
RATES, GATE_RATES = {"head_lr": 5e-2, "pool_lr": 3e-3}, (1e-3, 3e-2)
HEADS: dict[str, dict] = {
    "NetVLAD": {"pool": "netvlad"},
    "spatial gate": {"pool": "attn_vlad", "attention": "spatial", "non_local": None},
    "channel gate": {"pool": "attn_vlad", "attention": "channel", "non_local": None},
    "dot": {"pool": "attn_vlad", "attention": None, "non_local": "dot"},
    "covariance": {"pool": "attn_vlad", "attention": None, "non_local": "covariance"},
    "AttnVLAD": {"pool": "attn_vlad"},
}
type Source = Callable[[int, int], Image.Image]
"""From a class and a side to an image of that class."""
type Compose = Callable[[int, Source, Source, random.Random], Image.Image]


def small_in_clutter(label: int, thing: Source, clutter: Source, dice: random.Random) -> Image.Image:
    canvas = clutter(dice.randrange(CLASSES), SIDE)
    canvas.paste(thing(label, 48), (dice.randint(0, SIDE - 48), dice.randint(0, SIDE - 48)))
    return canvas


def occluded(label: int, thing: Source, clutter: Source, dice: random.Random) -> Image.Image:
    canvas = thing(label, SIDE)
    for _ in range(2):
        canvas.paste(clutter(dice.randrange(CLASSES), 64), (dice.randint(0, SIDE - 64), dice.randint(0, SIDE - 64)))
    return canvas


def arranged(label: int, thing: Source, clutter: Source, dice: random.Random) -> Image.Image:
    """Every image has the same four kinds of object, and the class is their order."""
    canvas, half = Image.new("RGB", (SIDE, SIDE)), SIDE // 2
    order = list(itertools.permutations(range(4)))[label]
    for kind, corner in zip(order, itertools.product((0, half), repeat=2), strict=True):
        canvas.paste(thing(kind, half), corner)
    return canvas


class Composed:
    """No photo of an object serves both training and validation, and none of clutter does."""

    def __init__(self, compose: Compose, sets: list[splits.Labelled], side: int, per_class: int) -> None:
        self.labels, self._compose, self._side = torch.arange(CLASSES).repeat(per_class), compose, side
        self._sets = [data.where((rank_in_class(data) % 2 == side) & (data.labels < CLASSES)) for data in sets]

    def __len__(self) -> int:
        return len(self.labels)

    def load(self, index: int, augment: bool) -> tuple[Tensor, None]:
        dice = random.Random(2 * index + self._side)

        def draw(data: splits.Labelled, label: int, side: int) -> Image.Image:
            with Image.open(data.files[dice.choice((data.labels == label).nonzero()[:, 0].tolist())]) as image:
                return image.convert("RGB").resize((side, side))

        thing, clutter = (partial(draw, data) for data in self._sets)
        return pil_to_tensor(self._compose(int(self.labels[index]), thing, clutter, dice)), None


def task(compose: Compose, cifar: Path, uc_merced: Path) -> Task:
    sets = [splits.class_folders(cifar / "train"), splits.class_folders(uc_merced)]
    training, validation = (
        frozen_features(Composed(compose, sets, *part)) for part in enumerate((TRAINING, VALIDATION))
    )
    return Task(training, validation, validation, torch.arange(len(validation)), epochs=15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--cifar-100", type=Path, required=True)
    parser.add_argument("--uc-merced", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    rows = [{"head": name, "gate_lr": rate} for name, rate in itertools.product(HEADS, GATE_RATES)]
    del rows[1]  # NetVLAD has nothing for that rate.
    for compose in (small_in_clutter, occluded, arranged):
        data = compose.__name__
        made = cached(
            partial(task, compose, arguments.cifar_100, arguments.uc_merced), arguments.results / f"{data}.pt"
        )
        for row in rows:
            head, rates, marks = HEADS[row["head"]], RATES | {"gate_lr": row["gate_lr"]}, []
            for seed in range(arguments.seeds):
                settings = {"data": data, "head": head, "rates": rates, "seed": seed}
                marks.append(kept(arguments.results, settings, partial(correct, made, head, rates, seed, made.test)))
            row[data] = 100 * float(torch.stack(marks).mean())
    print_table("Validation accuracy", [row | {"gate_lr": f"{row['gate_lr']:g}"} for row in rows])


if __name__ == "__main__":
    main()
