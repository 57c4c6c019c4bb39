"""Image pairs and global descriptors in the formats of hloc (Hierarchical Localization)."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...data.folders import list_photos, report_skipped
from ...data.images import PhotoError
from ...extras import require
from ...files import replacing
from ...layers.inputs import check_count
from ...ops.reference import unit
from ..describing.encoder import CHUNK, chunks
from ..index import Index
from ..searching.searcher import Match
from ..storing.writer import Progress


def write_pairs(
    index: Index, path: Path, k: int, queries: Path | None = None, rerank: bool = True, progress: Progress | None = None
) -> int:
    """Write `query match` lines, best first, for the photos in `queries` or else the index's own. Returns the count.

    As in hloc, a photo is not paired with itself or at a negative score. The format cannot hold a name with white
    space, so such photos are reported and left out.
    """
    check_count("k", k)
    unusable = {photo.id for photo in index if _has_space(str(photo.id))}
    for id in sorted(map(str, unusable)):
        report_skipped(f"{id}: hloc's pairs cannot hold a name with white space")
    files = None if queries is None else list_photos([queries])
    depth, total, count = k + 1 + min(len(unusable), 4 * k), len(index if files is None else files), 0
    results = _own(index, depth, rerank) if queries is None else _others(index, queries, files or [], depth, rerank)
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file,
    ):
        for done, (name, matches) in enumerate(results, 1):
            kept = [] if _has_space(name) else [m for m in matches if m.score >= 0 and m.id not in unusable][:k]
            file.writelines(f"{name} {match.id}\n" for match in kept)
            count += len(kept)
            if progress is not None:
                progress(done, total)
    return count


def write_descriptors(index: Index, path: Path) -> int:
    """An HDF5 file with one group per photo, holding `global_descriptor` and `image_size`. Returns their number."""
    h5py, catalogue = require("h5py", "retrieval"), index.catalogue
    generation, last, count = catalogue.setting("generation"), 0, 0
    with replacing(path) as partial, h5py.File(partial, "w", libver="latest") as file:
        # In short transactions, since a reader holds up the writer.
        while True:
            with catalogue.transaction():
                if catalogue.setting("generation") != generation:
                    raise ValueError("a writer refitted the index's vocabulary during the export; run it again")
                rows = catalogue.rows(after=last, limit=256)
                photos = [(str(catalogue.entry(row).id), catalogue.original_size(row)) for row in rows]
                descriptors = unit(catalogue.descriptors(rows)).half().numpy()
            if not rows:
                return count
            for (name, size), descriptor in zip(photos, descriptors, strict=True):
                group = file.create_group(name.encode("utf-8", "backslashreplace").decode())
                group["global_descriptor"], group["image_size"] = descriptor, np.array(size)
            last, count = rows[-1], count + len(rows)


def _own(index: Index, k: int, rerank: bool) -> Iterator[tuple[str, list[Match]]]:
    """From what the index stores, so no photo is read."""
    catalogue = index.catalogue
    for ids in chunks(sorted((photo.id for photo in index), key=str), CHUNK):
        with index.searcher.reading():
            rows = {id: row for id in ids if (row := catalogue.row_of(id)) is not None}
            packed = [catalogue.patches(row) for row in rows.values()]
            ranked = index.searcher.rank(catalogue.descriptors(list(rows.values())), packed, k, rerank)
        for id, matches in zip(rows, ranked, strict=True):
            yield str(id), [match for match in matches if match.id != id]


def _others(index: Index, root: Path, files: list[Path], k: int, rerank: bool) -> Iterator[tuple[str, list[Match]]]:
    """Queries inside the indexed folder are named from there, as hloc names all images from one root."""
    folder, resolved = index.folder, root.resolve()
    base = (
        folder
        if folder is not None and resolved.is_relative_to(folder)
        else resolved
        if root.is_dir()
        else resolved.parent
    )
    for file, answer in zip(files, index.searcher.answer(files, k, rerank), strict=True):
        location = resolved / file.relative_to(root)
        name = location.relative_to(base).as_posix()
        if isinstance(answer, PhotoError):
            report_skipped(answer)
        elif _has_space(name):
            report_skipped(f"{file}: hloc's pairs cannot hold a name with white space")
        else:
            yield name, [match for match in answer.matches if match.path != location]


def _has_space(name: str) -> bool:
    return len(name.split()) != 1 or name != name.strip()
