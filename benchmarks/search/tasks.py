"""The public sets that photo search is measured on, each as a database, queries and their right answers."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import attn_vlad as av

# In UTM metres. The subset lies wholly west of it.
LONDON_DIVIDE = 699_805


@dataclass(frozen=True)
class Task:
    name: str
    database: list[Path]
    queries: list[Path]
    right: np.ndarray
    """[queries, database]"""
    nearby: np.ndarray | None = None
    """For places: the photos that may show part of the query's. None for classes, where each photo is a query."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gardens-point", type=Path, help="holds day_left, day_right and night_right")
    parser.add_argument("--corridor", type=Path, help="holds ref and query")
    parser.add_argument("--london", type=Path, help="MSLS London: holds database and query, with their JSON files")
    parser.add_argument("--parts", nargs="+", choices=["subset", "east"], default=["subset", "east"], help="of London")
    parser.add_argument("--caltech", type=Path, help="holds the class folders")
    parser.add_argument("--uc-merced", type=Path, help="holds the class folders")


def tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    if arguments.gardens_point:
        for pair in (("day_right", "night_right"), ("day_left", "night_right"), ("day_left", "day_right")):
            yield _walks(" → ".join(pair), *(arguments.gardens_point / name for name in pair))
    if arguments.corridor:
        yield _walks("Corridor", arguments.corridor / "ref", arguments.corridor / "query")
    if arguments.london:
        yield from (_london(arguments.london, part) for part in arguments.parts)
    if arguments.caltech:
        yield _classes("Caltech-101", arguments.caltech, slice(5))
    if arguments.uc_merced:
        yield _classes("UC Merced", arguments.uc_merced, slice(2, None, 5))


def _walks(name: str, first: Path, second: Path) -> Task:
    database, queries = av.list_photos([first]), av.list_photos([second])
    apart = abs(np.arange(len(queries))[:, None] - np.arange(len(database)))
    return Task(name, database, queries, apart <= 2, apart <= 15)


def _london(root: Path, part: str) -> Task:
    def read(side: str) -> tuple[list[Path], np.ndarray]:
        listing = json.loads((root / side / f"{side}{'_lite' if part == 'subset' else ''}.json").read_bytes())
        poses = np.array(listing["loc"])
        kept = np.flatnonzero(poses[:, 0] >= LONDON_DIVIDE) if part == "east" else np.arange(len(poses))
        return [root / listing["im_paths"][place] for place in kept], poses[kept]

    (database, known), (queries, asked) = read("database"), read("query")
    metres = np.linalg.norm(asked[:, None, :2] - known[:, :2], axis=2)
    degrees = abs((asked[:, None, 2] - known[:, 2] + 180) % 360 - 180)
    right = (metres <= 25) & (degrees <= 40)
    answerable = np.flatnonzero(right.any(1))
    return Task(
        f"London, {part}", database, [queries[i] for i in answerable], right[answerable], metres[answerable] <= 200
    )


def _classes(name: str, root: Path, of_each: slice) -> Task:
    folders = sorted(folder for folder in root.iterdir() if folder.is_dir() and folder.name != "BACKGROUND_Google")
    photos = [photo for folder in folders for photo in av.list_photos([folder])[of_each]]
    labels = np.array([photo.parent.name for photo in photos])
    return Task(name, photos, photos, (labels[:, None] == labels) & ~np.eye(len(photos), dtype=bool))
