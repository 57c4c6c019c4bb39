"""The five-convolution network from scratch, with and without multi-scale fusion and self-attention.

python -m benchmarks.features.multi_scale --cifar-10 DIR --cifar-100 DIR
"""

import argparse
import itertools
from pathlib import Path
from statistics import fmean

import torch

import attn_vlad as av
from attn_vlad.training import Classification, Recipe, train

from ..timing import print_table
from ..training.small_images import SmallImages, cifar
from .probes import spread

SEEDS, IMAGES, EPOCHS = range(3), 8000, 5
BACKBONES = {
    "last stage": {"stages": [-1], "attention": False},
    "fusion": {"attention": False},
    "fusion and attention": {},
}


def run(backbone: dict, pool: str, training: SmallImages, test: SmallImages, seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    classes = int(training.labels.max()) + 1
    model = av.create_model(av.MultiScale("five_conv", pretrained=False, **backbone), pool, classes, num_clusters=8)
    rates = {"backbone_lr": 1e-3, "pool_lr": 1e-3, "head_lr": 3e-3 if pool == "avg" else 3e-2}
    recipe = Recipe(frozen_epochs=0, epochs=EPOCHS, batch_size=64, dropout=0.1, seed=seed, **rates)
    metrics = train(model, Classification(), training, test, None, recipe)
    pixels = test.pixels[::5]
    with torch.no_grad():
        descriptors = model.describe(model.preprocessing.normalize(pixels))
    return metrics | vars(av.diagnose(descriptors, test.labels[::5], pixels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar-10", type=Path, required=True)
    parser.add_argument("--cifar-100", type=Path, required=True)
    for name, root in vars(parser.parse_args()).items():
        training, _, test = cifar(root, IMAGES, 100, 5000)
        rows = []
        for pool, (label, backbone) in itertools.product(("avg", "attn_vlad"), BACKBONES.items()):
            runs = [run(backbone, pool, training, test, seed) for seed in SEEDS]
            means = {key: fmean(r[key] for r in runs) for key in ("within", "between", "correlation")}
            rows.append({"pool": pool, "backbone": label, "top-1": spread(r["top-1"] for r in runs)} | means)
        print_table(name, rows)


if __name__ == "__main__":
    main()
