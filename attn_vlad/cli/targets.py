"""Checking, before any long work, that an output can be written. It may replace only a file of its own kind."""

import mmap
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..extras import require

if TYPE_CHECKING:
    from ..retrieval import Index

# How each kind of plot begins, and how it names its maker.
_PLOTS = {
    ".png": (b"\x89PNG", b"tEXtSoftware\0Matplotlib"),
    ".svg": (b"<?xml", b"<dc:title>Matplotlib"),
    ".pdf": (b"%PDF", b"/Producer (Matplotlib"),
}


def check_report(output: Path | None) -> None:
    if output is not None:
        _check(output, "a report", lambda: _holds(output, b"<!doctype html>", b"<title>attn_vlad search</title>"))


def check_pairs(output: Path, index: "Index") -> None:
    _check(output, "a list of pairs", lambda: _is_pairs(output, index))


def check_plots(*outputs: Path | None) -> None:
    plots = [output for output in outputs if output is not None]
    if len({plot.resolve() for plot in plots}) < len(plots):
        raise ValueError(f"expected a file for each plot, got {plots[0]} twice")
    for plot in plots:
        _check_plot(plot)


def check_export(output: Path) -> None:
    _check_suffix(output, ".onnx", ".h5", ".hdf5")
    if output.suffix.lower() == ".onnx":
        _check(output, "a model that attn_vlad exported", lambda: _holds(output, b"", b"attn_vlad.preprocessing"))
    else:
        _check(output, "a file of global descriptors", lambda: _is_descriptors(output))


def _check_plot(output: Path) -> None:
    _check_suffix(output, *_PLOTS)
    _check(output, "a plot", lambda: _holds(output, *_PLOTS[output.suffix.lower()]))


def _check_suffix(output: Path, *suffixes: str) -> None:
    if output.suffix.lower() not in suffixes:
        raise ValueError(f"expected an output that ends in {' or '.join(suffixes)}, got {output}")


def _check(output: Path, kind: str, is_of_kind: Callable[[], bool]) -> None:
    if output.is_dir():
        raise ValueError(f"cannot write {output}: it is a folder")
    if not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: its folder does not exist")
    if not output.exists() and not output.is_symlink():
        return
    # An empty file, as mktemp leaves, has nothing to lose.
    if not output.is_file() or (output.stat().st_size > 0 and not is_of_kind()):
        raise ValueError(f"will not overwrite {output}, which is not {kind}; choose another name")


def _holds(file: Path, start: bytes, mark: bytes) -> bool:
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content[: len(start)] == start and content.find(mark) >= 0


def _is_pairs(file: Path, index: "Index") -> bool:
    """Whether each of its first lines is a query's name and a photo's."""
    from ..data.images import SUFFIXES
    from ..data.videos import is_video

    def is_photo(name: str) -> bool:
        return Path(name).suffix.lower() in SUFFIXES or is_video(name.rpartition("#t=")[0])

    with file.open(encoding="utf-8", errors="surrogateescape") as opened:
        lines = [line.split() for line in islice(iter(lambda: opened.readline(10_000), ""), 1000)]
    if any(len(names) != 2 for names in lines):
        return False
    others = {name for _, name in lines if not is_photo(name)}
    return not others or not others.difference(str(photo.id) for photo in index)


def _is_descriptors(file: Path) -> bool:
    """Not hloc's local features or matches, nor a network's weights."""
    h5py = require("h5py", "retrieval")

    def find_other(name: str, item: object) -> bool | None:
        is_ours = name.rpartition("/")[2] in ("global_descriptor", "image_size")
        return True if isinstance(item, h5py.Dataset) and not is_ours else None

    if not h5py.is_hdf5(file):
        return False
    with h5py.File(file) as opened:
        return not opened.visititems(find_other)
