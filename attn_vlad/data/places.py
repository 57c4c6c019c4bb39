"""Positions from the file names of place-recognition data sets."""

import math
from pathlib import PurePath


def utm_position(name: str) -> tuple[float, float]:
    """East and north in metres, from a name like `@0584744.97@4476709.92@...@.jpg`. Folder names do not count."""
    try:
        east, north = map(float, PurePath(name).name.split("@")[1:3])
    except ValueError:
        east = north = math.nan
    if not math.isfinite(east + north):
        raise ValueError(f"expected a file name like @east@north@...jpg, got {name}")
    return east, north
