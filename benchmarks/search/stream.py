"""A robot's time per frame (encode, search, add) at 500 frames and at 10,000, and its slowest frame on the way.

python -m benchmarks.search.stream PHOTOS

The timed frames are real photos, the same at both sizes. The frames in between are mixtures of other photos' encodings.
Each of those is added by its own call, and to save time only every 50th is searched for; that search also takes in the
49 before it, which counts against the slowest frame.
"""

import argparse
import statistics
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import normalize

import attn_vlad as av
from attn_vlad.retrieval import Encoded

from ..timing import machine, print_table, wall_clock

TIMED, MIXED, SEARCH_EVERY, SKIP_LAST = 20, 48, 50, 20


def mixture(photos: list[Encoded]) -> Encoded:
    """Near one of `photos`, whose patches it takes."""
    first, second, third = (photos[place] for place in torch.randperm(len(photos))[:3])
    weights, noise = torch.rand(2), normalize(torch.randn_like(first.descriptor), dim=0)
    mixed = first.descriptor + weights[0] * second.descriptor + weights[1] * third.descriptor + 0.5 * noise
    return replace(first, descriptor=normalize(mixed, dim=0))


def time_real_frames(index: av.Index, frames: list[np.ndarray]) -> list[tuple[float, float, float]]:
    """Each frame's seconds in encode, search and add. The frames are then removed."""
    times, seen = [], list[Encoded]()
    for number, frame in enumerate(frames):
        encoding = wall_clock(lambda frame=frame: seen.append(index.encode(frame)))
        searching = wall_clock(partial(index.search, seen[-1], skip_last=SKIP_LAST))
        times.append((encoding, searching, wall_clock(partial(index.add, seen[-1], f"timed {number}", {"x": number}))))
    index.remove([f"timed {number}" for number in range(len(frames))])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help=f"a folder of {TIMED + MIXED} photos or more")
    parser.add_argument("--sizes", type=int, nargs="+", default=[500, 10_000])
    parser.add_argument("--model", help="by default the index's")
    arguments = parser.parse_args()
    print(machine())
    torch.manual_seed(0)
    files = av.list_photos([arguments.photos])
    frames = [np.asarray(Image.open(files[n]).convert("RGB")) for n in torch.randperm(len(files))[: TIMED + MIXED]]
    with tempfile.TemporaryDirectory() as scratch, av.Index.create(Path(scratch) / "index", arguments.model) as index:
        photos, rows = index.encode(frames[TIMED:]), []
        index.search(photos[0])  # Loads FAISS.

        def step(seen: Encoded, number: int) -> None:
            if number % SEARCH_EVERY == 0:
                index.search(seen, skip_last=SKIP_LAST)
            index.add(seen, metadata={"x": number})

        for size in arguments.sizes:
            filling = [(wall_clock(partial(step, mixture(photos), n)), n) for n in range(len(index), size)]
            step_times = time_real_frames(index, frames[:TIMED])
            encode, search, add = (1e3 * statistics.median(values) for values in zip(*step_times, strict=True))
            slowest, at = max(filling)
            rows.append(
                {
                    "frames": size,
                    "encode": encode,
                    "search": search,
                    "add": add,
                    "frame": 1e3 * statistics.median(map(sum, step_times)),
                    # A mixture skipped the backbone, so that is added.
                    "slowest frame": max(1e3 * slowest + encode, 1e3 * max(map(sum, step_times))),
                    "slowest mixture's number": at,
                }
            )
            rows[-1]["frame / first row's"] = rows[-1]["frame"] / rows[0]["frame"]
        print_table(f"Milliseconds, medians of {TIMED} frames", rows)


if __name__ == "__main__":
    main()
