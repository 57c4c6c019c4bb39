"""Recall@1 of the default index on Gardens Point (Arren Glover, 2014), saved in grey as files of more than 8 bits.

python -m benchmarks.search.deep_images DATA/gardens_point
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import attn_vlad as av
from attn_vlad.data import list_photos
from attn_vlad.retrieval.measuring.evaluation import evaluate

# The file's suffix, its type, and the values of black and white.
KINDS = {
    "8-bit": (".png", np.uint8, 0, 255),
    "12-bit": (".png", np.uint16, 0, 4095),
    "thermal": (".png", np.uint16, 51_521, 51_821),
    "float": (".tif", np.float32, 0, 1.02),
}


def convert(source: Path, target: Path, kind: str) -> Path:
    suffix, dtype, black, white = KINDS[kind]
    target.mkdir()
    for file in list_photos([source]):
        values = black + np.asarray(Image.open(file).convert("L")) / 255 * (white - black)
        values = values if dtype == np.float32 else values.round()
        Image.fromarray(values.astype(dtype)).save(target / f"{file.stem}{suffix}", compress_level=1)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--database", default="day_right")
    parser.add_argument("--queries", default="night_right")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as folder:
            database, queries = (
                convert(arguments.data / walk, Path(folder) / walk, kind)
                for walk in (arguments.database, arguments.queries)
            )
            with av.Index.build(database, Path(folder) / "index", seed=arguments.seed) as index:
                scores = evaluate(index, list_photos([queries]), "frames")
        print(f"{kind:8} recall@1 {scores.recall[0]:.1f}, recall@5 {scores.recall[4]:.1f}", flush=True)


if __name__ == "__main__":
    main()
