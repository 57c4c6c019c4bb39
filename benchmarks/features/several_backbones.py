"""UC Merced with three pretrained networks, alone and combined, under a linear classifier.

python -m benchmarks.features.several_backbones --uc-merced DIR

Each training image also appears in its three other quarter turns. Every seed draws other training images.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch

import attn_vlad as av
from attn_vlad.data.splits import class_folders
from attn_vlad.ops import has_bfloat16

from ..timing import print_table
from ..training.accuracy_data import rank_in_class
from .probes import linear_probe, spread

SEEDS, SIZES = range(5), (32, 64, 128, 256, 512)
# Images of each class. A seed draws its training and validation images from the pool, which has no test image.
TRAINING, VALIDATION, POOL = 10, 10, 25
NETWORKS = {"ResNet-18": "resnet18", "ResNet-50": "resnet50", "DINOv2-S": "vit_small_patch14_dinov2.lvd142m"}


def members() -> dict[str, av.Model]:
    models = {}
    for label, name in NETWORKS.items():
        size = 168 if "dino" in name else 192
        for output in ("pre_logits",) if "dino" in name else ("pre_logits", "logits"):
            models[f"{label}, {output}"] = av.create_model(name, "avg", features=output, image_size=size).eval()
    return models


@torch.no_grad()
def describe(model: av.Model, files: list[Path], turns: int) -> torch.Tensor:
    """[turns, n, size]"""
    parts = []
    for start in range(0, len(files), 16):
        x = torch.cat([av.read_photo(file, model.preprocessing) for file in files[start : start + 16]])
        with torch.autocast("cpu", enabled=has_bfloat16(x.device)):
            parts.append(torch.stack([model(x.rot90(turn, (2, 3))).float() for turn in range(turns)]))
    return torch.cat(parts, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uc-merced", type=Path, required=True)
    data, models = class_folders(parser.parse_args().uc_merced), members()
    combined, rank = av.combine_models(list(models.values())), rank_in_class(data)
    pool, test = data.where(rank < POOL), data.where(rank >= 2 * POOL)
    turned, upright = describe(combined, pool.files, 4), describe(combined, test.files, 1)[0]
    # A member's own descriptor is its part of the combined one.
    widths = [model.descriptor_size for model in models.values()]
    columns = dict(zip(models, torch.arange(sum(widths)).split(widths), strict=True))
    columns[f"all, {sum(widths)} values"] = torch.arange(sum(widths))

    figures = defaultdict(lambda: defaultdict(list))
    for seed in SEEDS:
        rank = rank_in_class(pool, seed)
        trains, validates = rank < TRAINING, (rank >= TRAINING) & (rank < TRAINING + VALIDATION)
        for augmentation, turns in (("upright only", 1), ("with rotations", 4)):
            rows = (turned[:turns, trains].flatten(0, 1), turned[0, validates], upright)
            labels = (pool.labels[trains].repeat(turns), pool.labels[validates], test.labels)
            variants = {name: [part[:, kept] for part in rows] for name, kept in columns.items()}
            for size in (size for size in SIZES if size < len(rows[0])):
                pca = av.Whitening.fit(rows[0], size, shrinkage=1).requires_grad_(False)
                variants[f"all, PCA to {size}"] = [pca(part) for part in rows]
            for name, parts in variants.items():
                figures[name][augmentation].append(linear_probe(*zip(parts, labels, strict=True))[1])
    table = [{"descriptor": name} | {key: spread(runs) for key, runs in row.items()} for name, row in figures.items()]
    print_table("Test accuracy", table)


if __name__ == "__main__":
    main()
