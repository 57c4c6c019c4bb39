"""What a re-ranked score means: the threshold's precision and recall, spoilt frames, and a stream's first frames.

    python -m benchmarks.search.loops [--gardens-point DIR] [--corridor DIR] [--london DIR]

Each query is asked twice: once as it is, and once with all photos near its place left out, where any loop is false.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import attn_vlad as av

from ..timing import machine, print_table
from . import tasks
from .tasks import Task

SPOILT_FRAMES = 20
# From RGB values [H,W,3] to what a camera might give instead, before its noise.
SPOILERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "black": lambda pixels: 0 * pixels,
    "dark": lambda pixels: 0.02 * pixels,
    "blank": lambda pixels: 0 * pixels + pixels.mean((0, 1)),
    "out of focus": lambda pixels: np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(20))),
    "smeared": lambda pixels: np.mean([np.roll(pixels, shift, 1) for shift in range(80)], 0),
}


def spoil(photos: list[Path], kind: str) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    clean = (np.asarray(Image.open(photo).convert("RGB").resize((640, 360))) for photo in photos)
    noisy = (SPOILERS[kind](pixels) + generator.normal(0, 2, pixels.shape) for pixels in clean)
    return [pixels.clip(0, 255).astype(np.uint8) for pixels in noisy]


def precision_and_recall(task: Task, folder: Path, thresholds: list[float]) -> dict[str, object]:
    assert task.nearby is not None
    with av.Index.create(folder) as index:
        index.add(task.database, ids=range(len(task.database)))
        best, elsewhere = [], []
        for query, nearby in zip(task.queries, task.nearby, strict=True):
            seen = index.encode(query)
            best += index.search(seen, 1)
            elsewhere += index.search(seen, 1, exclude=np.flatnonzero(nearby))
    scores, false_scores = (np.array([match.score for match in found]) for found in (best, elsewhere))
    is_right = task.right[np.arange(len(best)), [match.id for match in best]]
    row: dict[str, object] = {
        "set": task.name,
        "right, median": f"{np.median(scores[is_right]):.3f}",
        "elsewhere, median": f"{np.median(false_scores):.3f}",
    }
    for threshold in thresholds:
        true = (scores[is_right] >= threshold).sum()
        reported = (scores >= threshold).sum() + (false_scores >= threshold).sum()
        row[f"precision, recall at {threshold}"] = f"{100 * true / max(1, reported):.1f}, {100 * true / len(best):.1f}"
    return row


def after_a_bad_start(task: Task, folder: Path, kind: str) -> dict[str, object]:
    """The stream begins with spoilt frames from all along the walk, each searched for among those of other places."""
    step = len(task.database) // SPOILT_FRAMES
    with av.Index.create(folder) as index:
        scores = []
        for number, frame in enumerate(spoil(task.database[::step], kind)):
            seen = index.encode(frame)
            scores += [match.score for match in index.search(seen, 1, skip_last=1)]
            index.add(seen, metadata=number * step)
        for place, photo in enumerate(task.database):
            index.add(photo, metadata=place)
        found = [matches[0].metadata for matches in index.search(task.queries, 1)]
    return {
        "first frames": kind,
        "their best match, median": f"{np.median(scores):.3f}",
        "highest": f"{max(scores):.3f}",
        "recall@1": 100 * float(task.right[np.arange(len(found)), found].mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks.add_arguments(parser)
    parser.add_argument("--thresholds", type=float, nargs="+", default=[av.LOOP_THRESHOLD])
    parser.add_argument("--bad-starts", action="store_true", help="on the first set")
    arguments = parser.parse_args()
    print(machine())
    places = [task for task in tasks.tasks(arguments) if task.nearby is not None]
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        rows = [precision_and_recall(task, scratch / str(n), arguments.thresholds) for n, task in enumerate(places)]
        print_table("Best matches", rows)
        if arguments.bad_starts:
            print_table(places[0].name, [after_a_bad_start(places[0], scratch / kind, kind) for kind in SPOILERS])


if __name__ == "__main__":
    main()
