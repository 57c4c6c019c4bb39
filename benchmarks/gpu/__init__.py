"""The layers on a GPU."""

from ..layers.shapes import Shape

SHAPES = [
    Shape(64, 512, 1200, 64),
    Shape(256, 512, 49, 64),
    Shape(64, 768, 529, 64, "tokens"),
    Shape(16, 512, 4900, 64),
    Shape(32, 2048, 196, 32),
    Shape(1, 512, 3072, 64),
    Shape(96, 384, 529, 32),
    Shape(256, 128, 196, 64, "tokens"),
]
