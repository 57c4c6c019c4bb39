"""Images per second of `train` in its steady state, beside the bare step on a batch that is on the GPU already.

    python -m benchmarks.training.gpu

It needs no network: the weights are random, and the JPEGs, of ImageNet's usual size, are made here. The loop is timed
over the steps of one epoch that follow its start, when the batches that the workers read ahead have been used up.
"""

import argparse
import copy
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch

import attn_vlad as av
from attn_vlad.data.labelled import Labelled
from attn_vlad.data.samples import Images
from attn_vlad.training import Classification, Recipe, train
from attn_vlad.training.batches import Batch, create_accelerator
from attn_vlad.training.reporting import Reporter
from attn_vlad.training.stages import precision

from ..jpegs import summary, write_jpegs
from ..timing import machine, print_table, wall_clock

SIZE, CLASSES, DIFFERENT = (500, 375), 1000, 1024
QUALITY = 97  # It gives the 110 KB of an average file of ImageNet.


def data_set(files: list[Path], count: int, model: av.Model) -> Images:
    cycled = [files[number % len(files)] for number in range(count)]
    return Images(Labelled(cycled, torch.arange(count) % CLASSES, []), model.preprocessing)


def now() -> float:
    """Once the device has done what it was given."""
    wall_clock(lambda: None)
    return time.perf_counter()


def loop_figures(model: av.Model, files: list[Path], recipe: Recipe, untimed: int, timed: int) -> dict[str, float]:
    """Waiting is the loop's time in the loader. The device may still be busy with the last step then."""
    figures = {}

    def timing(_: Reporter, batches: Iterator[Batch], *__: object) -> Iterator[Batch]:
        for _ in range(untimed):
            yield next(batches)
        start, waited = now(), 0.0
        for _ in range(timed):
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            yield batch
        seconds = now() - start
        figures.update({"train": timed * recipe.batch_size / seconds, "share of time waiting": waited / seconds})

    # The workers stay busy to the last timed step only if the epoch goes on beyond it.
    steps = untimed + timed + 2 * recipe.workers
    training, validation = (data_set(files, count * recipe.batch_size, model) for count in (steps, 1))
    with patch.object(Reporter, "track", timing):
        train(model, Classification(), training, validation, recipe=recipe)
    return figures


def bare_rate(model: av.Model, recipe: Recipe, steps: int) -> float:
    """Forward, backward and AdamW, in the loop's precision."""
    device = create_accelerator().device
    model, dtype = copy.deepcopy(model).to(device).train(), precision(recipe, device)
    images = torch.randn(recipe.batch_size, 3, *model.preprocessing.size, device=device)
    images, labels = images.to(memory_format=torch.channels_last), torch.arange(len(images), device=device) % CLASSES
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def run(count: int) -> None:
        for _ in range(count):
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = Classification().loss(model(images).float(), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    wall_clock(lambda: run(3))
    return steps * recipe.batch_size / wall_clock(lambda: run(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backbone", default="resnet50")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--workers", type=int, default=(os.cpu_count() or 1) - 1)
    parser.add_argument("--steps", type=int, default=60, help="that are timed; best a multiple of the workers")
    arguments = parser.parse_args()
    print(machine())
    sizes = {"batch_size": arguments.batch_size, "workers": arguments.workers}
    recipe = Recipe(frozen_epochs=0, epochs=1, pretrained=False, freeze_batch_norm=False, **sizes)
    model = av.create_model(arguments.backbone, "attn_vlad", num_classes=CLASSES, num_clusters=32, pretrained=False)
    with tempfile.TemporaryDirectory() as temporary:
        count = min(DIFFERENT, arguments.steps * recipe.batch_size)
        files = write_jpegs(Path(temporary) / "photos", count, SIZE, quality=QUALITY)
        loop = loop_figures(model, files, recipe, untimed=max(2, 3 * recipe.workers), timed=arguments.steps)
        photos = summary(files[0])
    bare = bare_rate(model, recipe, max(1, arguments.steps // 4))
    row = {"photos": photos, **loop, "bare step": bare, "train / bare": loop["train"] / bare}
    print_table(f"Images per second: {arguments.backbone}, batch {recipe.batch_size}, {recipe.workers} workers", [row])


if __name__ == "__main__":
    main()
