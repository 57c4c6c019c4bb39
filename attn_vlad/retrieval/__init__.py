"""The index on disk, search, metrics and reports."""

from .catalogue import UnusableIndexError
from .index import Index
from .measuring.diagnostics import Diagnostics, diagnose, plot_embedding
from .searching.searcher import Match
from .storing.writer import Summary

__all__ = ["Diagnostics", "Index", "Match", "Summary", "UnusableIndexError", "diagnose", "plot_embedding"]
