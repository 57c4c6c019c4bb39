"""The many forms in which callers give photos and ids."""

import copy
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterable, ValuesView
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..data.folders import photos_in
from ..data.images import is_file
from ..data.videos import check_fps
from .catalogue import Id
from .describing.encoded import Encoded

# These hold all their items at once. Any other iterable may refill one buffer, as a camera does.
_CONTAINERS = (list, tuple, set, frozenset, deque, dict, ValuesView, np.ndarray, Tensor)


def listed_photos(
    photos: Any, unsupported: Counter[str] | None = None, videos: bool = False
) -> tuple[Iterable[Any], bool]:
    """The photos as a list, or as an iterator if they come one by one, and whether the caller gave a single one."""
    if is_file(photos) and Path(photos).expanduser().is_dir():
        files, passed_over = photos_in(Path(photos).expanduser(), videos)
        if unsupported is not None:
            unsupported.update(passed_over)
        return files, False
    if _is_single(photos):
        return [_expanded(photos)], True
    if isinstance(photos, _CONTAINERS):
        return [_expanded(photo) for photo in photos], False
    return (_copied(_expanded(photo)) for photo in photos), False


def _is_single(photos: Any) -> bool:
    if isinstance(photos, np.ndarray | Tensor):
        return photos.ndim != 4
    return is_file(photos) or not isinstance(photos, Iterable)


def _expanded(photo: Any) -> Any:
    return Path(photo).expanduser() if is_file(photo) else photo


def _copied(photo: Any) -> Any:
    """A deep copy of a tensor would take all of the video that it is a view of."""
    if isinstance(photo, Encoded):
        return photo
    return photo.clone() if isinstance(photo, Tensor) else copy.deepcopy(photo)


def listed(label: str, values: Any, convert: Callable[[Any], Any], is_single: bool) -> list[Any] | None:
    """One value for each photo, or None. Each is converted as it comes, since the next may come in the same object."""
    if values is None:
        return None
    if is_single:
        return [convert(values)]
    if isinstance(values, str | dict) or not isinstance(values, Iterable):
        raise TypeError(f"expected {label} as a list with one item for each photo, got {type(values).__name__}")
    return [convert(value) for value in values]


def one_or_more(photos: Any) -> list[Any]:
    """Ids, paths or matches."""
    return list(photos) if isinstance(photos, Iterable) and not is_file(photos) else [photos]


def checked_fps(fps: float | None) -> float | None:
    """As Python's own float, since the catalogue would store one of NumPy's as bytes."""
    check_fps(fps)
    return None if fps is None else float(fps)


def checked_id(id: Any) -> Id:
    if isinstance(id, str):
        return id
    if not hasattr(id, "__index__") or not -(2**63) <= operator.index(id) < 2**63:
        raise TypeError(f"expected an id as text or a 64-bit integer, got {id!r}")
    return operator.index(id)
