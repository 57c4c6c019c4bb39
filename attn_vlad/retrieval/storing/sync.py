"""Comparing a catalogue with its folder of photos."""

import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...data.folders import no_photos, report_unsupported, walk_photos
from ...data.videos import DEFAULT_FPS
from ..catalogue import Catalogue
from ..catalogue.listing import Listing
from ..catalogue.videos import VideoRows
from . import renames, storage
from .listing import digest_of, scan
from .naming import Arrival
from .summary import Summary
from .work import Video, Work

# Fewer files than this that vanish together were more likely deleted than unmounted.
_MANY = 20


def check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}")
    unsupported = Counter[str]()
    files = walk_photos(folder, lambda *_: None, lambda suffix: unsupported.update([suffix]), videos=True)
    if next(files, None) is None:
        raise no_photos(folder, unsupported)


def plan(catalogue: Catalogue, folder: Path, summary: Summary, prune: bool, fps: float | None) -> Work:
    """Follow renamed files, drop deleted ones, and return what is new or changed.

    `fps` is for all of the folder's videos, and is remembered for those that come later.
    """
    rate_of_new = fps or catalogue.setting("fps")
    if rate_of_new is None and next(walk_photos(folder, lambda *_: None), None) is None:
        if catalogue.has_stills_in_folder():
            raise no_photos(folder, Counter())
        rate_of_new = DEFAULT_FPS  # A folder of nothing but videos was given for their sake.
    listing = scan(
        catalogue,
        folder,
        on_error=lambda name, error: summary.skip(f"{folder / name}: {error.strerror}"),
        on_unsupported=lambda suffix: summary.unsupported.update([suffix]),
    )
    report_unsupported(summary.unsupported)
    previous = storage.photo_folder(catalogue)
    if previous is not None and previous != folder:
        _check_move(listing, previous, folder, prune)
    with catalogue.transaction(write=True):
        storage.record_folder(catalogue, folder)
        catalogue.set(fps=rate_of_new)
    if previous not in (None, folder):
        renames.follow(listing, folder, summary)  # `adopt` needs the names in the new folder.
    renames.adopt(listing, folder)
    renames.follow(listing, folder, summary)
    _drop_missing(listing, folder, summary, prune, has_moved=previous != folder)

    def photos() -> Iterator[tuple[Arrival, Path]]:
        for id, name, metadata, status in listing.pending():
            yield Arrival(id, name, status, metadata), folder / name

    videos = [
        Video(catalogue, Arrival(None, name, status), folder / name, rate)
        for name, status in listing.videos()
        if (rate := fps or VideoRows(catalogue, name).rate() or rate_of_new)
    ]
    return Work(photos, listing.find_pending(), videos)


def _drop_missing(listing: Listing, folder: Path, summary: Summary, prune: bool, has_moved: bool) -> None:
    catalogue = listing.catalogue
    with catalogue.transaction(write=True):
        missing = listing.count_missing()
        if missing and not prune and (has_moved or catalogue.setting("holding") or _looks_unmounted(listing, folder)):
            summary.missing = missing
            logging.getLogger("attn_vlad").warning(
                "kept %d photos whose files are gone, in case a drive is not mounted; prune to drop them", missing
            )
        else:
            summary.removed += listing.delete_missing()
        catalogue.set(holding=summary.missing > 0)


def _check_move(listing: Listing, previous: Path, folder: Path, prune: bool) -> None:
    """Refuse a new folder unless it is the indexed one, moved or copied."""
    if not _holds_the_same_photos(listing, folder):
        raise ValueError(
            f"this index is of {previous}, and {folder} holds other photos; index a folder that holds both, "
            "or build a new index elsewhere"
        )
    lacking = listing.count_lacking()
    if lacking and previous.is_dir() and not prune:
        raise ValueError(f"this index is of {previous}, and {folder} lacks {lacking} of its photos; prune to drop them")


def _holds_the_same_photos(listing: Listing, folder: Path) -> bool:
    """Whether half of a sample of the indexed files are in `folder`, under any name."""
    sample = listing.catalogue.examples(50)
    present = sum(
        any(digest_of(folder, other) == digest for other in listing.of_size(size, name))
        for name, size, digest in sample
    )
    return 2 * present >= len(sample)


def _looks_unmounted(listing: Listing, folder: Path) -> bool:
    known, missing = listing.count_files()
    if missing == known or missing > max(_MANY, known / 2):
        return True
    # A mount point stays behind as an empty folder.
    is_empty: dict[Path, bool] = {}
    count = 0
    for name, photos in listing.missing_files():
        if (parent := (folder / name).parent) not in is_empty:
            nearest = next(above for above in (parent, *parent.parents) if above.is_dir())
            is_empty[parent] = not any(nearest.iterdir())
        if is_empty[parent]:
            count += photos
    return count > _MANY
