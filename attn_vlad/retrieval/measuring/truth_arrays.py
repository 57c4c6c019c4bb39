"""Truth in NumPy's files, which give photos by their numbers in a list. Nothing is unpickled."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .truth_names import Names, path_parts

_POSITIONS, _RADIUS = ("utmQ", "utmDb"), "posDistThr"


def read_positions(path: Path, queries: int, photos: int) -> tuple[np.ndarray, np.ndarray, float | None]:
    """From a .npz file: the positions [n,d] of the queries and of the photos, and the radius if it has one."""
    arrays = _load(path)
    if not isinstance(arrays, dict) or not all(key in arrays for key in _POSITIONS):
        found = list(arrays) if isinstance(arrays, dict) else "one bare array"
        raise ValueError(f"{path}: expected the positions {' and '.join(_POSITIONS)}, got {found}")
    for key, count, subject in zip(_POSITIONS, (queries, photos), ("queries", "indexed photos"), strict=True):
        array = arrays[key]
        if array.shape not in ((count, 2), (count, 3)) or array.dtype.kind not in "iuf":
            raise ValueError(f"{path}: expected {key} as the positions of {count} {subject}, got {_form(array)}")
        if array.shape[1] != arrays["utmQ"].shape[1] or not np.isfinite(array).all():
            raise ValueError(f"{path}: {key} has positions that are missing or incomplete")
    radius = arrays.get(_RADIUS)
    if radius is not None and (radius.size != 1 or radius.dtype.kind not in "iuf"):
        raise ValueError(f"{path}: expected {_RADIUS} as one number, got {_form(radius)}")
    return arrays["utmQ"].astype(float), arrays["utmDb"].astype(float), None if radius is None else radius.item()


def read_numbers(path: Path, queries: int, photos: int) -> list[np.ndarray]:
    """From a .npy file: for each query, the numbers of its matches."""
    array = _load(path)
    if isinstance(array, dict) or array.ndim not in (1, 2) or len(array) != queries or array.dtype.kind not in "biuf":
        found = "an archive" if isinstance(array, dict) else _form(array)
        raise ValueError(f"{path}: expected one row of photo numbers for each of {queries} queries, got {found}")
    table = array.reshape(queries, -1)
    if table.dtype == bool or (table.shape[1] > 2 and np.isin(table, (0, 1)).all()):
        if table.shape[1] != photos:
            raise ValueError(f"{path}: expected a column for each of {photos} indexed photos, got {_form(array)}")
        return [np.flatnonzero(row) for row in table]
    if len(wrong := table[(table < -1) | (table >= photos) | (table != table.round())]):
        raise ValueError(f"{path}: expected photo numbers from 0 to {photos - 1}, or -1 for none, got {wrong[0]}")
    if table.shape[1] == 2 and queries > 2 and (table[:, 0] == np.arange(queries)).all():
        raise ValueError(f"{path}: its first column may number the queries or their matches; save a CSV file instead")
    return [np.unique(row[row >= 0]).astype(int) for row in table]


def numberings(path: Path, queries: Sequence[str], photos: Sequence[str]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each order that the file's numbers may follow, as the places of the queries and of the photos in that order."""
    query_list, photo_list = name_lists(path)
    if query_list.exists() or photo_list.exists():
        return [(_listed(query_list, queries, "queries"), _listed(photo_list, photos, "indexed photos"))]
    logging.getLogger("attn_vlad").warning("%s names no photos, so they are taken in the order of their paths", path)
    return [(_sorted(queries, by_value), _sorted(photos, by_value)) for by_value in (True, False)]


def name_lists(path: Path) -> tuple[Path, Path]:
    """Where SALAD and MixVPR keep the names of the queries and of the photos."""
    prefix = path.stem.removesuffix("_gt")
    return path.with_name(f"{prefix}_qImages.npy"), path.with_name(f"{prefix}_dbImages.npy")


def _listed(path: Path, names: Sequence[str], subject: str) -> np.ndarray:
    listed, known = _load(path), Names(names)
    if isinstance(listed, dict) or listed.dtype.kind != "U" or listed.shape != (len(names),):
        found = "an archive" if isinstance(listed, dict) else _form(listed)
        raise ValueError(f"{path}: expected the names of {len(names)} {subject}, got {found}")
    places = []
    for name in listed.tolist():
        # The folders above a photo may have other names here.
        parts = path_parts(name)
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        places.append(known.find(next((end for end in ends if end in known), name), f"{path}: among the {subject},"))
    if len(set(places)) < len(places):
        raise ValueError(f"{path} names one of the {subject} twice")
    return np.array(places)


def _sorted(names: Sequence[str], by_value: bool) -> np.ndarray:
    """With `by_value`, 2.jpg comes before 10.jpg."""
    keys = [re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names] if by_value else names
    return np.array(sorted(range(len(names)), key=keys.__getitem__))


def _load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    with path.open("rb") as file:
        try:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else {key: np.asarray(content[key]) for key in content}
        except Exception as error:  # NumPy, zipfile and zlib raise all kinds of errors on damaged files.
            if "Object arrays" in str(error):
                raise ValueError(
                    f"{path} holds pickled Python objects, and reading those could run code; if you trust it, load it "
                    "yourself and save it as a CSV file, or as a table of numbers padded with -1"
                ) from None
            raise ValueError(f"{path} is damaged, or is not a NumPy file") from error


def _form(array: np.ndarray) -> str:
    return f"{array.dtype} {list(array.shape)}"
