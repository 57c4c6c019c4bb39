"""Finding the photos in a folder."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..files import PathLike
from .images import SUFFIXES

# Thumbnail caches of NAS systems, archive litter, and Windows' bin. Names that start with a dot are hidden too.
_HIDDEN = {"@eaDir", "__MACOSX", "$RECYCLE.BIN"}


def report_skipped(reason: object) -> None:
    logging.getLogger("attn_vlad").warning("skipped %s", reason)


def _report(name: str, error: OSError) -> None:
    report_skipped(f"{error.filename}: {error.strerror}")


def walk_photos(root: Path, on_error: Callable[[str, OSError], None] = _report) -> Iterator[tuple[str, os.stat_result]]:
    """Each photo's POSIX path below `root`, and its status. Links are followed, and each folder is read once."""
    # A link to a folder above `root` would bring in all that lies beside it.
    seen = {(above.st_dev, above.st_ino) for above in map(Path.stat, root.resolve().parents)}
    # Real folders go first, so that a photo is named by its own folder and not by a link to it.
    real, linked = [""], list[str]()
    while real or linked:
        prefix = (real or linked).pop()
        try:
            status = (root / prefix).stat()
            if (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(root / prefix) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            on_error(prefix, error)
            continue
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _HIDDEN:
                continue
            try:
                if entry.is_dir():
                    (linked if entry.is_symlink() else real).append(f"{prefix}{entry.name}/")
                elif f".{entry.name.rpartition('.')[2].lower()}" in SUFFIXES or entry.is_symlink():
                    status = entry.stat()  # Raises for a link whose target is gone, perhaps with its drive.
                    if entry.is_file() and Path(entry.name).suffix.lower() in SUFFIXES:
                        yield prefix + entry.name, status
            except OSError as error:
                on_error(prefix + entry.name, error)


def list_photos(sources: Iterable[PathLike]) -> list[Path]:
    """The given files, and the photos in the given folders in sorted order."""
    paths = []
    for source in (Path(source).expanduser() for source in sources):
        if not source.exists():
            raise FileNotFoundError(f"there is no file or folder {source}")
        found = (
            [source / name for name in sorted(name for name, _ in walk_photos(source))] if source.is_dir() else [source]
        )
        if not found:
            raise FileNotFoundError(f"there are no photos in {source}")
        paths += found
    return paths
