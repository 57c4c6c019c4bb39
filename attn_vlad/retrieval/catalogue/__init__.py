"""The index's SQLite file, and all SQL. docs/formats.md describes it."""

from .photos import VERSION, Catalogue, Entry, Id, Status, UnusableIndexError, from_key, to_key

__all__ = ["VERSION", "Catalogue", "Entry", "Id", "Status", "UnusableIndexError", "from_key", "to_key"]
