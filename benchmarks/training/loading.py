"""Training images per second from one core: our loader beside timm's, with the same augmentation.

    OMP_NUM_THREADS=1 python -m benchmarks.training.loading DIR...

Each DIR holds class folders. Both loaders run in this process, and end at a uint8 batch of 224-pixel crops: timm's is
taken from under its prefetcher, which would normalise on the GPU.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from timm.data import ImageDataset, create_loader
from torch.utils.data import DataLoader

import attn_vlad as av
from attn_vlad.data.labelled import Labelled
from attn_vlad.data.samples import Images
from attn_vlad.training.batches import Loader, create_accelerator

from ..timing import interleave, machine, print_table

IMAGES, BATCH, SIDE, MIN_CROP = 128, 64, 224, 0.35
# Our options, and timm's. Its RandAugment gets torchvision's strength and count, but has a list of its own.
AUGMENTATIONS: dict[str, tuple[dict, dict]] = {
    "crop and mirror": ({}, {"color_jitter": None}),
    "and colour": ({"colour": 0.4}, {"color_jitter": (0.4, 0.4, 0.4, 0.1)}),
    "and RandAugment": ({"rand_augment": 9}, {"auto_augment": "rand-m3-n2-p1.0"}),
}


def timm_loader(root: Path, options: dict) -> DataLoader:
    data = ImageDataset(str(root))
    data.reader.samples = data.reader.samples[:: max(1, len(data) // IMAGES)][:IMAGES]
    cropping = {"scale": (MIN_CROP, 1.0), "interpolation": "bilinear"}
    in_process = {"num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    return create_loader(data, (3, SIDE, SIDE), BATCH, is_training=True, **cropping, **in_process, **options).loader


def run(batches, count: int) -> None:
    shapes = [(tuple(x.shape), x.dtype) for x, *_ in batches()]
    assert shapes == count * [((BATCH, 3, SIDE, SIDE), torch.uint8)], shapes


def compare(root: Path, our_options: dict, their_options: dict) -> dict[str, float]:
    theirs = timm_loader(root, their_options)
    files = [Path(file) for file, _ in theirs.dataset.reader.samples][: len(theirs) * BATCH]
    data, rule = Labelled(files, torch.zeros(len(files)), []), av.Preprocessing((0,) * 3, (1,) * 3, (SIDE, SIDE))
    ours = Loader(Images(data, rule, MIN_CROP, **our_options), create_accelerator(), 0)
    sources = {"ours": partial(ours.load, torch.arange(len(files)).split(BATCH), 0), "timm": theirs.__iter__}
    times = interleave({name: partial(run, source, len(theirs)) for name, source in sources.items()}, 9, budget=4)
    return {name: 1e3 * len(files) / time for name, time in times.items()} | {"ratio": times["timm"] / times["ours"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("roots", type=Path, nargs="+")
    rows = [
        {"photos": root.name, "augmentation": name} | compare(root, *options)
        for root in parser.parse_args().roots
        for name, options in AUGMENTATIONS.items()
    ]
    print_table(f"Images per second on {machine()}", rows)


if __name__ == "__main__":
    main()
