"""Linear probes on the five-convolution network after each self-supervised objective, at an equal budget.

python -m benchmarks.features.self_supervision --cifar-10 DIR --cifar-100 DIR

It trains on CIFAR-10 without labels. The probe's stage and penalty are chosen on validation data.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import torch
from torch.nn.functional import adaptive_avg_pool2d

import attn_vlad as av
from attn_vlad.training import MixedRotations, Recipe, Rotation, RotationAndColour, train

from ..timing import print_table
from ..training.small_images import SmallImages, cifar
from .probes import Split, linear_probe, spread

SEEDS, IMAGES, EPOCHS = range(3), 8000, 10
OBJECTIVES = {
    "random weights": None,
    "rotation": lambda images, seed: Rotation(),
    "rotation, colour and HOG": lambda images, seed: RotationAndColour(images, seed=seed),
    "mixed rotations": lambda images, seed: MixedRotations(),
}


@torch.no_grad()
def stages(model: av.Model, images: SmallImages) -> list[Split]:
    """The third and the fourth stage, each pooled to 2×2 positions."""
    batches = (model.preprocessing.normalize(pixels) for pixels in images.pixels.split(250))
    maps = zip(*(model.backbone.network.forward_intermediates(x, [2, 3]) for x in batches), strict=True)
    return [(adaptive_avg_pool2d(torch.cat(stage), 2).flatten(1), images.labels) for stage in maps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar-10", type=Path, required=True)
    parser.add_argument("--cifar-100", type=Path, required=True)
    sets = {name: cifar(root, IMAGES, 2000, 5000) for name, root in vars(parser.parse_args()).items()}
    unlabelled, held_out, _ = sets["cifar_10"]
    rows = []
    for name, make in OBJECTIVES.items():
        figures = defaultdict(list)
        for seed in SEEDS:
            torch.manual_seed(seed)
            model = av.create_model("five_conv", "avg", pretrained=False)
            if make is not None:
                objective = make(unlabelled, seed)
                recipe = Recipe(frozen_epochs=0, epochs=EPOCHS, backbone_lr=1e-3, head_lr=1e-3, seed=seed)
                metrics = train(model.reset_head(objective.num_classes), objective, unlabelled, held_out, None, recipe)
                print(name, metrics, flush=True)
            for data, parts in sets.items():
                probes = [linear_probe(*splits) for splits in zip(*(stages(model, p) for p in parts), strict=True)]
                figures[data].append(max(probes, key=lambda pair: pair[0])[1])
        rows.append({"objective": name} | {data: spread(values) for data, values in figures.items()})
    print_table("Test accuracy of a linear probe", rows)


if __name__ == "__main__":
    main()
