"""The names under which hloc knows photos: their paths below one root."""

import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...data.folders import list_photos, report_skipped
from ...data.videos import is_video
from ..catalogue import Entry, Id
from ..index import Index
from ..searching.searcher import path_of
from ..storing.naming import default_id

_DATASETS = {"global_descriptor", "image_size"}


class Photo(NamedTuple):
    row: int
    id: Id
    name: str
    sequence: str
    """Its video, or the folder in its name."""


class Names:
    """Of an index's photos and of `queries`, a folder or a file.

    `root` defaults to the indexed folder, or with queries outside that to the nearest folder that holds both. With
    `separate_roots`, queries outside it are named from their own folder. An id that the user gave is its photo's name.
    """

    def __init__(
        self, index: Index, queries: Path | None = None, root: Path | None = None, separate_roots: bool = False
    ) -> None:
        if root is not None and separate_roots:
            raise ValueError("expected either one root or separate roots, got both")
        with index.catalogue.transaction():
            rows = index.catalogue.rows()
            entries = dict(zip(rows, index.catalogue.entries(rows), strict=True))
        self._folder = index.folder
        files = [
            Path(entry.file) for entry in entries.values() if entry.file and not entry.named and not entry.in_folder
        ]
        home = self._folder
        if home is None and files:
            home = Path(os.path.commonpath([file.parent for file in files]))
        if root is not None:
            self.root: Path | None = _absolute(root)
        elif queries is None and all(map(is_video, files)):
            self.root = home  # Or white space in a folder above a lone video would leave out all its frames.
        elif queries is None or separate_roots or home is None:
            self.root = self._folder
        else:
            self.root = _common_root(home, _absolute(queries))
        self._home = home
        self._prefix = None if self.root is None or home is None else _within(self.root, home)

        self.queries = {} if queries is None else self._name_queries(queries, must_be_below_root=root is not None)
        """Each query's file by its name."""
        self.photos = self._name_photos(entries)
        """In the order of their names, with numbers by value."""
        self.left_out = set(rows).difference(photo.row for photo in self.photos)
        """Rows that have no name of their own."""
        self.query_rows = set[int]()
        """Rows of the indexed photos that are among the queries."""
        if queries is None or home is None:
            return
        paths = {row: path for row, entry in entries.items() if (path := path_of(entry, self._folder))}
        if (inside := _below(home, _absolute(queries))) is not None:
            self.query_rows = {row for row, path in paths.items() if path.is_relative_to(home / inside)}
        elif _below(_absolute(queries), home) is not None:  # They would be paired with themselves.
            indexed = {path.resolve() for path in paths.values()}
            self.queries = {name: file for name, file in self.queries.items() if file.resolve() not in indexed}

    def _name_queries(self, queries: Path, must_be_below_root: bool) -> dict[str, Path]:
        queries = queries.expanduser()
        files = list_photos([queries])
        if is_video(queries) and queries.is_file():
            raise ValueError(f"{queries} is a video, and hloc's queries are photos; `attn-vlad search` takes a video")
        location = _absolute(queries)
        if self.root is not None and (must_be_below_root or _below(self.root, location) is not None):
            prefix = _within(self.root, location)
        else:
            prefix = PurePosixPath("" if queries.is_dir() else queries.name)
        return {str(prefix / file.relative_to(queries).as_posix()): file for file in files}

    def _name_photos(self, entries: dict[int, Entry]) -> list[Photo]:
        """HDF5 takes `x`, `./x` and `/x` for one name. A file keeps it, since hloc can open that."""
        photos: dict[tuple[str, ...], Photo] = {}
        for row, entry in sorted(entries.items(), key=lambda pair: pair[1].named):
            name = self._name(entry)
            parts = tuple(part for part in name.split("/") if part not in ("", "."))
            if parts in photos:
                report_skipped(f"{entry.id!r}: to hloc, its name is that of another photo, {photos[parts].name}")
            elif not parts or _DATASETS.intersection(parts) or "\0" in name:
                report_skipped(f"{entry.id!r}: hloc's files cannot hold this name")
            else:
                sequence = entry.file if entry.time is not None and entry.file else "/".join(parts[:-1])
                photos[parts] = Photo(row, entry.id, name, sequence)
        return sorted(photos.values(), key=lambda photo: _by_value(photo.name))

    def _name(self, entry: Entry) -> str:
        path = path_of(entry, self._folder)
        if entry.named or path is None or self._home is None or self._prefix is None:
            return str(entry.id)
        if path.is_relative_to(self._home):
            return default_id(str(self._prefix / path.relative_to(self._home).as_posix()), entry.time)
        below = None if self.root is None else _below(self.root, path)
        return default_id(str(below or path), entry.time)


def _by_value(name: str) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]


def _absolute(path: Path) -> Path:
    """Links stay as they are."""
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100


def _common_root(home: Path, queries: Path) -> Path:
    if _below(home, queries) is not None:
        return home
    for folder in (queries, *queries.parents):
        if _below(folder, home) is not None:
            return folder
    raise ValueError(f"no folder holds both {home} and {queries}; pass --separate-roots")


def _within(root: Path, path: Path) -> PurePosixPath:
    if (name := _below(root, path)) is None:
        raise ValueError(f"expected a root that holds {path}, got {root}")
    return name


def _below(root: Path, path: Path) -> PurePosixPath | None:
    """The way from `root` down to `path`, if there is one. Its first step may be a link, as images/db often is."""
    for start, end in ((root, path), (root.resolve(), path.resolve())):
        if end.is_relative_to(start):
            return PurePosixPath(end.relative_to(start).as_posix())
    with suppress(OSError):
        for link in sorted(filter(Path.is_symlink, root.iterdir())):
            target = Path(os.path.realpath(link))
            # A link back up would make any folder a root.
            if path.resolve().is_relative_to(target) and not root.resolve().is_relative_to(target):
                return PurePosixPath(link.name) / path.resolve().relative_to(target).as_posix()
    return None
