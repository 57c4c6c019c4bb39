"""The photos per second that all of indexing but the backbone sustains: reading, pooling, packing and writing.

python -m benchmarks.search.indexing_overhead PHOTOS [--commits 3018199]

The model is one that every version can build, and its backbone hands back features made beforehand. On a GPU the
pooling and the packing would not be the CPU's work, so a second row makes the pooling free too. The last row has
tiny photos and features in a GPU's batches: what is left is Python's time per photo, which threads cannot share.
`--commits` measures earlier versions too, each in its own process.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
from PIL import Image

import attn_vlad as av

from ..timing import Job, machine, print_table

ROOT = Path(__file__).parents[2]
PHOTOS, QUERIES, ROUNDS = 256, 30, 3


def index_with_a_free_backbone(path: Path, model: av.Model, example: Path) -> av.Index:
    images = av.read_photo(example, model.preprocessing)
    model.eval().init_from_data(torch.cat([images, images.flip(2), images.flip(3)]))
    index = av.Index.create(path, model, device="cpu", full_precision=True)
    backbone = index.encoder().model.backbone
    with torch.no_grad():
        features = backbone(images)
    features = torch.stack([features[0].permute(1, 2, 0)] * 32).permute(0, 3, 1, 2)
    backbone.forward = lambda batch: features[: len(batch)]
    return index


def copies(photos: list[Path], folder: Path, count: int) -> list[Path]:
    folder.mkdir()
    return [
        Path(shutil.copy(file, folder / f"{n}{file.suffix}")) for n, file in enumerate(islice(cycle(photos), count))
    ]


def costs(job: Job) -> tuple[float, float, float]:
    """Seconds on the clock, of all threads, and of the calling thread."""
    clocks = (time.perf_counter, time.process_time, time.thread_time)
    starts = [clock() for clock in clocks]
    job()
    wall, process, thread = (clock() - start for clock, start in zip(clocks, starts, strict=True))
    return wall, process, thread


def row(name: str, index: av.Index, files: list[Path], job: Callable[[list[Path]], object]) -> dict[str, object]:
    runs = []
    for _ in range(ROUNDS):
        index.remove(list(index))
        index.add(files[0], "first")
        index.search(files[0], rerank=False)
        runs.append(costs(partial(job, files)))
    wall, process, thread = (statistics.median(values) / len(files) for values in zip(*runs, strict=True))
    return {
        "job": name,
        "photos per second": 1 / wall,
        "CPU ms per photo": 1e3 * process,
        "of that, on the calling thread": 1e3 * thread,
    }


def measure(photos: Path, title: str) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        files = copies(av.list_photos([photos]), scratch / "photos", PHOTOS)
        options = {"features": "value", "image_size": 296, "attention": None, "non_local": "softmax"}
        model = av.create_model("vit_small_patch14_dinov2.lvd142m", num_clusters=64, **options)
        index = index_with_a_free_backbone(scratch / "index", model, files[0])
        rows = [
            row("add", index, files, index.add),
            row(
                "search, singly, not re-ranked",
                index,
                files[:QUERIES],
                lambda some: [index.search(f, rerank=False) for f in some],
            ),
        ]
        descriptors = index.describe(files[:32])
        index.encoder().model.describe_features = lambda features: descriptors[: len(features)]
        rows.insert(1, row("add, with the pooling free too", index, files, index.add))

        Image.open(files[0]).resize((16, 16)).save(scratch / "tiny.jpg")
        files = copies([scratch / "tiny.jpg"], scratch / "tiny", 4 * PHOTOS)
        model = av.create_model("test_vit", pretrained=False, features="value:1", image_size=32, num_clusters=4)
        index = index_with_a_free_backbone(scratch / "tiny index", model, files[0])
        index.encoder()._batch = 32
        rows.append(row("add, all tiny, in batches of 32", index, files, index.add))
        print_table(title, rows)


def measure_commit(commit: str, photos: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        archive = subprocess.check_output(["git", "archive", commit, "attn_vlad"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as package:
            package.extractall(temporary, filter="data")
        shutil.copytree(ROOT / "benchmarks", Path(temporary) / "benchmarks")
        command = [
            sys.executable,
            "-m",
            "benchmarks.search.indexing_overhead",
            str(photos.resolve()),
            "--title",
            commit,
        ]
        subprocess.run(command, cwd=temporary, env=os.environ | {"PYTHONPATH": temporary}, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs of one shape")
    parser.add_argument("--commits", nargs="+", default=[])
    parser.add_argument("--title", default="This tree")
    arguments = parser.parse_args()
    print(machine())
    measure(arguments.photos, f"{arguments.title}, medians of {ROUNDS}")
    for commit in arguments.commits:
        measure_commit(commit, arguments.photos)


if __name__ == "__main__":
    main()
