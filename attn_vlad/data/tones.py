"""From values of more than 8 bits to 8. A file's type says little about the range that its scene covers."""

import math

import numpy as np
from PIL import Image

# The white of floats, and of 8 to 16 bits in any wider type.
_WHITES = (1, 255, 1023, 4095, 16383, 65535)
# How far beyond black and white a scene may reach, as sharpening and resizing make it, in shares of the range.
_OVERSHOOT = 0.05
# A scene that covers less of its range than this is stretched.
_LEAST_SPREAD = 0.5
# The percentage at either end that may be dead or hot pixels.
_OUTLIERS = 0.5
_SAMPLE, _FEW_LEVELS = 1 << 18, 16
_STRIP = 1 << 15  # Values that stay in the cache.


def to_image(values: np.ndarray, min_is_white: bool = False) -> Image.Image:
    """An 8-bit image of `values` [H,W] or [H,W,C], which are grey or RGB, with or without alpha. NaN is black."""
    values = np.atleast_3d(values)
    channels = values.shape[2]
    colours = 1 if channels < 3 else 3
    is_deep = values.dtype != np.uint8
    if not is_deep and not min_is_white:
        return Image.fromarray(values[..., 0] if channels == 1 else values)
    black, white = scene_range(values[..., :colours]) if is_deep else (0, 255)
    if min_is_white:
        black, white = white, black
    result = np.empty(values.shape, np.uint8)
    _scale(values[..., :colours], black, white, result[..., :colours])
    if channels > colours:
        alpha = values[..., colours:]
        _scale(alpha, 0, _white_above(float(alpha.max())) if is_deep else 255, result[..., colours:])
    return Image.fromarray(result[..., 0] if channels == 1 else result)


def scene_range(values: np.ndarray) -> tuple[float, float]:
    """The values of `values` [H,W,C] that stand for black and for white."""
    step = math.ceil(math.sqrt(values.shape[0] * values.shape[1] / _SAMPLE))
    sample = values[::step, ::step].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    if not len(sample):
        return 0, 1
    low, high = float(sample.min()), float(sample.max())
    # The two extremes may mark missing or saturated pixels, such as the border of a rectified frame.
    inner = np.sort(sample[(sample > low) & (sample < high)])
    levels = 1 + np.count_nonzero(np.diff(inner))
    if levels > _FEW_LEVELS:
        ends = np.percentile(inner, [_OUTLIERS, 100 - _OUTLIERS]).tolist()
        low, high = ends if ends[0] < ends[1] else (low, high)
    white = _white_above(high)
    fills_its_range = low >= -_OVERSHOOT * white and min(high, white) - max(low, 0) >= _LEAST_SPREAD * white
    return (0, white) if fills_its_range or low == high else (low, high)


def _white_above(value: float) -> float:
    return next((white for white in _WHITES if value <= (1 + _OVERSHOOT) * white), value)


def _scale(values: np.ndarray, black: float, white: float, result: np.ndarray) -> None:
    def scaled(strip: np.ndarray) -> np.ndarray:
        # Unlike `clip`, these turn NaN into black.
        above_black = np.fmax if black < white else np.fmin
        wide = above_black(strip, black, dtype=np.float64).clip(min(black, white), max(black, white))
        return ((wide - black) * (255 / (white - black))).round()

    table = scaled(np.arange(1 << 16)).astype(np.uint8) if values.dtype == np.uint16 else None
    rows = max(1, _STRIP // values[0].size)
    for top in range(0, len(values), rows):
        strip = values[top : top + rows]
        result[top : top + rows] = scaled(strip) if table is None else table.take(strip)
