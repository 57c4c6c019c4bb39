"""Photos per second beside the plain pipeline, and the time to re-index an unchanged folder.

python -m benchmarks.search.speed PHOTOS
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import attn_vlad as av
from attn_vlad.retrieval.describing.default_model import retrieval_model

from ..timing import interleave, machine, print_table
from .plain_pipeline import PlainPipeline, hard_vlad


def enlarge(files: list[Path], folder: Path) -> list[Path]:
    """12-megapixel JPEGs. Noise gives them a camera's file size, which decides the time to decode."""
    noise = np.random.default_rng(0).normal(0, 4, (3000, 4000, 1)).astype(np.float32)
    for number, file in enumerate(files):
        pixels = np.array(Image.open(file).convert("RGB").resize((4000, 3000))) + noise
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return av.list_photos([folder])


def command_seconds(*arguments: object) -> float:
    command = [sys.executable, "-m", "attn_vlad", *map(str, arguments)]
    return interleave({"": partial(subprocess.run, command, check=True, capture_output=True)}, 3, budget=0)[""] / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of small JPEGs of one shape")
    small = av.list_photos([parser.parse_args().photos])[:32]
    print(machine())
    with tempfile.TemporaryDirectory() as temporary:
        scratch, rows = Path(temporary), []
        model = retrieval_model()
        plain = PlainPipeline(model.preprocessing)
        index = av.Index.build(small, scratch / "index", model)
        centres = torch.randn(32, plain.network.embed_dim)
        (scratch / "large").mkdir()
        for files in (small, enlarge(small[:16], scratch / "large")):
            # Ours also hashes each file, compresses its patches and commits to the disk.
            jobs = {
                "plain": lambda files=files: hard_vlad(plain.features(files)[2], centres),
                "ours": partial(index.add, files),
            }
            rates = {name: 1e3 * len(files) / time for name, time in interleave(jobs, 3, budget=0).items()}
            size = "{}×{}, {} KB".format(*Image.open(files[0]).size, files[0].stat().st_size // 1000)
            rows.append({"photos": size, **rates, "ours / plain": rates["ours"] / rates["plain"]})
        print_table("Photos per second", rows)

        # A tiny model fills the large index quickly. An unchanged folder never loads the model.
        (many := scratch / "many").mkdir()
        Image.open(small[0]).resize((32, 32)).save(many / "0.jpg")
        for number in range(1, 10_000):
            os.link(many / "0.jpg", many / f"{number}.jpg")
        av.Index.build(
            many, scratch / "large index", av.create_model("test_vit", "avg", pretrained=False, image_size=16)
        )
        seconds = {
            "--help": command_seconds("--help"),
            "index, 10,000 unchanged files": command_seconds("index", many, "-o", scratch / "large index"),
            "search, one query": command_seconds("search", index.path, small[0]),
        }
        seconds["Index.search, one query"] = interleave({"": partial(index.search, small[0])})[""] / 1e3
        print_table("Seconds", [seconds])


if __name__ == "__main__":
    main()
