"""Image pairs and global descriptors in the formats of hloc (Hierarchical Localization)."""

from collections import defaultdict
from collections.abc import Iterator, Set
from itertools import chain
from pathlib import Path

import numpy as np
from torch import Tensor

from ...data.folders import report_skipped
from ...data.images import PhotoError
from ...extras import require
from ...files import replacing
from ...layers.inputs import check_count
from ...ops.reference import unit
from ..describing.loading import CHUNK, chunks
from ..index import Index
from ..searching.searcher import Filters, Match
from ..storing.summary import Progress, Tally
from .hloc_names import Names, Photo

_DESCRIPTORS_AT_ONCE = 256

type Described = tuple[str, tuple[int, int], Tensor]
"""A name, a width and a height, and a descriptor."""


def write_pairs(
    index: Index,
    path: Path,
    k: int,
    names: Names | None = None,
    rerank: bool = True,
    progress: Progress | None = None,
    min_gap: int = 1,
    min_score: float | None = None,
) -> int:
    """Write `query match` lines, best first, for the queries of `names` or else the index's own. Returns the count.

    The index's own are paired only if they are `min_gap` places apart, or in different folders or videos. Queries are
    paired only with photos that are no queries. The format cannot hold a name with white space, so such photos are
    reported and left out.
    """
    check_count("k", k)
    check_count("min_gap", min_gap)
    names = names or Names(index)
    if names.queries and min_gap > 1:
        raise ValueError("a gap is between the index's own photos, so --min-gap does not go with --queries")
    photos = [photo for photo in names.photos if _is_writable(photo.name)]
    unusable = names.left_out | {photo.row for photo in names.photos if _has_space(photo.name)}
    if names.queries and not names.query_rows >= {photo.row for photo in names.photos}:
        files = {name: file for name, file in names.queries.items() if _is_writable(name)}
        filters = Filters(rows=unusable | names.query_rows, min_score=min_score)
        results, total = _of_queries(index, files, k, rerank, filters), len(files)
    else:  # Queries that are all of the index can only be meant to be paired among themselves.
        filters = Filters(rows=unusable, min_score=min_score)
        results, total = _of_photos(index, photos, k, rerank, filters, min_gap), len(photos)
    name_of, tally, count = {photo.id: photo.name for photo in photos}, Tally(progress, total), 0
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as file,
    ):
        for name, matches in results:
            # A writer may have added photos since they were named.
            lines = [f"{name} {name_of[match.id]}\n" for match in matches if match.id in name_of]
            file.writelines(lines)
            count += len(lines)
            tally.advance(1)
    return count


def write_descriptors(index: Index, path: Path, names: Names | None = None) -> int:
    """An HDF5 file with `global_descriptor` and `image_size` for each photo and query. Returns their number."""
    h5py, generation, count = require("h5py", "retrieval"), index.catalogue.setting("generation"), 0
    names = names or Names(index)
    taken = {photo.name.removeprefix("./") for photo in names.photos if photo.row not in names.query_rows}
    if shared := taken.intersection(names.queries):
        raise ValueError(f"a query and an indexed photo would both be named {min(shared)}; pass a --root above both")
    indexed = {photo.name for photo in names.photos}
    queries = {name: file for name, file in names.queries.items() if name not in indexed}
    with replacing(path) as partial, h5py.File(partial, "w", libver="latest") as file:
        for name, size, descriptor in chain(_stored(index, names.photos), _described(index, queries)):
            group = file.require_group(name.encode("utf-8", "backslashreplace").decode())
            group["global_descriptor"] = unit(descriptor[None])[0].half().numpy()
            group["image_size"] = np.array(size)
            count += 1
        if index.catalogue.setting("generation") != generation:
            raise ValueError("a writer refitted the index's vocabulary during the export; run it again")
    return count


def _stored(index: Index, photos: list[Photo]) -> Iterator[Described]:
    # In short transactions, since a reader holds up the writer.
    for chunk in chunks(photos, _DESCRIPTORS_AT_ONCE):
        with index.catalogue.transaction():
            present = _still_there(index, chunk)
            stored = index.searcher.stored([photo.row for photo in present], with_patches=False)
        for photo, encoded in zip(present, stored, strict=True):
            yield photo.name, encoded.original_size, encoded.descriptor


def _described(index: Index, files: dict[str, Path]) -> Iterator[Described]:
    if not files:
        return
    if index.catalogue.setting("fitted_on") == 0:
        raise ValueError("this index has no vocabulary yet; add a photo first")
    results = chain.from_iterable(index.encoder().encode(files.values(), keep_patches=False))
    for name, result in zip(files, results, strict=True):
        if isinstance(result, PhotoError):
            report_skipped(result)
        else:
            yield name, result.original_size, result.descriptor


def _of_photos(
    index: Index, photos: list[Photo], k: int, rerank: bool, filters: Filters, min_gap: int
) -> Iterator[tuple[str, list[Match]]]:
    """From what the index stores, so no photo is read."""
    searcher, sequences, places = index.searcher, defaultdict[str, list[int]](list), {}
    for photo in photos:
        places[photo.row] = len(sequences[photo.sequence])
        sequences[photo.sequence].append(photo.row)

    def excluded(photo: Photo) -> Set[int]:
        place = places[photo.row]
        return {*filters.rows, *sequences[photo.sequence][max(0, place - min_gap + 1) : place + min_gap]}

    shortlist = searcher.shortlist(k, rerank)
    # Queries that come together read their shared candidates once, but re-ranking many would hold up a writer.
    for chunk in chunks(photos, CHUNK if shortlist else _DESCRIPTORS_AT_ONCE):
        with searcher.reading():
            present = _still_there(index, chunk)
            queries = searcher.stored([photo.row for photo in present], with_patches=shortlist > 0)
            ranked = searcher.rank(queries, k, shortlist, list(map(excluded, present)), filters.min_score)
        yield from zip((photo.name for photo in present), ranked, strict=True)


def _of_queries(
    index: Index, files: dict[str, Path], k: int, rerank: bool, filters: Filters
) -> Iterator[tuple[str, list[Match]]]:
    for name, answer in zip(files, index.searcher.answer(files.values(), k, rerank, filters), strict=True):
        if isinstance(answer, PhotoError):
            report_skipped(answer)
        else:
            yield name, answer.matches


def _still_there(index: Index, photos: list[Photo]) -> list[Photo]:
    rows = set(index.catalogue.existing(photo.row for photo in photos))
    return [photo for photo in photos if photo.row in rows]


def _is_writable(name: str) -> bool:
    """Reports a name that is not."""
    if _has_space(name):
        report_skipped(f"{name}: hloc's pairs cannot hold a name with white space")
        return False
    return True


def _has_space(name: str) -> bool:
    return len(name.split()) != 1 or name != name.strip()
