"""The index on disk, search, metrics and reports."""

from .catalogue import UnusableIndexError
from .index import Index
from .searcher import Match
from .writer import Summary

__all__ = ["Index", "Match", "Summary", "UnusableIndexError"]
