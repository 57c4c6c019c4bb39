"""Photos and queries for the demo."""

import random
import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from PIL import Image, ImageEnhance

from ...backbones import Preprocessing
from ...data.images import read_image
from ...extras import require

# Real photos inside scikit-image's wheel, so nothing is downloaded.
_SAMPLES = [
    "astronaut.png",
    "brick.png",
    "camera.png",
    "chelsea.png",
    "coffee.png",
    "coins.png",
    "grass.png",
    "gravel.png",
    "ihc.png",
    "moon.png",
    "motorcycle_left.png",
    "retina.jpg",
    "rocket.jpg",
]
_VIEW = Preprocessing((0, 0, 0), (1, 1, 1), (480, 480))


def copy_samples(folder: Path) -> None:
    source = Path(str(files(require("skimage", "retrieval")))) / "data"
    folder.mkdir()
    for name in _SAMPLES:
        shutil.copy(source / name, folder)


def make_views(photos: Sequence[Path], folder: Path, count: int) -> dict[Path, Path]:
    """Save a warped and relit view of `count` of the photos. Returns each view's original."""
    generator, views = random.Random(0), {}
    folder.mkdir()
    for number, photo in enumerate(sorted(generator.sample(photos, min(count, len(photos)))), 1):
        image, _ = read_image(photo, _VIEW)
        image.thumbnail((640, 640))
        corners = [(0, 0), (0, 1), (1, 1), (1, 0)]
        quad = [
            side * abs(edge - generator.uniform(0, 0.25))
            for corner in corners
            for side, edge in zip(image.size, corner, strict=True)
        ]
        image = image.transform(image.size, Image.Transform.QUAD, quad, Image.Resampling.BICUBIC)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
            image = enhancer(image).enhance(generator.uniform(0.5, 1.4))
        view = folder / f"{number}_{photo.stem[:100]}.jpg"
        image.save(view)
        views[view] = photo
    return views
