"""Following photos to the files that now hold them. `follow` and `adopt` read the table of `listing.scan`."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from ..catalogue import Catalogue, from_key, to_key
from . import listing, naming
from .listing import UNCHANGED
from .naming import IS_PRECIOUS, Arrival
from .writer import Summary

# What a photo shares with the file that it goes to, if several have its content; the surest sign first.
_SIGNS = [("name", "modified", "inode"), ("modified", "inode"), ("name",), ("modified",), ("digest",)]
_MANY_FILES = 1000


class _File(NamedTuple):
    """As it was indexed, or as it is now."""

    name: bytes
    digest: bytes
    modified: int
    inode: int | None


def follow(catalogue: Catalogue, folder: Path | None, summary: Summary) -> None:
    """Recognise by content the files that were renamed, swapped, or copied without their dates."""
    _complete_statuses(catalogue)
    # Photos in one file move together, and those that have lost theirs each alone.
    catalogue.temporary(
        "unmatched AS SELECT row, coalesce(file, row) AS file, digest, bytes, modified, inode FROM photos "
        f"WHERE digest IS NOT NULL AND NOT EXISTS (SELECT 1 FROM found WHERE {UNCHANGED})",
        "digest, file",
    )
    _read_suspects(catalogue, folder)
    catalogue.temporary("moves (row INTEGER PRIMARY KEY, file BLOB, digest BLOB)")
    with catalogue.transaction():
        for (digest,) in catalogue.sql.execute("SELECT DISTINCT digest FROM contents"):
            for old, new in _pair_up(catalogue, digest):
                query = "INSERT INTO moves SELECT row, ?, digest FROM unmatched WHERE digest = ? AND file = ?"
                catalogue.one(query, new.name, digest, old.name)
    # Renames may form a ring, so they take effect together.
    with catalogue.transaction(write=True):
        _apply_moves(catalogue, summary)


def adopt(catalogue: Catalogue, folder: Path) -> None:
    """Photos that were added before the index followed their folder become the folder's."""
    catalogue.temporary("outside AS SELECT file, bytes, changed FROM found WHERE NOT in_folder")
    for page in catalogue.pages("outside"):
        names = {key: _name_in_folder(catalogue, folder, key, size, changed) for key, size, changed in page}
        with catalogue.transaction(write=True):
            for key, name in names.items():
                if name is not None:
                    _merge(catalogue, from_key(key), name)
                    catalogue.one("DELETE FROM found WHERE file = ?", key)


def follow_before_adding(catalogue: Catalogue, folder: Path | None, arrivals: list[Arrival], summary: Summary) -> None:
    """Without this, a renamed file that is added again would take the metadata of its name's last owner."""
    if any(_may_be_renamed(catalogue, folder, arrival) for arrival in arrivals):
        listing.scan(catalogue, folder, given=[arrival.file for arrival in arrivals if arrival.file is not None])
        follow(catalogue, folder, summary)


def _may_be_renamed(catalogue: Catalogue, folder: Path | None, arrival: Arrival) -> bool:
    if (status := arrival.status) is None:
        return False
    # A new id for a file that is written again and again, as by a camera, needs no search of all files.
    has_changed = (
        "SELECT 1 FROM photos WHERE file = ? AND (bytes, modified, changed) IS NOT (?, ?, ?) AND (? OR NOT named)"
    )
    if catalogue.one(has_changed, to_key(arrival.file), *status[:3], arrival.id is None):
        return True
    alike = (
        "SELECT file, changed FROM photos WHERE modified = ? AND bytes = ? AND inode IN (?, 0) AND file != ? LIMIT 8"
    )
    for key, changed in catalogue.all(alike, status.modified, status.bytes, status.inode, to_key(arrival.file)):
        now = listing.status_of(listing.locate(folder, from_key(key)))
        if now is None or now.changed != changed:
            return True
    return False


def _complete_statuses(catalogue: Catalogue) -> None:
    """Version 1 stored sizes and dates only. Where those identify a file, it need not be read again."""
    same = "FROM found WHERE (found.file, found.bytes, found.modified) = (photos.file, photos.bytes, photos.modified)"
    with catalogue.transaction(write=True):
        catalogue.one(
            f"UPDATE photos SET (changed, inode) = (SELECT changed, inode {same}) "
            f"WHERE changed IS NULL AND EXISTS (SELECT 1 {same}) AND NOT EXISTS (SELECT 1 FROM photos AS other "
            "WHERE other.modified = photos.modified AND other.bytes = photos.bytes AND other.file != photos.file)"
        )


def _read_suspects(catalogue: Catalogue, folder: Path | None) -> None:
    """Fill `contents` with the new and changed files that hold an unmatched photo."""
    catalogue.temporary(
        "suspects AS SELECT file, modified, inode FROM found WHERE bytes IN (SELECT bytes FROM unmatched) "
        f"AND (file IN (SELECT file FROM unmatched) OR NOT EXISTS (SELECT 1 FROM photos WHERE {UNCHANGED}))"
    )
    catalogue.temporary("contents (file BLOB PRIMARY KEY, digest BLOB, modified INTEGER, inode INTEGER)", "digest")
    if (count := catalogue.one("SELECT count(*) FROM suspects")) > _MANY_FILES:
        logging.getLogger("attn_vlad").warning("reading %d files that may have been renamed or copied", count)
    insert = "INSERT INTO contents SELECT ?1, ?2, ?3, ?4 WHERE EXISTS (SELECT 1 FROM unmatched WHERE digest = ?2)"
    for page in catalogue.pages("suspects"):
        files = [(key, listing.digest_of(folder, key), modified, inode) for key, modified, inode in page]
        with catalogue.transaction():
            catalogue.sql.executemany(insert, files)


def _pair_up(catalogue: Catalogue, digest: bytes) -> Iterator[tuple[_File, _File]]:
    """Each unmatched file that had this content, with one that has it now."""
    query = "SELECT file, digest, modified, inode FROM {} WHERE digest = ? GROUP BY file ORDER BY file"
    olds, news = (list(map(_File._make, catalogue.all(query.format(t), digest))) for t in ("unmatched", "contents"))
    for sign in _SIGNS:
        if not olds:
            return
        shared, free, unpaired = attrgetter(*sign), defaultdict(list), []
        for new in sorted(news, reverse=True):
            free[shared(new)].append(new)
        for old in olds:
            candidates = free[shared(old)]
            if candidates and not _is_backup(catalogue, old, candidates[-1]):
                yield old, candidates.pop()
            else:
                unpaired.append(old)
        olds, news = unpaired, [new for candidates in free.values() for new in candidates]


def _is_backup(catalogue: Catalogue, old: _File, new: _File) -> bool:
    """Whether `new` is a copy that was made before `old` was edited in place."""
    if catalogue.one("SELECT 1 FROM photos WHERE file = ?", new.name):
        return False
    edited = "SELECT inode FROM found WHERE file = ?1 AND NOT EXISTS (SELECT 1 FROM contents WHERE file = ?1)"
    if (inode := catalogue.one(edited, old.name)) is None:
        return False
    if old.inode and old.inode in (inode, new.inode):
        return old.inode == inode
    return new.modified != old.modified  # A rename keeps the date.


def _apply_moves(catalogue: Catalogue, summary: Summary) -> None:
    stays = "photos.row NOT IN (SELECT row FROM moves)"
    # A plain backup that is moved over its identical original leaves that photo as it is.
    catalogue.one(
        f"DELETE FROM moves WHERE (SELECT NOT {IS_PRECIOUS} FROM photos WHERE row = moves.row) AND EXISTS "
        f"(SELECT 1 FROM photos WHERE file = moves.file AND digest = moves.digest AND {IS_PRECIOUS} AND {stays})"
    )
    catalogue.temporary(
        "overwritten AS SELECT DISTINCT photos.row, file FROM moves JOIN photos USING (file) "
        f"WHERE {stays} AND photos.row IN (SELECT row FROM unmatched)"
    )
    summary.removed += catalogue.delete(f"row IN (SELECT row FROM overwritten) AND NOT {IS_PRECIOUS}")
    catalogue.temporary(
        "renamed AS SELECT row, moves.file FROM moves JOIN photos USING (row) WHERE moves.file IS NOT photos.file"
    )
    summary.moved += catalogue.one(
        "SELECT count(*) FROM moves JOIN found USING (file) JOIN photos USING (row) "
        "WHERE (found.file, found.modified) IS NOT (photos.file, photos.modified)"
    )
    # An overwritten photo counts as missing: it may yet turn up in a file that this listing lacks.
    for row, key in catalogue.sql.execute("SELECT * FROM renamed UNION ALL SELECT row, NULL FROM overwritten"):
        naming.set_file(catalogue, row, from_key(key))
    for row, key in catalogue.sql.execute("SELECT * FROM renamed UNION ALL SELECT * FROM overwritten"):
        naming.rename(catalogue, row, from_key(key))
    catalogue.one(
        "UPDATE photos SET (modified, changed, inode) = (SELECT modified, changed, inode FROM found "
        "WHERE found.file = photos.file) WHERE row IN (SELECT row FROM moves)"
    )


def _name_in_folder(catalogue: Catalogue, folder: Path, key: bytes, size: int, changed: int) -> str | None:
    """The name under which the folder lists the file at the absolute path `key`, if it does."""
    path = Path(from_key(key))
    if path.is_relative_to(folder):
        name = path.relative_to(folder).as_posix()
        if catalogue.one("SELECT 1 FROM found WHERE file = ?", to_key(name)):
            return name
    alike = catalogue.all(
        "SELECT file FROM found WHERE bytes = ? AND changed = ? AND in_folder LIMIT 64", size, changed
    )
    linked = (name for (other,) in alike if (folder / (name := from_key(other))).resolve() == path.resolve())
    return next(linked, None)


def _merge(catalogue: Catalogue, path: str, name: str) -> None:
    """Bring the photos at an absolute `path` under its `name` in the folder, without losing an id or metadata."""
    photos = naming.known(catalogue, "file", name) + naming.known(catalogue, "file", path)
    if not photos:
        return
    current = [photo for photo in photos if photo.digest == photos[0].digest]
    kept = [photo for photo in current if photo.is_precious] or current[:1]
    for photo in photos:
        if photo in kept:
            catalogue.one("UPDATE photos SET named = named OR ? WHERE row = ?", len(kept) > 1, photo.row)
            naming.set_file(catalogue, photo.row, name)
        elif photo.is_precious:
            naming.detach(catalogue, photo.row)
        else:
            catalogue.delete("row = ?", photo.row)
    naming.rename(catalogue, kept[0].row, name)
