"""Each feature at a small size and at ten times that, through Python, the command line and the examples.

python -m benchmarks.growth PHOTOS [--only layers features search weights training]

PHOTOS has class folders with 1,000 photos or more. The times of commands and examples include their start-up.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

import attn_vlad as av
from attn_vlad.data.samples import Images
from attn_vlad.data.splits import class_folders
from attn_vlad.retrieval.outputs import hloc
from attn_vlad.retrieval.outputs.report import write_report
from attn_vlad.training import MixedRotations, RotationAndColour

from .timing import Job, machine, print_table, wall_clock

EXAMPLES = Path(__file__).parents[1] / "examples"
type Jobs = Iterator[tuple[str, Job]]


def python(*arguments: object) -> Job:
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], check=True, capture_output=True)


command = partial(python, "-m", "attn_vlad")


def layers(scale: int, photos: Path, scratch: Path) -> Jobs:
    x = torch.randn(6, 320, 23, 17 * scale)
    layer = av.AttnVLAD(320, 48)
    yield "init_from_data, 2,346 descriptors", partial(layer.init_from_data, x)
    yield "AttnVLAD, 6 × 391 positions, 10 calls", torch.no_grad()(lambda: [layer(x) for _ in range(10)])
    yield "with backward, 10 calls", lambda: [layer(x.requires_grad_())[:, 0].sum().backward() for _ in range(10)]
    descriptors = torch.randn(300 * scale, 12_000)
    yield "Whitening.fit, 300 × 12,000 to 256", partial(av.Whitening.fit, descriptors, 256)
    labels = torch.arange(len(descriptors)) % 10
    yield "diagnose, 300 × 12,000", partial(av.diagnose, descriptors, labels)
    yield "plot_embedding, the same", partial(av.plot_embedding, descriptors, labels, scratch / "classes.png")


def features(scale: int, photos: Path, scratch: Path) -> Jobs:
    images = torch.rand(2, 3, 160, 96 * scale)
    plain = av.create_model("resnet18", "avg").eval()
    fused = av.create_model(av.MultiScale("resnet18"), "avg").eval()
    for name, model in (
        ("ResNet-18", plain),
        ("MultiScale of it", fused),
        ("two combined", av.combine_models([plain] * 2)),
    ):
        x = images if "combined" not in name else torch.rand(2 * scale, 3, 224, 224)
        model(x[:1])
        yield f"{name}, 2 images", torch.no_grad()(partial(model, x))
    clips, isa = torch.randint(256, (30 * scale, 3, 30, 76, 100), dtype=torch.uint8), av.StackedISA()
    yield "StackedISA.fit, 5,000 patches", partial(isa.fit, clips.split(8), patches=5000 * scale)
    yield "StackedISA, 30 clips", torch.no_grad()(lambda: [isa(part / 255) for part in clips.split(8)])
    data = Images(class_folders(photos), av.Preprocessing((0,) * 3, (1,) * 3, (224, 224)))
    yield "loading 100 training images", lambda: [data.load(number, True) for number in range(100 * scale)]
    pixels = torch.randint(256, (32 * scale, 3, 224, 224), dtype=torch.uint8)
    for objective in (RotationAndColour(data), MixedRotations()):
        yield f"{type(objective).__name__}.pose, 32 images", partial(objective.pose, pixels, torch.Generator())


def search(scale: int, photos: Path, scratch: Path) -> Jobs:
    queries = av.list_photos([photos])[: 5 * scale]
    yield "Index.build, 100 photos", partial(av.Index.build, photos, scratch / "index")
    yield "the same again", partial(av.Index.build, photos, scratch / "index")
    index = av.Index.open(scratch / "index")
    yield "the first search", partial(index.search, queries[0])
    yield "5 searches", lambda: [index.search(query) for query in queries]
    yield "without re-ranking", lambda: [index.search(query, rerank=False) for query in queries]
    answers = list(index.searcher.answer(queries, 5, True, keep_features=True))
    yield "their report", partial(write_report, index, answers, scratch / "page.html", len(answers))
    yield "pairs, k=20", partial(hloc.write_pairs, index, scratch / "pairs.txt", 20)
    yield "attn-vlad info", command("info", index.path)
    yield "attn-vlad search, 5 queries", command("search", index.path, *queries)
    yield "attn-vlad export, .h5", command("export", index.path, "-o", scratch / "global.h5")


def weights(scale: int, photos: Path, scratch: Path) -> Jobs:
    trunk = av.create_model("torchvision/vgg16", "avg", pretrained=False, features="features.28", image_size=32)
    state = trunk.backbone.network.features.state_dict(prefix="encoder.")
    state |= {"pool.conv.weight": torch.randn(64, 512, 1, 1), "pool.centroids": torch.rand(64, 512)}
    state |= {"WPCA.0.weight": torch.randn(400 * scale, 32_768, 1, 1), "WPCA.0.bias": torch.zeros(400 * scale)}
    torch.save(state, scratch / "weights.pth")
    yield "import_checkpoint, VGG-16 whitened to 400", partial(av.import_checkpoint, scratch / "weights.pth")
    yield "attn-vlad import", command("import", scratch / "weights.pth", "-o", scratch / "model")
    yield "load_model", partial(av.load_model, scratch / "model")
    yield "attn-vlad export, .onnx", command("export", scratch / "model", "-o", scratch / "model.onnx")


def training(scale: int, photos: Path, scratch: Path) -> Jobs:
    options = f"--data {photos} --image-size 96 --batch-size 32 --frozen-epochs 1 --epochs 1".split()
    for name in ("imagenet", "retrieval"):
        yield f"train_{name}.py, 100 photos", python(EXAMPLES / f"train_{name}.py", *options, "-o", scratch / name)


def main() -> None:
    groups = {group.__name__: group for group in (layers, features, search, weights, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(groups), default=list(groups))
    arguments, times = parser.parse_args(), {}
    files = av.list_photos([arguments.photos])
    print(machine())
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as temporary:
            scratch, count = Path(temporary), 100 * scale
            for file in (files[place * len(files) // count] for place in range(count)):
                (folder := scratch / "photos" / file.parent.name).mkdir(parents=True, exist_ok=True)
                shutil.copy(file, folder)
            for group in arguments.only:
                for name, job in groups[group](scale, scratch / "photos", scratch):
                    times.setdefault(name, []).append(wall_clock(job))
    rows = [{"job": name, "seconds": a, "at ten times the size": b, "ratio": b / a} for name, (a, b) in times.items()]
    print_table("One run each", rows)


if __name__ == "__main__":
    main()
