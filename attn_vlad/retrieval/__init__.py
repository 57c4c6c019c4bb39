"""The index on disk, search, metrics and reports."""

from .catalogue import UnusableIndexError
from .diagnostics import Diagnostics, diagnose, plot_embedding
from .index import Index
from .searcher import Match
from .writer import Summary

__all__ = ["Diagnostics", "Index", "Match", "Summary", "UnusableIndexError", "diagnose", "plot_embedding"]
