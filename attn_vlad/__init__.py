"""VLAD pooling for PyTorch. The names below load on first use, so that the command line starts without torch."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_HOMES = {
    "layers": [
        "VLAD",
        "ActionVLAD",
        "AttnVLAD",
        "ChannelAttention",
        "GhostVLAD",
        "NetVLAD",
        "NonLocalCorrelation",
        "SpatialAttention",
        "Whitening",
    ],
    "models": ["Model", "create_model", "load_model", "replace_pooling"],
    "data": ["list_photos"],
    "retrieval": ["Index", "Match"],
}
__all__ = [name for names in _HOMES.values() for name in names]

if TYPE_CHECKING:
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
