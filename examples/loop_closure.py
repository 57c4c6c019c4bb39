"""Find where a video, or a folder of frames, comes back to a place that it has seen.

python examples/loop_closure.py VIDEO_OR_FOLDER [--fps 2] [--skip-last 20] [--plot loops.png]
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

import attn_vlad as av
from attn_vlad.cli.targets import check_plots

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", type=Path, help="a video, or a folder of frames in the order of their names")
parser.add_argument("--fps", type=float, default=2, help="frames to take from each second of a video")
parser.add_argument("--skip-last", type=int, default=20, help="so many frames before a frame are no revisit")
parser.add_argument("--min-score", type=float, default=av.LOOP_THRESHOLD)
parser.add_argument("--plot", type=Path, default=Path("loops.png"))
parser.add_argument("--model", help="by default DINOv2-S, which the default score suits")
arguments = parser.parse_args()


def by_number(file):
    """So that 9.jpg comes before 10.jpg."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", str(file))]


def frames():
    """Each frame with its name and its place on the plot."""
    if arguments.source.is_dir():
        for number, file in enumerate(sorted(av.list_photos([arguments.source]), key=by_number)):
            yield file, repr(file.relative_to(arguments.source).as_posix()), number
    else:
        for frame in av.video_frames(arguments.source, arguments.fps):
            yield frame, f"{frame.time:.2f} s", frame.time


def find_loops(index):
    """Prints each loop. Returns them as (place, earlier place, score), and the last frame's place."""
    loops, place = [], 0
    for frame, name, place in frames():
        try:
            seen = index.encode(frame)  # The backbone runs once, for both the search and the addition.
        except ValueError as error:
            print(f"skipped {error!r}", file=sys.stderr)
            continue
        for match in index.search(seen, k=1, skip_last=arguments.skip_last, min_score=arguments.min_score):
            print(f"{name} revisits {match.metadata['name']}, score {match.score:.3f}")
            loops.append((place, match.metadata["place"], match.score))
        index.add(seen, metadata={"name": name, "place": place})
    print(f"{len(loops)} of {len(index)} frames close a loop")
    return loops, place


def plot(loops, end):
    unit = "frame" if arguments.source.is_dir() else "seconds"
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.add_subplot(xlabel=f"now ({unit})", ylabel=f"seen before at ({unit})", aspect="equal")
    axes.plot([0, end], [0, end], color="lightgrey")
    if loops:
        now, before, scores = zip(*loops, strict=True)
        figure.colorbar(axes.scatter(now, before, c=scores, s=12), label="score")
    axes.set_title(f"{len(loops)} loop closures")
    figure.savefig(arguments.plot, dpi=150)
    print(f"wrote {arguments.plot}")


try:
    check_plots(arguments.plot)  # It replaces no file but an earlier plot.
    # Give a lasting path to keep the map.
    with tempfile.TemporaryDirectory() as scratch, av.Index.create(Path(scratch) / "map", arguments.model) as index:
        plot(*find_loops(index))
except (OSError, ValueError) as error:
    sys.exit(f"error: {error}")
