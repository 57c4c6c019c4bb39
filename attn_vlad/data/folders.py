"""Finding the photos in a folder."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ..files import PathLike
from ..text import printable
from .images import SUFFIXES
from .videos import VIDEO_SUFFIXES

# Thumbnail caches of NAS systems, archive litter, and Windows' bin. Names that start with a dot are hidden too.
_HIDDEN = {"@eaDir", "__MACOSX", "$RECYCLE.BIN"}
# Cameras' RAW files, and other formats of photos. Those that are not among `SUFFIXES` are counted when passed over.
_OTHER_PHOTOS = frozenset([
    ".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef", ".mos",
    ".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f",
    ".jxl", ".jp2", ".j2k", ".jpf", ".jpx", ".jxr", ".wdp", ".mpo", ".insp", ".psd", ".psb", ".xcf", ".exr", ".hdr",
    ".tga", ".pcx", ".qoi", ".pbm", ".pnm", ".pfm", ".dcm", ".fits",
])  # fmt: skip


def report_skipped(reason: object) -> None:
    logging.getLogger("attn_vlad").warning("skipped %s", printable(reason))


def describe_unsupported(counts: Counter[str]) -> str:
    """From the number of files with each suffix."""
    kinds = ", ".join(f"{count} {suffix}" for suffix, count in counts.most_common())
    return f"photos in formats that cannot be read ({kinds}); convert them to JPEG or TIFF"


def report_unsupported(counts: Counter[str]) -> None:
    if counts:
        logging.getLogger("attn_vlad").warning("passed over %s", describe_unsupported(counts))


def is_listed(name: str, videos: bool = False) -> bool:
    """Whether `walk_photos` gives a file that has this path below its root."""
    return Path(name).suffix.lower() in _suffixes(videos) and not any(map(is_hidden, name.split("/")))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _HIDDEN


def _suffixes(videos: bool) -> frozenset[str]:
    return SUFFIXES | VIDEO_SUFFIXES if videos else SUFFIXES


def _report(name: str, error: OSError) -> None:
    report_skipped(f"{error.filename}: {error.strerror}")


def walk_photos(
    root: Path,
    on_error: Callable[[str, OSError], None] = _report,
    on_unsupported: Callable[[str], None] = lambda _: None,
    videos: bool = False,
) -> Iterator[tuple[str, os.DirEntry]]:
    """Each photo's POSIX path below `root`, and its entry. Links are followed, and each folder is read once.

    `on_unsupported` is given the suffix of each photo in a format that cannot be read. With `videos`, those count as
    photos.
    """
    wanted = _suffixes(videos)
    # Folders are told apart by their real paths, since on network drives inode numbers may be 0, or repeat.
    # A link to a folder above `root` would bring in all that lies beside it.
    seen = set(root.resolve().parents)
    # Real folders go first, so that a photo is named by its own folder and not by a link to it.
    real, linked = [""], list[str]()
    while real or linked:
        prefix = real.pop() if real else linked.pop()
        try:
            if (location := Path(os.path.realpath(root / prefix))) in seen:
                continue
            seen.add(location)
            with os.scandir(root / prefix) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            on_error(prefix, error)
            continue
        for entry in entries:
            if is_hidden(entry.name):
                continue
            suffix = os.path.splitext(entry.name)[1].lower()  # noqa: PTH122
            try:
                if entry.is_dir():
                    waiting = linked if entry.is_symlink() else real
                    waiting.append(f"{prefix}{entry.name}/")
                else:
                    if entry.is_symlink():
                        entry.stat()  # Raises for a link whose target is gone, perhaps with its drive.
                    if suffix in wanted and entry.is_file():
                        yield prefix + entry.name, entry
                if suffix in _OTHER_PHOTOS and suffix not in SUFFIXES and entry.is_file():
                    on_unsupported(suffix)
            except OSError as error:
                on_error(prefix + entry.name, error)


def list_photos(sources: Iterable[PathLike], videos: bool = False) -> list[Path]:
    """The files among `sources`, and the photos below the folders among them, in sorted order.

    Args:
        sources: files and folders. Links are followed, and hidden files are passed over.
        videos: list the videos in the folders too.

    Examples:
        >>> from pathlib import Path
        >>> for name in ("b.jpg", "a.png", "notes.txt"):
        ...     Path(name).touch()
        >>> [path.name for path in av.list_photos(["."])]
        ['a.png', 'b.jpg']
    """
    paths = []
    for source in (Path(source).expanduser() for source in sources):
        if not source.exists():
            raise FileNotFoundError(f"there is no file or folder {source}")
        paths += photos_in(source, videos)[0] if source.is_dir() else [source]
    return paths


def photos_in(folder: Path, videos: bool = False) -> tuple[list[Path], Counter[str]]:
    """The photos in sorted order, and for each suffix how many were passed over."""
    unsupported = Counter[str]()
    found = walk_photos(folder, on_unsupported=lambda suffix: unsupported.update([suffix]), videos=videos)
    names = sorted(name for name, _ in found)
    if not names:
        raise no_photos(folder, unsupported)
    report_unsupported(unsupported)
    return [folder / name for name in names], unsupported


def no_photos(folder: Path, unsupported: Counter[str]) -> FileNotFoundError:
    if unsupported:
        return FileNotFoundError(f"{folder} holds only {describe_unsupported(unsupported)}")
    return FileNotFoundError(f"there are no photos in {folder}; if it is on a drive, is that mounted?")
