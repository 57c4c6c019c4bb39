"""The index on disk, search, metrics and reports."""

from .catalogue import UnusableIndexError
from .describing.encoded import Encoded
from .index import Index
from .measuring.diagnostics import Diagnostics, diagnose, plot_embedding
from .searching.matching import LOOP_THRESHOLD
from .searching.searcher import Match
from .storing.summary import Summary

__all__ = [
    "LOOP_THRESHOLD",
    "Diagnostics",
    "Encoded",
    "Index",
    "Match",
    "Summary",
    "UnusableIndexError",
    "diagnose",
    "plot_embedding",
]
