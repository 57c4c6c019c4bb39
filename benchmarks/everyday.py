"""Everyday jobs beside the few lines that a user would otherwise write, at a small size and at ten times that.

    python -m benchmarks.everyday PHOTOS [--only layers images files classifying searching]

PHOTOS holds 3,000 photos or more. The other side checks nothing and stores nothing, so it is a floor more than a rival.
Memory is how far the process grows during our job, on Linux; for a command it is not measured.
"""

import argparse
import csv
import ctypes
import re
import shutil
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

import cv2
import h5py
import imagecodecs
import numpy as np
import timm
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import attn_vlad as av
from attn_vlad.data.splits import classification_splits
from attn_vlad.prediction import predict
from attn_vlad.retrieval.measuring.truth import by_table
from attn_vlad.retrieval.outputs import hloc

from .growth import command, python
from .layers.shapes import as_job
from .timing import Job, interleave, machine, print_table

type Jobs = Iterator[tuple[str, Job, Job]]
"""A name that says what both sides do, our job, and theirs."""

PLAIN_PREDICTION = """
import sys, timm, torch
from PIL import Image
network = timm.create_model("resnet18", num_classes=10).eval()
prepare = timm.data.create_transform(224)
with torch.no_grad():
    for first in range(1, len(sys.argv), 32):
        batch = [prepare(Image.open(name).convert("RGB")) for name in sys.argv[first : first + 32]]
        print(network(torch.stack(batch)).softmax(1).topk(5))
"""


def layers(scale: int, photos: list[Path], scratch: Path) -> Jobs:
    x = torch.randn(4, 320, 13, 11 * scale)
    variants = {
        "AttnVLAD with both gates": av.AttnVLAD(320, 24, "both"),
        'AttnVLAD with "softmax"': av.AttnVLAD(320, 24, non_local="softmax"),
        "NetVLAD with burstiness": av.NetVLAD(320, 24, burstiness=True),
        "SuperVLAD": av.SuperVLAD(320),
    }
    for name, layer in variants.items():
        plain = deepcopy(layer)
        plain.backend = "reference"
        ours, theirs = as_job(layer, layer, x, backward=True), as_job(plain, plain, x, backward=True)
        yield f"{name}, 4 × 143 positions, with backward; the plain formula", ours, theirs


def images(scale: int, photos: list[Path], scratch: Path) -> Jobs:
    preprocessing, side = av.Preprocessing((0,) * 3, (1,) * 3, (224, 224)), round(1000 * scale**0.5)
    pixels = np.array(Image.open(photos[0]).convert("RGB").resize((side, side)))
    pixels = np.clip(pixels + np.random.default_rng(0).normal(0, 3, pixels.shape), 0, 255).astype(np.uint8)
    cv2.imwrite(str(scratch / "a.jpg"), pixels)
    cv2.imwrite(str(scratch / "deep.png"), pixels.astype(np.uint16) * 16)
    cv2.imwrite(str(scratch / "float.tif"), pixels[..., 0].astype(np.float32) / 255)
    (scratch / "a.jxl").write_bytes(imagecodecs.jpegxl_encode(pixels, level=90, effort=3))

    def by_opencv(file: Path) -> np.ndarray:
        values = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
        return cv2.resize(values, (224, 224), interpolation=cv2.INTER_AREA) / values.max()

    def by_libjxl(file: Path) -> np.ndarray:
        return cv2.resize(imagecodecs.jpegxl_decode(file.read_bytes()), (224, 224), interpolation=cv2.INTER_AREA)

    kinds = {"a.jpg": "JPEG", "deep.png": "16-bit PNG", "float.tif": "float TIFF", "a.jxl": "JPEG XL"}
    for name, kind in kinds.items():
        plain, library = (by_libjxl, "libjxl") if kind == "JPEG XL" else (by_opencv, "OpenCV")
        ours = partial(av.read_photo, scratch / name, preprocessing)
        yield f"`read_photo`, {kind} of 1 megapixel; {library}", ours, partial(plain, scratch / name)

    video = cv2.VideoWriter(str(scratch / "a.mp4"), cv2.VideoWriter_fourcc(*"mp4v"), 30, (640, 360))
    for step in range(90 * scale):
        video.write(np.roll(pixels[:360], step, 1)[:, :640].copy())
    video.release()

    def every_30th() -> None:
        capture, step = cv2.VideoCapture(str(scratch / "a.mp4")), 0
        while (frame := capture.read()[1]) is not None:
            if step % 30 == 0:
                cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
            step += 1

    yield "`video_frames`, 3 s; OpenCV", lambda: sum(1 for _ in av.video_frames(scratch / "a.mp4")), every_30th


def files(scale: int, photos: list[Path], scratch: Path) -> Jobs:
    names = [f"train/{number // 100}/{number % 100}.jpg" for number in range(5000 * scale)]
    for name in [*names, *(f"val/{number}/0.jpg" for number in range(50))]:
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).write_bytes(b"x")
    ours, theirs = partial(classification_splits, scratch), partial(ImageFolder, scratch / "train")
    yield "listing 5,000 training images; `ImageFolder`", ours, theirs

    queries = [f"queries/{number}q.jpg" for number in range(1000 * scale)]
    with (scratch / "truth.csv").open("w", newline="") as file:
        csv.writer(file).writerows([query, *names[5 * row : 5 * row + 5]] for row, query in enumerate(queries))

    def by_dictionary() -> dict[str, list[int]]:
        places = {name: place for place, name in enumerate(names)}
        with (scratch / "truth.csv").open(newline="") as file:
            return {query: [places[name] for name in right] for query, *right in csv.reader(file)}

    yield "a truth table of 1,000 rows; `csv`", partial(by_table, queries, names, scratch / "truth.csv"), by_dictionary


def classifying(scale: int, photos: list[Path], scratch: Path) -> Jobs:
    chosen = photos[: 12 * scale]
    model = av.create_model("resnet18", "avg", num_classes=10, pretrained=False)
    model.save_pretrained(scratch / "model")
    network, prepare = timm.create_model("resnet18", num_classes=10).eval(), timm.data.create_transform(224)

    @torch.no_grad()
    def by_timm() -> None:
        for first in range(0, len(chosen), 32):
            batch = [prepare(Image.open(file).convert("RGB")) for file in chosen[first : first + 32]]
            network(torch.stack(batch)).softmax(1).topk(5)

    yield "`predict`, 12 photos, ResNet-18; timm", lambda: list(predict(model, chosen)), by_timm
    ours, theirs = command("predict", scratch / "model", *chosen), python("-c", PLAIN_PREDICTION, *chosen)
    yield "`attn-vlad predict`, the same; a timm script", ours, theirs


def searching(scale: int, photos: list[Path], scratch: Path) -> Jobs:
    """With descriptors of the default size from a network that costs little."""
    (folder := scratch / "photos").mkdir()
    for file in photos[: 300 * scale]:
        shutil.copy(file, folder)
    model = av.create_model("resnet18", "netvlad", num_clusters=192, features="layer1", image_size=64)
    model.init_from_data(torch.cat([av.read_photo(file, model.preprocessing) for file in photos[:20]]))
    index = av.Index.build(folder, scratch / "index", model, patches=False)
    matches, exported = list(index), scratch / "global.h5"
    hloc.write_descriptors(index, exported)

    def read_export() -> torch.Tensor:
        with h5py.File(exported) as file:
            return torch.from_numpy(np.stack([file[name]["global_descriptor"][:] for name in file])).float()

    descriptors = read_export()

    def write_export() -> None:
        with h5py.File(scratch / "plain.h5", "w") as file:
            for match, descriptor in zip(matches, descriptors.half().numpy(), strict=True):
                file[f"{match.id}/global_descriptor"], file[f"{match.id}/image_size"] = descriptor, [224, 224]

    def pairs_by_product() -> None:
        rows = read_export()
        best = (rows @ rows.T).topk(21).indices[:, 1:].tolist()
        lines = (f"{query.id} {matches[n].id}\n" for query, found in zip(matches, best, strict=True) for n in found)
        (scratch / "plain.txt").write_text("".join(lines))

    ours = partial(hloc.write_pairs, index, scratch / "pairs.txt", 20)
    yield "pairs among 300 photos, k=20; one product of the export", ours, pairs_by_product
    yield "their export; h5py", partial(hloc.write_descriptors, index, scratch / "again.h5"), write_export
    yield (
        "20 searches by a `Match`; a product in memory",
        lambda: [index.search(match) for match in matches[:20]],
        lambda: [(descriptors @ query).topk(5) for query in descriptors[:20]],
    )
    yield "`update` with no change; `stat`", index.update, lambda: [file.stat() for file in folder.iterdir()]


def growth_in_megabytes(job: Job) -> int:
    def kilobytes(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = kilobytes("VmRSS")
    job()
    return (kilobytes("VmHWM") - before) // 1000


def main() -> None:
    groups = {group.__name__: group for group in (layers, images, files, classifying, searching)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(groups), default=list(groups))
    arguments = parser.parse_args()
    photos, rows = av.list_photos([arguments.photos]), dict[str, dict[str, object]]()
    print(machine())
    for group in arguments.only:
        for scale, suffix in ((1, ""), (10, ", ×10")):
            with tempfile.TemporaryDirectory() as scratch:
                for name, ours, theirs in groups[group](scale, photos, Path(scratch)):
                    times = interleave({"ours": ours, "theirs": theirs}, rounds=7)
                    row = rows.setdefault(name, {"job; the other side": name})
                    row[f"ms{suffix}"], row[f"theirs / ours{suffix}"] = times["ours"], times["theirs"] / times["ours"]
                    row[f"MB{suffix}"] = "–" if name.startswith("`attn-vlad") else growth_in_megabytes(ours)
    print_table("Medians", list(rows.values()))


if __name__ == "__main__":
    main()
