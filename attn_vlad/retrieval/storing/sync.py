"""Comparing a catalogue with its folder of photos."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...data.folders import no_photos, report_unsupported, walk_photos
from ..catalogue import Catalogue, Status, from_key, to_key
from . import listing, renames, storage
from .listing import UNCHANGED, digest_of
from .naming import Arrival
from .writer import Summary

# Fewer photos than this that vanish together were more likely deleted than unmounted.
_MANY = 20
_MISSING = (
    "in_folder AND (file IS NULL OR file NOT IN (SELECT file FROM found) "
    "AND file NOT IN (SELECT file FROM unreachable))"
)


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}")
    unsupported = Counter[str]()
    if next(walk_photos(folder, lambda *_: None, lambda suffix: unsupported.update([suffix])), None) is None:
        raise no_photos(folder, unsupported)


def plan(catalogue: Catalogue, folder: Path, summary: Summary, prune: bool) -> int:
    """Follow renamed files, drop deleted ones, and return how many photos `pending` will give."""
    _scan(catalogue, folder, summary)
    previous = storage.photo_folder(catalogue)
    if previous is not None and previous != folder:
        _check_move(catalogue, previous, folder, prune)
    with catalogue.transaction(write=True):
        storage.record_folder(catalogue, folder)
    if previous not in (None, folder):
        renames.follow(catalogue, folder, summary)  # `adopt` needs the names in the new folder.
    renames.adopt(catalogue, folder)
    renames.follow(catalogue, folder, summary)
    with catalogue.transaction(write=True):
        missing = catalogue.one(f"SELECT count(*) FROM photos WHERE {_MISSING}")
        doubtful = previous != folder or catalogue.setting("holding")
        if missing and not prune and (doubtful or _looks_unmounted(catalogue, folder, missing)):
            summary.missing = missing
            logging.getLogger("attn_vlad").warning(
                "kept %d photos whose files are gone, in case a drive is not mounted; prune to drop them", missing
            )
        else:
            summary.removed += catalogue.delete(_MISSING)
        catalogue.set(holding=summary.missing > 0)
    # Shuffled, so that the first photos are a fair sample for the vocabulary.
    catalogue.temporary(
        "todo AS SELECT CASE WHEN named THEN id END, found.file, metadata, found.bytes, found.modified, found.changed, "
        "found.inode FROM found LEFT JOIN photos USING (file) "
        f"WHERE found.in_folder AND (photos.row IS NULL OR ({UNCHANGED}) IS NOT 1) ORDER BY shuffled, found.file"
    )
    return catalogue.one("SELECT count(*) FROM todo")


def pending(catalogue: Catalogue, folder: Path) -> Iterator[tuple[Arrival, Path]]:
    """The new and changed photos that `plan` found."""
    for page in catalogue.pages("todo"):
        for id, key, metadata, *status in page:
            yield Arrival(from_key(id), name := from_key(key), Status(*status), metadata), folder / name


def _scan(catalogue: Catalogue, folder: Path, summary: Summary) -> None:
    catalogue.temporary("unreachable (file BLOB PRIMARY KEY)")

    def keep_entries_below(name: str, error: OSError) -> None:
        summary.skip(f"{folder / name}: {error.strerror}")
        catalogue.one(
            "INSERT OR IGNORE INTO unreachable SELECT file FROM photos "
            "WHERE in_folder AND (file = ?1 OR file >= ?2 AND file < CAST(?2 || x'ff' AS BLOB))",
            to_key(name),
            to_key(f"{name.rstrip('/')}/".lstrip("/")),
        )

    listing.scan(catalogue, folder, keep_entries_below, lambda suffix: summary.unsupported.update([suffix]))
    report_unsupported(summary.unsupported)


def _check_move(catalogue: Catalogue, previous: Path, folder: Path, prune: bool) -> None:
    """Refuse a new folder unless it is the indexed one, moved or copied."""
    if not _holds_the_same_photos(catalogue, folder):
        raise ValueError(
            f"this index is of {previous}, and {folder} holds other photos; index a folder that holds both, "
            "or build a new index elsewhere"
        )
    lacking = catalogue.one("SELECT count(*) FROM photos WHERE in_folder AND bytes NOT IN (SELECT bytes FROM found)")
    if lacking and previous.is_dir() and not prune:
        raise ValueError(f"this index is of {previous}, and {folder} lacks {lacking} of its photos; prune to drop them")


def _holds_the_same_photos(catalogue: Catalogue, folder: Path) -> bool:
    """Whether half of a sample of the indexed photos are in `folder`, under any name."""
    alike = "SELECT file FROM found WHERE bytes = ? AND in_folder ORDER BY file != ? LIMIT 8"
    with catalogue.transaction():
        sample = catalogue.sql.execute("SELECT file, bytes, digest FROM photos WHERE in_folder LIMIT 50").fetchall()
        candidates = [(digest, catalogue.sql.execute(alike, (size, key)).fetchall()) for key, size, digest in sample]
    present = sum(any(digest_of(folder, key) == digest for (key,) in keys) for digest, keys in candidates)
    return 2 * present >= len(sample)


def _looks_unmounted(catalogue: Catalogue, folder: Path, missing: int) -> bool:
    known = catalogue.one("SELECT count(*) FROM photos WHERE in_folder")
    if missing == known or missing > max(_MANY, known / 2):
        return True
    # A mount point stays behind as an empty folder.
    is_empty: dict[Path, bool] = {}
    count = 0
    for (key,) in catalogue.sql.execute(f"SELECT file FROM photos WHERE {_MISSING} AND file IS NOT NULL"):
        if (parent := (folder / from_key(key)).parent) not in is_empty:
            nearest = next(above for above in (parent, *parent.parents) if above.is_dir())
            is_empty[parent] = not any(nearest.iterdir())
        count += is_empty[parent]
    return count > _MANY
