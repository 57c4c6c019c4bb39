"""Following photos to the files that now hold them."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path

from ..catalogue import Catalogue, Known, Status
from ..catalogue.listing import Listing
from ..catalogue.moves import File, Moves
from . import naming
from .listing import digest_of, locate, scan, status_of
from .naming import Arrival
from .summary import Summary

# What a photo shares with the file that it goes to, if several have its content; the surest sign first.
_SIGNS = [("key", "modified", "inode"), ("modified", "inode"), ("key",), ("modified",), ("digest",)]
_MANY_FILES = 1000


def follow(listing: Listing, folder: Path | None, summary: Summary) -> None:
    """Recognise by content the files that were renamed, swapped, or copied without their dates."""
    catalogue, moves = listing.catalogue, Moves(listing)
    if (count := moves.count_suspects()) > _MANY_FILES:
        logging.getLogger("attn_vlad").warning("reading %d files that may have been renamed or copied", count)
    moves.read_suspects(partial(digest_of, folder))
    with catalogue.transaction():
        for olds, news in moves.alike():
            for old, new in _pair_up(moves, olds, news):
                moves.add(old, new)
    # Renames may form a ring, so they take effect together.
    with catalogue.transaction(write=True):
        moved, removed = moves.settle()
        for row, file in moves.renamed():
            naming.set_file(catalogue, row, file)
        # An overwritten photo counts as missing: it may yet turn up in a file that this listing lacks.
        for row, _ in moves.overwritten():
            naming.set_file(catalogue, row, None)
        for row, file in chain(moves.renamed(), moves.overwritten()):
            naming.rename(catalogue, row, file)
        moves.finish()
    summary.moved += moved
    summary.removed += removed


def adopt(listing: Listing, folder: Path) -> None:
    """Photos that were added before the index followed their folder become the folder's."""
    for page in listing.outside():
        names = {path: _name_in_folder(listing, folder, Path(path), status) for path, status in page}
        with listing.catalogue.transaction(write=True):
            for path, name in names.items():
                if name is not None:
                    _merge_files(listing.catalogue, path, name)
                    listing.discard(path)


def follow_before_adding(catalogue: Catalogue, folder: Path | None, arrivals: list[Arrival], summary: Summary) -> None:
    """Without this, a renamed file that is added again would take the metadata of its name's last owner."""
    files = [arrival for arrival in arrivals if arrival.status is not None]
    with catalogue.transaction():
        has_doubts = any(_may_be_renamed(catalogue, folder, arrival) for arrival in files)
    if has_doubts:
        follow(scan(catalogue, folder, arriving=[str(arrival.file) for arrival in files]), folder, summary)


def _may_be_renamed(catalogue: Catalogue, folder: Path | None, arrival: Arrival) -> bool:
    assert arrival.file is not None
    assert arrival.status is not None
    # A new id for a file that is written again and again, as by a camera, needs no search of all files.
    if catalogue.has_changed(arrival.file, arrival.status, even_if_named=arrival.id is None):
        return True
    for name, changed in catalogue.others_like(arrival.file, arrival.status):
        now = status_of(locate(folder, name))
        if now is None or now.changed != changed:
            return True
    return False


def _pair_up(moves: Moves, olds: list[File], news: list[File]) -> Iterator[tuple[File, File]]:
    """Each unmatched file that had one content, with a file that has it now."""
    for sign in _SIGNS:
        if not olds:
            return
        shared, free, unpaired = attrgetter(*sign), defaultdict(list), []
        for new in sorted(news, reverse=True):
            free[shared(new)].append(new)
        for old in olds:
            candidates = free[shared(old)]
            if candidates and not _is_backup(moves, old, candidates[-1]):
                yield old, candidates.pop()
            else:
                unpaired.append(old)
        olds, news = unpaired, [new for candidates in free.values() for new in candidates]


def _is_backup(moves: Moves, old: File, new: File) -> bool:
    """Whether `new` is a copy that was made before `old` was edited in place."""
    if moves.is_indexed(new) or (inode := moves.inode_if_edited(old)) is None:
        return False
    if old.inode and old.inode in (inode, new.inode):
        return old.inode == inode
    return new.modified != old.modified  # A rename keeps the date.


def _name_in_folder(listing: Listing, folder: Path, path: Path, status: Status) -> str | None:
    """The name under which the folder lists the file at the absolute `path`, if it does."""
    if path.is_relative_to(folder) and (name := path.relative_to(folder).as_posix()) in listing:
        return name
    return next((name for name in listing.like(status) if (folder / name).resolve() == path.resolve()), None)


def _merge_files(catalogue: Catalogue, path: str, name: str) -> None:
    """Bring the photos at an absolute `path` under its `name` in the folder, without losing an id or metadata."""
    by_time = defaultdict(list)
    for photo in catalogue.read_from(name) + catalogue.read_from(path):
        by_time[photo.time].append(photo)
    for photos in by_time.values():
        _merge(catalogue, photos, name)


def _merge(catalogue: Catalogue, photos: list[Known], name: str) -> None:
    current = [photo for photo in photos if photo.digest == photos[0].digest]
    kept = [photo for photo in current if photo.is_precious] or current[:1]
    for photo in photos:
        if photo in kept:
            if len(kept) > 1:
                catalogue.fix_id(photo.row)
            naming.set_file(catalogue, photo.row, name)
        elif photo.is_precious:
            catalogue.detach(photo.row)
        else:
            catalogue.delete(photo.row)
    naming.rename(catalogue, kept[0].row, name)
