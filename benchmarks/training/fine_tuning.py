"""Recall@1 on unseen places, before and after training with the defaults of examples/train_retrieval.py.

    python -m benchmarks.training.fine_tuning gardens-point DIR [--backbone NAME] [--image-size SIDE]
    python -m benchmarks.training.fine_tuning london DIR [--backbone NAME] [--features STAGE] [--image-size SIDE]
        [--epochs N]
    python -m benchmarks.training.fine_tuning london-west DIR ...

Gardens Point's DIR holds the three walks. London's holds database/ and query/ of Mapillary SLS, each with a JSON file
that lists `im_paths` and `loc` (east, north, heading). The model after the last epoch is measured, and is not saved.
Choose settings on london-west, which splits the western half in two and leaves the eastern half unseen.
"""

import argparse
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import attn_vlad as av
from attn_vlad.data.labelled import Labelled
from attn_vlad.data.places import FAR
from attn_vlad.data.samples import Images, WholePhotos
from attn_vlad.training import MetricLearning, train
from examples.train_retrieval import DEFAULTS

from ..timing import machine

WALKS = ("day_left", "day_right", "night_right")
# So neighbouring frames match in training, and an answer is right within two frames.
METRES_PER_FRAME = 10.0
# Metres east. As many photos of the western half lie on either side of its middle.
LONDON_MIDDLE, WEST_MIDDLE = 699_805.0, 698_149.0
GAP, TURN = 100.0, 40.0


class Places(NamedTuple):
    training: Labelled
    test: Labelled
    searches: list[tuple[Tensor, Tensor]]
    """Masks over `test` of a database and of its queries."""


def gardens_point(root: Path) -> Places:
    """Frames 0 to 99 train. From 110 on, each pair of walks is searched."""
    walk, frame = torch.cartesian_prod(torch.arange(len(WALKS)), torch.arange(200)).T
    files = [root / WALKS[w] / f"Image{f:03}.jpg" for w, f in zip(walk.tolist(), frame.tolist(), strict=True)]
    poses = torch.zeros(len(files), 3, dtype=torch.float64)
    poses[:, 0] = METRES_PER_FRAME * frame
    data, tested = Labelled(files, poses, [], are_places=True), frame >= 110
    searches = [(walk[tested] == first, walk[tested] == second) for first, second in ((0, 1), (0, 2), (1, 2))]
    return Places(data.where(frame < 100), data.where(tested), searches)


def london(root: Path, border: float = LONDON_MIDDLE, end: float = math.inf) -> Places:
    """What lies west of `border` trains, but for a strip along it. From there east to `end` is searched."""
    database, queries = (json.loads((root / part / f"{part}.json").read_text()) for part in ("database", "query"))
    files = [root / name for name in database["im_paths"] + queries["im_paths"]]
    poses = torch.tensor(database["loc"] + queries["loc"], dtype=torch.float64)
    data, east = Labelled(files, poses, [], are_places=True), poses[:, 0]
    tested = (east >= border) & (east < end)
    is_query = (torch.arange(len(files)) >= len(database["loc"]))[tested]
    return Places(data.where(east < border - GAP), data.where(tested), [(~is_query, is_query)])


def london_west(root: Path) -> Places:
    return london(root, WEST_MIDDLE, LONDON_MIDDLE - GAP)


class Searching(MetricLearning):
    """Keeps, from each validation, which queries were answered within 25 m and 40°, of those that can be."""

    def __init__(self, searches: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.searches, self.hits = searches, list[Tensor]()

    def metrics(self, outputs: Tensor, labels: Tensor, numbers: Tensor) -> dict[str, float]:
        hits = []
        for database, queries in self.searches:
            offsets = labels[queries, None] - labels[database]
            right = (offsets[..., :2].norm(dim=2) <= FAR) & (((offsets[..., 2] + 180) % 360 - 180).abs() <= TURN)
            best = (outputs[queries] @ outputs[database].T).argmax(1, keepdim=True)
            hits.append(right.gather(1, best)[right.any(1), 0])
        self.hits.append(torch.cat(hits))
        return {"recall@1": 100 * float(self.hits[-1].double().mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    sets = {"gardens-point": gardens_point, "london": london, "london-west": london_west}
    parser.add_argument("set", choices=sets)
    parser.add_argument("root", type=Path)
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--features")
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=DEFAULTS.epochs)
    parser.add_argument("--backbone-lr", type=float)
    parser.add_argument("--last-blocks", type=int, default=DEFAULTS.last_blocks)
    parser.add_argument("--min-crop", type=float, default=0.35)
    parser.add_argument("--colour", type=float)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    places = sets[arguments.set](arguments.root)
    settings = {name: getattr(arguments, name) for name in ("epochs", "backbone_lr", "last_blocks", "seed")}
    recipe = replace(DEFAULTS, **settings)
    torch.manual_seed(recipe.seed)
    model = av.create_model(
        arguments.backbone, "attn_vlad", num_clusters=32, features=arguments.features, image_size=arguments.image_size
    )
    objective = Searching(places.searches)
    training = Images(places.training, model.preprocessing, arguments.min_crop, colour=arguments.colour)
    test = WholePhotos(places.test, model.preprocessing)
    if train(model, objective, training, test, None, recipe)["skipped"]:
        raise SystemExit("some photos could not be read")
    before, after = objective.hits
    print(f"{machine()}\n{len(training):,} photos to train, {len(after):,} queries")
    print(f"recall@1 from {100 * before.double().mean():.1f} to {100 * after.double().mean():.1f}: ", end="")
    print(f"{int((after & ~before).sum())} queries won, {int((before & ~after).sum())} lost")


if __name__ == "__main__":
    main()
