"""The index's SQLite file, and all SQL. docs/formats.md describes it."""

from .database import UnusableIndexError
from .photos import Catalogue
from .records import Entry, Id, Known, Status, from_key, to_key
from .schema import VERSION

__all__ = ["VERSION", "Catalogue", "Entry", "Id", "Known", "Status", "UnusableIndexError", "from_key", "to_key"]
