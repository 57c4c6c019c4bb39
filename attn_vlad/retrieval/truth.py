"""Which indexed photos are right answers to which queries."""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path, PurePath

import numpy as np

from ..data.places import utm_position

Positives = list[np.ndarray]
"""For each query, the places of its right answers in the list of indexed photos."""

_FILE_NAME, _NO = re.compile(r"\.[a-zA-Z]{3,4}$"), re.compile(r"0|-1|no?|false", re.IGNORECASE)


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
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    query_names, photo_names = _Names(queries), _Names(photos)

    def parse(delimiter: str) -> list[tuple[int, list[str]]]:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        cells = ((rows.line_num, [cell.strip() for cell in row]) for row in rows)
        return [(line, row) for line, row in cells if any(row) and not row[0].startswith(("#", "```"))]

    try:
        rows = max(map(parse, ",;\t "), key=lambda rows: sum(cell in query_names for _, row in rows for cell in row))
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file: {error}") from error
    matches: list[set[int]] = [set() for _ in queries]
    header: list[str] = []
    for line, row in rows:
        # A title or header comes first, and has nothing that looks like a photo's name.
        if not any(matches) and not any(cell in query_names or _FILE_NAME.search(cell) for cell in row):
            header = [cell.lower() for cell in row]
            continue
        cells = [(cell, title) for cell, title in zip_longest(row, header, fillvalue="") if cell]
        query = cells.pop(next((place for place, (_, title) in enumerate(cells) if "quer" in title), 0))[0]
        # A titled column of other text is a note. One that may say "no match" is not safe to pass over.
        names = [
            cell
            for cell, title in cells
            if not title or "match" in title or _FILE_NAME.search(cell) or _NO.fullmatch(cell)
        ]
        found = matches[query_names.find(query, f"{path}, line {line}: the query")]
        found.update(photo_names.find(name, f"{path}, line {line}: the indexed photo") for name in names)
    return [np.array(sorted(places), int) for places in matches]


class _Names:
    """Looks photos up by the end of their path."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_file = defaultdict(list)
        for place, name in enumerate(names):
            parts = _parts(name)
            self._by_file[parts[-1]].append((parts, place))

    def __contains__(self, name: str) -> bool:
        return bool(self._places(name))

    def find(self, name: str, subject: str) -> int:
        places = self._places(name)
        if len(places) != 1:
            raise ValueError(f"{subject} {name!r} " + ("is ambiguous; add its folder" if places else "does not exist"))
        return places[0]

    def _places(self, name: str) -> list[int]:
        wanted = _parts(name)
        return [place for parts, place in self._by_file.get(wanted[-1], []) if parts[-len(wanted) :] == wanted]


def _parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").split("/")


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
    starts, stops = axis.searchsorted(queries[:, 0] - radius), axis.searchsorted(queries[:, 0] + radius, "right")
    bands = (order[start:stop] for start, stop in zip(starts, stops, strict=True))
    return [
        band[np.linalg.norm(photos[band] - query, axis=1) <= radius] for query, band in zip(queries, bands, strict=True)
    ]
