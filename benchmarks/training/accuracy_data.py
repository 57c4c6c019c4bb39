"""Frozen ResNet-18 features of five data sets, split into training, validation and test."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import attn_vlad as av
from attn_vlad.data import splits
from attn_vlad.data.samples import Clips, Features, Images, Samples
from attn_vlad.training import Recipe
from attn_vlad.training.stages import Stage

BACKBONE = {"name": "resnet18", "features": "layer3"}


class Task(NamedTuple):
    training: Features
    validation: Features | None
    """None for a set on which nothing is chosen."""
    test: Features
    test_groups: Tensor
    """Test samples with one number are not independent, such as the clips cut from one video."""
    epochs: int


def uc_merced(root: Path) -> Task:
    """10 images a class to train, 30 to validate and 60 to test, at 14×14 positions."""
    data = splits.class_folders(root)
    rank = rank_in_class(data)
    parts = [_features(data.where(keep), 224) for keep in (rank < 10, (rank >= 10) & (rank < 40), rank >= 40)]
    return Task(*parts, torch.arange(len(parts[2])), epochs=30)


def cifar_100(root: Path) -> Task:
    """20 images a class to train and 20 to validate, and 50 of the test set, enlarged to 7×7 positions."""
    training, test = splits.classification_splits(root)
    rank = rank_in_class(training)
    sets = (
        training.where(rank < 20),
        training.where((rank >= 20) & (rank < 40)),
        test.where(rank_in_class(test) < 50),
    )
    parts = [_features(data, 112) for data in sets]
    return Task(*parts, torch.arange(len(parts[2])), epochs=10)


def ucf101(root: Path) -> Task:
    """Split 1 with the groups from g21 on held out to validate; 4 frames of 7×7 positions."""
    training, test = splits.ucf101_splits(root)
    held_out = groups(training) >= 21
    parts = [_features(data, 112, frames=4) for data in (training.where(~held_out), training.where(held_out), test)]
    return Task(*parts, 100 * test.labels + groups(test), epochs=5)


def caltech_101(root: Path) -> Task:
    """10 images a class to train and 20 to test, at 8×8 positions, without the background class."""
    data = splits.class_folders(root)
    data = data.where(data.labels != data.classes.index("BACKGROUND_Google"))
    data, rank = replace(data, labels=data.labels.unique(return_inverse=True)[1]), rank_in_class(data)
    training, test = (_features(data.where(keep), 128) for keep in (rank < 10, (rank >= 10) & (rank < 30)))
    return Task(training, None, test, torch.arange(len(test)), epochs=10)


def dtd(root: Path) -> Task:
    """20 images a class to train and 100 to test, at 10×10 positions."""
    data = splits.class_folders(root)
    rank = rank_in_class(data)
    training, test = (_features(data.where(keep), 160) for keep in (rank < 20, rank >= 20))
    return Task(training, None, test, torch.arange(len(test)), epochs=30)


def cached(make: Callable[[], Task], path: Path) -> Task:
    """What `make` gives, computed once and kept at `path`."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(tuple(make()), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    with torch.serialization.safe_globals([Features]):
        return Task(*torch.load(path, mmap=True))


def groups(data: splits.Labelled) -> Tensor:
    return torch.tensor([int(re.findall(r"_g(\d+)_", file.name)[0]) for file in data.files])


def rank_in_class(data: splits.Labelled, seed: int = 0) -> Tensor:
    """A fixed random order within each class."""
    rank, generator = torch.empty_like(data.labels), torch.Generator().manual_seed(seed)
    for label in data.labels.unique():
        members = data.labels == label
        rank[members] = torch.randperm(int(members.sum()), generator=generator)
    return rank


def _features(data: splits.Labelled, size: int, frames: int = 0) -> Features:
    rule = av.create_model(**BACKBONE, pool="avg", pretrained=False, image_size=size).preprocessing
    return frozen_features(Clips(data, rule, frames) if frames else Images(data, rule))


@torch.no_grad()
def frozen_features(samples: Samples) -> Features:
    model = av.create_model(**BACKBONE, pool="avg")
    stage = Stage(model, Recipe(mixed_precision=False), frozen=True).eval()
    features, masks = [], []
    for numbers in torch.arange(len(samples)).split(16):
        pixels, mask = zip(*(samples.load(number, augment=False) for number in numbers.tolist()), strict=True)
        features.append(stage.local_features(torch.stack(pixels), None)[0].half())
        masks += mask
    return Features(torch.cat(features), None if masks[0] is None else torch.stack(masks), samples.labels)
