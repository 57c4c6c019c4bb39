"""One training loop, and its objectives."""

from ..extras import require

require("accelerate", "train")

from .loop import train  # noqa: E402
from .objectives import Classification, MetricLearning, Objective  # noqa: E402
from .pretext import MixedRotations, Pretext, Rotation, RotationAndColour  # noqa: E402
from .recipe import Recipe  # noqa: E402
from .validation import evaluate  # noqa: E402

__all__ = [
    "Classification",
    "MetricLearning",
    "MixedRotations",
    "Objective",
    "Pretext",
    "Recipe",
    "Rotation",
    "RotationAndColour",
    "evaluate",
    "train",
]
