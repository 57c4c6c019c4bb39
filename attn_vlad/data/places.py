"""Positions, headings and places from the file names of place-recognition data sets."""

import math
import re
from pathlib import PurePath

NEAR, FAR = 10.0, 25.0
"""Metres. Photos may match within the first, and differ beyond the second."""
_HEADING = 9
# City, place, year, month, heading, latitude, longitude and panorama.
_GSV_CITIES = re.compile(r"(.+?_\d{7})_\d{4}_\d\d_-?[\d.]+_-?\d[\d.e-]*_-?\d[\d.e-]*_")


def utm_position(name: str) -> tuple[float, float]:
    """East and north in metres, from a name like `@0584744.97@4476709.92@...@.jpg`. Folder names do not count."""
    try:
        east, north = map(float, PurePath(name).name.split("@")[1:3])
    except ValueError:
        east = north = math.nan
    if not math.isfinite(east + north):
        raise ValueError(f"expected a file name like @east@north@...jpg, got {name}")
    return east, north


def heading(name: str) -> float:
    """In degrees, from the ninth field of an `@` name, or NaN if that is empty or absent."""
    fields = PurePath(name).name.split("@")[:-1]
    if len(fields) <= _HEADING or not fields[_HEADING]:
        return math.nan
    try:
        return float(fields[_HEADING]) % 360
    except ValueError:
        raise ValueError(f"expected a heading in degrees, or nothing, as the ninth field of {name}") from None


def gsv_cities_place(name: str) -> str | None:
    """The city and the number from a name like `London_0000013_2019_07_...jpg`. Numbers repeat between cities."""
    match = _GSV_CITIES.match(name)
    return match[1] if match else None
