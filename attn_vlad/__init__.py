"""VLAD pooling for PyTorch. The names below load on first use, so that the command line starts without torch."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "layers": [
        "SALAD",
        "VLAD",
        "ActionVLAD",
        "AttnVLAD",
        "BoQ",
        "ChannelAttention",
        "CovariancePool",
        "GhostVLAD",
        "NeXtVLAD",
        "NetVLAD",
        "NonLocalCorrelation",
        "Pooling",
        "SpatialAttention",
        "SuperVLAD",
        "Whitening",
        "list_pools",
        "register_pool",
    ],
    "backbones": ["Backbone", "MultiScale", "Preprocessing", "StackedISA", "register_backbone"],
    "models": [
        "Model",
        "combine_models",
        "create_model",
        "export_onnx",
        "import_checkpoint",
        "load_model",
        "replace_pooling",
        "upgrade_model",
    ],
    "data": ["list_photos", "read_photo", "video_frames"],
    "retrieval": ["LOOP_THRESHOLD", "Index", "Match", "diagnose", "plot_embedding"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
    from .backbones import *  # noqa: F403
    from .data import *  # noqa: F403
    from .layers import *  # noqa: F403
    from .models import *  # noqa: F403
    from .retrieval import *  # noqa: F403
else:

    def __getattr__(name):
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f".{home}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return __all__
