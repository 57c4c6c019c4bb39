"""Stacked ISA on UCF101's split 1 against random orthonormal filters, under a bag of words and under VLAD.

python -m benchmarks.features.isa --ucf101 DIR [--plot isa.png]

The groups from g21 on are held out of the training list. They choose each head's threshold, with the first seed.
"""

import argparse
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
from sklearn.metrics.pairwise import additive_chi2_kernel
from sklearn.svm import SVC
from torch import Tensor
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.data.samples import Clips, Features
from attn_vlad.data.splits import Labelled, ucf101_splits
from attn_vlad.layers.kmeans import kmeans, top_scores
from attn_vlad.layers.vocabulary import sample_rows
from attn_vlad.training import Classification, Recipe, train

from ..timing import print_table
from ..training.accuracy_data import groups
from . import isa_pictures
from .probes import spread

SEEDS, SIZE, FRAMES, DROPS, WORDS = range(3), (76, 100), 30, (0.0, 0.1, 0.3), 1000


def read(data: Labelled) -> tuple[Tensor, Tensor]:
    """uint8 clips [n,3,T,H,W] and their masks [n,T]."""
    clips = Clips(data, av.StackedISA(image_size=SIZE).preprocessing, FRAMES, consecutive=True)
    pixels, masks = zip(*(clips.load(number, False) for number in range(len(clips))), strict=True)
    return torch.stack(pixels), torch.stack(masks)


def batches(pixels: Tensor, masks: Tensor) -> list[tuple[Tensor, Tensor]]:
    return list(zip(pixels.split(8), masks.split(8), strict=True))


@torch.no_grad()
def features(isa: av.StackedISA, clips: tuple[Tensor, Tensor], labels: Tensor) -> Features:
    model = av.create_model(isa, "avg")
    results = (model.local_features(model.preprocessing.normalize(x), mask) for x, mask in batches(*clips))
    return Features(*map(torch.cat, zip(*results, strict=True)), labels)


def bag_of_words(isa: av.StackedISA, training: Features, test: Features, seed: int) -> float:
    """The paper's classifier: histograms of k-means words under an SVM with the χ² kernel."""

    def descriptors(data: Features) -> list[Tensor]:
        kept, informative = data.masks[..., None, None].expand(data.features.shape[:-1]), isa.informative(data.features)
        kept = kept if informative is None else kept & informative
        return [clip[keep] for clip, keep in zip(data.features, kept, strict=True)]

    words = kmeans(sample_rows(descriptors(training), 30 * WORDS, seed), WORDS, seed, iterations=15)

    def histograms(data: Features) -> Tensor:
        clips = descriptors(data)
        nearest = top_scores(torch.cat(clips), words, -words.square().sum(1) / 2, 1).indices[:, 0]
        counts = [part.bincount(minlength=WORDS) for part in nearest.split([len(clip) for clip in clips])]
        return normalize(torch.stack(counts).double(), p=1)

    known = histograms(training)
    within, across = (torch.from_numpy(additive_chi2_kernel(rows, known)) for rows in (known, histograms(test)))
    svm = SVC(C=100, kernel="precomputed").fit((within / -within.mean()).exp(), training.labels)
    return 100 * svm.score((across / -within.mean()).exp(), test.labels)


def vlad(pool: str, isa: av.StackedISA, training: Features, test: Features, seed: int) -> float:
    torch.manual_seed(seed)
    model = av.create_model(isa, pool, int(training.labels.max()) + 1, num_clusters=32)
    recipe = Recipe(
        frozen_epochs=10, epochs=0, batch_size=32, head_lr=3e-2, pool_lr=3e-3, mixed_precision=False, seed=seed
    )
    return train(model, Classification(), training, test, None, recipe)["top-1"]


HEADS = {
    "bag of words": bag_of_words,
    "ActionVLAD": partial(vlad, "action_vlad"),
    "AttnVLAD": partial(vlad, "attn_vlad"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ucf101", type=Path, required=True)
    parser.add_argument("--plot", type=Path, default=Path("isa.png"))
    arguments = parser.parse_args()
    listed, test = ucf101_splits(arguments.ucf101)
    parts = (listed.where(groups(listed) < 21), listed.where(groups(listed) >= 21), test)
    clips = [read(part) for part in parts]
    results, drops, first = defaultdict(list), {}, {}
    for seed in SEEDS:
        for name, options in (("learnt", {}), ("random", {"steps": 0})):
            started = time.perf_counter()
            isa = av.StackedISA(image_size=SIZE).fit(batches(*clips[0]), seed=seed, **options)
            print(f"{name} filters: {time.perf_counter() - started:.0f} s", flush=True)
            first.setdefault(name, isa)
            training, validation, testing = (features(isa, c, p.labels) for c, p in zip(clips, parts, strict=True))
            for label, head in HEADS.items():
                if (name, label) not in drops:
                    scores = {}
                    for isa.drop in DROPS:
                        scores[isa.drop] = head(isa, training, validation, seed)
                    drops[name, label] = max(scores, key=scores.get)
                    print(f"{name}, {label}, validation accuracy by share dropped: {scores}", flush=True)
                isa.drop = drops[name, label]
                results[name, label].append(head(isa, training, testing, seed))
        if seed == SEEDS[0]:
            tuning = isa_pictures.draw(first["learnt"], first["random"], arguments.plot)
            print_table("A pair's least response along each axis, over its greatest", tuning)
    rows = [
        {"filters": name} | {label: f"{spread(results[name, label])}, drop {drops[name, label]}" for label in HEADS}
        for name in first
    ]
    print_table("Test accuracy", rows)


if __name__ == "__main__":
    main()
