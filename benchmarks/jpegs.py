"""Any number of different JPEGs, cut from scikit-image's photos, for benchmarks that have no data set at hand."""

import os
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

_SOURCES = ("astronaut.png", "motorcycle_left.png", "ihc.png", "coffee.png", "chelsea.png", "rocket.jpg")
_MARGIN, _GRAIN = 1.3, 256


def write_jpegs(
    folder: Path, count: int, size: tuple[int, int], different: int | None = None, quality: int = 92
) -> list[Path]:
    """`count` files of this width and height. Beyond the first `different` ones they are hard links to those."""
    folder.mkdir(parents=True)
    paths, different = [folder / f"{number:06}.jpg" for number in range(count)], different or count
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        sources = list(threads.map(lambda name: _enlarged(name, size), _SOURCES[:different]))

        def write(number: int) -> None:
            source = sources[number % len(sources)]
            left, top = np.random.default_rng(number).integers(np.subtract(source.size, size)).tolist()
            source.crop((left, top, left + size[0], top + size[1])).save(paths[number], quality=quality)

        list(threads.map(write, range(min(count, different))))
    for number in range(different, count):
        os.link(paths[number % different], paths[number])
    return paths


def summary(file: Path) -> str:
    with Image.open(file) as image:
        return f"{image.width}×{image.height}, {file.stat().st_size // 1000} KB"


def _enlarged(name: str, size: tuple[int, int]) -> Image.Image:
    """Noise gives it a camera's file size, which decides the time to decode."""
    width, height = (round(_MARGIN * side) for side in size)
    with Image.open(str(files("skimage") / "data" / name)) as image:
        pixels = np.array(image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR), np.int16)
    grain = np.random.default_rng(0).normal(0, 4, (_GRAIN, _GRAIN, 1)).round().astype(np.int16)
    pixels += np.pad(grain, ((0, height), (0, width), (0, 0)), "wrap")[:height, :width]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
