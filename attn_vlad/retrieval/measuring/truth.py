"""Which indexed photos are right answers to which queries."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

import numpy as np

from ...data.places import utm_position
from . import truth_arrays
from .truth_tables import read_table

type Positives = list[np.ndarray]
"""For each query, the places of its right answers in the list of indexed photos."""

METRES = 25


def by_distance(queries: Sequence[str], photos: Sequence[str], metres: float) -> Positives:
    """Photos within `metres`, by their `@east@north@` names."""
    return _within(np.array([*map(utm_position, queries)]), np.array([*map(utm_position, photos)]), metres)


def by_frame(queries: Sequence[str], photos: Sequence[str], frames: float) -> Positives:
    """Photos whose frame number, the last number in the file's name, differs by at most `frames`."""
    return _within(np.c_[[*map(_frame_number, queries)]], np.c_[[*map(_frame_number, photos)]], frames)


def by_class(queries: Sequence[str], photos: Sequence[str]) -> Positives:
    """Photos whose folder has the same name as the query's."""
    members = defaultdict(list)
    for place, name in enumerate(photos):
        members[PurePath(name).parent.name].append(place)
    if len(members) < 2:
        raise ValueError("expected the indexed photos in one folder per class, got them all in one folder")
    classes = {name: np.array(places) for name, places in members.items()}
    return [classes.get(PurePath(name).parent.name, np.empty(0, int)) for name in queries]


def by_table(queries: Sequence[str], photos: Sequence[str], path: Path) -> Positives:
    """A CSV file whose rows hold a query and its matches, each as its path or an unambiguous end of it."""
    return [np.array(sorted(places), int) for places in read_table(queries, photos, path)]


def by_array(queries: Sequence[str], photos: Sequence[str], path: Path, metres: float | None = None) -> Positives:
    """A .npy file of each query's matches, or a .npz file of positions, which match within `metres` or its radius."""
    if path.suffix.lower() == ".npz":
        query_points, photo_points, radius = truth_arrays.read_positions(path, len(queries), len(photos))
        metres = radius if metres is None else metres
        numbers = _within(query_points, photo_points, METRES if metres is None else metres)
    else:
        numbers = truth_arrays.read_numbers(path, len(queries), len(photos))
    readings = [
        [np.sort(photo_places[numbers[number]]) for number in query_places.argsort()]
        for query_places, photo_places in truth_arrays.numberings(path, queries, photos)
    ]
    if not all(map(np.array_equal, readings[0], readings[-1])):
        lists = " and ".join(file.name for file in truth_arrays.name_lists(path))
        raise ValueError(
            f"{path} may number 10.jpg before or after 2.jpg; pad the numbers in the photos' names with zeros, "
            f"or save the names in their order beside it, as {lists}"
        )
    return readings[0]


def _frame_number(name: str) -> int:
    if not (numbers := re.findall(r"\d+", PurePath(name).stem)):
        raise ValueError(f"expected a frame number in each file's name, got {name}")
    return int(numbers[-1])


def _within(queries: np.ndarray, photos: np.ndarray, radius: float) -> Positives:
    """Points [n,d] within `radius` of each query. Sorting on one axis spares most comparisons."""
    if not radius >= 0:
        raise ValueError(f"expected a tolerance of at least 0, got {radius}")
    order = photos[:, 0].argsort()
    axis = photos[order, 0]
    starts = axis.searchsorted(queries[:, 0] - radius)
    stops = axis.searchsorted(queries[:, 0] + radius, "right")
    bands = (order[start:stop] for start, stop in zip(starts, stops, strict=True))
    return [
        band[np.linalg.norm(photos[band] - query, axis=1) <= radius] for query, band in zip(queries, bands, strict=True)
    ]
