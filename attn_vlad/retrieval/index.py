"""The index that users open, fill and search."""

import copy
import operator
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, ValuesView
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from ..data.folders import photos_in
from ..data.images import Photo, PhotoError, frame_to_image, is_file
from ..files import PathLike
from ..models import Model
from ..text import printable, to_json
from .catalogue import Catalogue, Id, from_key, to_key
from .describing.distributed import Team
from .describing.encoder import Encoder, choose_device, chunks, pooling_of
from .searching import faiss_process
from .searching.searcher import Match, Searcher
from .searching.vectors import wants_compression
from .storing import renames, storage, sync
from .storing.listing import status_of
from .storing.naming import Arrival, file_name, is_in_folder
from .storing.writer import SETTLED, Progress, Summary, Writer

Device = str | torch.device | None
# Frames of an iterator that are held at once.
_STREAM_CHUNK = 64
# These hold all their items at once. Any other iterable may refill one buffer, as a camera does.
_CONTAINERS = (list, tuple, set, frozenset, deque, dict, ValuesView, np.ndarray, Tensor)


class Index:
    """A searchable collection of photos in a folder on disk, with all that a query needs. See docs/retrieval.md.

    A photo is a file, a PIL image, a uint8 RGB array [H,W,3] or a uint8 tensor [3,H,W]. Every change is on the disk
    when its call returns.
    """

    def __init__(self, catalogue: Catalogue, device: Device = None, full_precision: bool = False) -> None:
        self.catalogue, self.path = catalogue, catalogue.path.parent
        self._device, self._full_precision = choose_device(device), full_precision
        self._encoder: Encoder | None = None
        self.searcher = Searcher(catalogue, self.encoder)
        self._writer = Writer(catalogue, self.encoder, after_commit=self.searcher.save_compressed)
        self._busy = threading.RLock()

    @classmethod
    def open(cls, path: PathLike, *, device: Device = None, full_precision: bool = False) -> Self:
        """`device` defaults to a GPU if there is one. `full_precision` keeps the backbone out of bfloat16."""
        return cls(storage.open_catalogue(Path(path).expanduser().resolve()), device, full_precision)

    @classmethod
    def create(
        cls,
        path: PathLike,
        model: storage.ModelSource = None,
        *,
        seed: int = 0,
        ignore_exif: bool = False,
        device: Device = None,
        full_precision: bool = False,
    ) -> Self:
        """An empty index at `path`, or the one that is there already.

        `model` is a backbone's name, a saved model's folder or Hub name, or a `Model`; by default DINOv2-S. Unless
        it has a vocabulary, the index fits one to its photos by k-means with `seed`. `ignore_exif` takes all photos and
        queries as they are stored, without turning them upright.
        """
        device = choose_device(device)
        faiss_process.check_installed()  # Now, not after hours of indexing.
        return cls(
            storage.open_or_create(Path(path).expanduser().resolve(), model, seed, ignore_exif), device, full_precision
        )

    @classmethod
    def build(
        cls,
        photos: Photo | Iterable[Photo],
        path: PathLike,
        model: storage.ModelSource = None,
        *,
        progress: Progress | None = None,
        **options: Any,
    ) -> Self:
        """`create`, then `update` from a folder or `add` other photos. Run again, it handles only what changed."""
        if isinstance(photos, str | Path) and not Path(photos).expanduser().is_file():
            sync.check_folder(Path(photos).expanduser())
            index = cls.create(path, model, **options)
            index.update(photos, progress=progress)
        else:
            index = cls.create(path, model, **options)
            index.add(photos, progress=progress)
        return index

    def update(
        self,
        folder: PathLike | None = None,
        *,
        prune: bool = False,
        progress: Progress | None = None,
        team: Team | None = None,
    ) -> Summary:
        """Follow the new, changed, renamed and deleted files of `folder`, by default the one indexed before.

        When most photos are gone at once, as with an unmounted drive, they are kept unless `prune` is set.
        """
        root = self.folder if folder is None else Path(folder).expanduser().resolve()
        if root is None:
            raise ValueError("this index has no folder of photos yet; pass one")
        sync.check_folder(root)
        summary = Summary()
        with self._writing():
            total = sync.plan(self.catalogue, root, summary, prune)
            helpers = team.join(self.encoder(), self.path / storage.NETWORK) if team and total else None
            self._writer.write(sync.pending(self.catalogue, root), total, summary, progress, helpers)
        return summary

    def add(
        self,
        photos: Photo | Iterable[Photo],
        ids: Id | Iterable[Id] | None = None,
        metadata: Any = None,
        *,
        replace: bool = False,
        progress: Progress | None = None,
    ) -> Summary:
        """Add one photo, or several with one id and one item of `metadata` (anything JSON can hold) for each.

        A file's id defaults to its path, and a frame's to the next free integer. An id that is taken is an error
        unless `replace` is set. A file that is added again keeps its id and metadata, unless others are given or
        `replace` is set and its content differs. A list is checked whole before anything is written; any other
        iterable, such as a video's frames, is read and stored part by part.
        """
        summary, done = Summary(), 0
        items, one = _listed_photos(photos, summary.unsupported)
        names = None if ids is None else _listed("ids", [ids] if one else ids, _checked_id)
        extras = None if metadata is None else _listed("metadata", [metadata] if one else metadata, to_json)

        def check_lengths(count: int, is_all: bool) -> None:
            for label, values in (("ids", names), ("metadata", extras)):
                if values is not None and (len(values) < count or (is_all and len(values) > count)):
                    kept = f"; the first {done} are in the index" * bool(done)
                    raise ValueError(f"expected {label} for each of {count} photos, got {len(values)}{kept}")

        def report(count: int, size: int) -> None:
            if progress is not None:
                progress(done + count, len(names or extras or []) or done + size)

        with self._writing():
            for part in [items] if isinstance(items, list) else chunks(items, _STREAM_CHUNK):
                check_lengths(done + len(part), is_all=part is items)
                own_ids, own_extras = (values and values[done : done + len(part)] for values in (names, extras))
                arrivals = self._arrivals(part, own_ids, own_extras, replace)
                renames.follow_before_adding(self.catalogue, self.folder, arrivals, summary)
                self._writer.write(zip(arrivals, part, strict=True), len(part), summary, report)
                done += len(part)
        check_lengths(done, is_all=True)
        if summary.skipped and not summary.added:
            raise PhotoError(printable(summary.skipped[0]))
        return summary

    def remove(self, photos: Id | Path | Match | Iterable[Id | Path | Match]) -> None:
        """Remove photos by id, path or match, all or none. `update` adds a file back if it is still in the folder."""
        listed: list[Any] = list(photos) if isinstance(photos, Iterable) and not is_file(photos) else [photos]
        with self._writing(), self.catalogue.transaction(write=True):
            rows = [self._rows(photo) for photo in listed]
            if [] in rows:
                raise KeyError(f"the index has no photo {listed[rows.index([])]!r}")
            for row in chain.from_iterable(rows):
                self.catalogue.delete("row = ?", row)

    def search(self, query: Photo | Iterable[Photo], k: int = 5, *, rerank: bool | int = True) -> Any:
        """Up to `k` `Match`es for one photo, best first; or a list of such lists for several photos or a folder.

        `rerank` compares the best candidates patch by patch: True, False, or the number of candidates.
        """
        items, one = _listed_photos(query)
        results = []
        with self._busy:
            for answer in self.searcher.answer(items, k, rerank):
                if isinstance(answer, PhotoError):
                    raise answer
                results.append(answer.matches)
        return results[0] if one else results

    def describe(self, photos: Photo | Iterable[Photo]) -> Tensor:
        """The unit descriptor [size] of one photo, or [n, size] of several. A young index's vocabulary may change."""
        items, one = _listed_photos(photos)
        with self._busy:
            encoder, descriptors = self.encoder(), []
            if self.catalogue.setting("fitted_on") == 0:
                raise ValueError("this index has no vocabulary yet; add a photo first")
            for results in encoder.encode(items):
                for result in results:
                    if isinstance(result, PhotoError):
                        raise result
                    descriptors.append(result.descriptor)
        return descriptors[0] if one else torch.stack(descriptors) if descriptors else encoder.describe([])

    @property
    def folder(self) -> Path | None:
        """The indexed folder of photos, if there is one."""
        return storage.photo_folder(self.catalogue)

    @property
    def model(self) -> Model:
        """A copy of the model that describes this index's photos, vocabulary included."""
        model = storage.load_network(self.catalogue)
        if (vocabulary := self.catalogue.vocabulary()) is not None:
            pooling_of(model).load_state_dict(load(vocabulary))
        return model

    def info(self) -> dict[str, Any]:
        with self.catalogue.transaction():
            count, size, fitted_on = (
                len(self),
                self.catalogue.setting("descriptor_size"),
                self.catalogue.setting("fitted_on"),
            )
            final = "final" if (fitted_on or 0) >= SETTLED else "refitted as the index doubles"
            return {
                "photos": count,
                "folder": None if self.folder is None else str(self.folder),
                "model": from_key(self.catalogue.setting("model")),
                "descriptor_size": size,
                "vocabulary": "the model's own" if fitted_on is None else f"from {fitted_on} photos, {final}",
                "search": "compressed" if wants_compression(count, size) else "exact",
                "bytes": sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file()),
                "format_version": self.catalogue.version(),
            }

    def encoder(self) -> Encoder:
        """The loaded model, with the current vocabulary."""
        if self._encoder is None:
            self._encoder = Encoder(storage.load_network(self.catalogue), self._device, self._full_precision)
        self._encoder.use_vocabulary(self.catalogue.vocabulary())
        return self._encoder

    def close(self) -> None:
        self.searcher.forget()
        self.catalogue.sql.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.catalogue.count()

    def __bool__(self) -> bool:
        return True  # Even when empty, like a file.

    def __contains__(self, photo: Id | Path | Match) -> bool:
        return bool(self._rows(photo))

    def __iter__(self) -> Iterator[Match]:
        """Every photo's id, path and metadata, as its match with itself, oldest first."""
        folder, last = self.folder, 0
        while True:
            with self.catalogue.transaction():
                rows = self.catalogue.rows(after=last, limit=1024)
                page = [self.searcher.match(row, 1.0, folder) for row in rows]
            if not rows:
                return
            last = rows[-1]
            yield from page

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._busy, storage.write_lock(self.path):
            storage.upgrade(self.catalogue)
            yield
            self.searcher.save_compressed()
            self.catalogue.release_space()

    def _arrivals(
        self, photos: list[Any], ids: list[Id] | None, metadata: list[str] | None, replace: bool
    ) -> list[Arrival]:
        """Checks everything before anything is written."""
        folder, arrivals = self.folder, {}
        next_id = 1 + (self.catalogue.one("SELECT coalesce(max(id), -1) FROM photos WHERE id < ''"))
        for place, photo in enumerate(photos):
            id, file, status = None if ids is None else ids[place], None, None
            if id is not None and not replace and self.catalogue.row_of(id) is not None:
                raise ValueError(f"the id {id!r} is taken; pass replace=True to replace its photo")
            if is_file(photo):
                file, status = file_name(photo, folder), status_of(photo)
                if id is not None and not is_in_folder(file):
                    file = str(photo.resolve())  # A link such as latest.jpg will lead elsewhere.
            else:
                frame_to_image(photo)
                id = next_id + place if id is None else id
            if (key := file if id is None else id) in arrivals:
                raise ValueError(f"the id {key!r} is given twice")
            arrivals[key] = Arrival(id, file, status, None if metadata is None else metadata[place], replace)
        return list(arrivals.values())

    def _rows(self, photo: Any) -> list[int]:
        """Of the photo with this id, or else of those in this file."""
        id: Any = photo.id if isinstance(photo, Match) else photo
        if not isinstance(id, Path) and (row := self.catalogue.row_of(_checked_id(id))) is not None:
            return [row]
        if not is_file(id):
            return []
        names = [to_key(file_name(Path(id).expanduser(), folder)) for folder in (self.folder, None)]
        return [row for (row,) in self.catalogue.all("SELECT row FROM photos WHERE file IN (?, ?)", *names)]


def _listed_photos(photos: Any, unsupported: Counter[str] | None = None) -> tuple[Iterable[Any], bool]:
    """The photos as a list, or as an iterator if they come one by one, and whether the caller gave a single one."""
    if is_file(photos) and Path(photos).expanduser().is_dir():
        files, passed_over = photos_in(Path(photos).expanduser())
        if unsupported is not None:
            unsupported.update(passed_over)
        return files, False
    is_array = isinstance(photos, np.ndarray | Tensor)
    one = photos.ndim != 4 if is_array else is_file(photos) or not isinstance(photos, Iterable)
    items = (Path(photo).expanduser() if is_file(photo) else photo for photo in ([photos] if one else photos))
    return list(items) if one or isinstance(photos, _CONTAINERS) else map(_copied, items), one


def _copied(photo: Any) -> Any:
    """A deep copy of a tensor would take all of the video that it is a view of."""
    return photo.clone() if isinstance(photo, Tensor) else copy.deepcopy(photo)


def _listed(label: str, values: Any, convert: Callable[[Any], Any]) -> list[Any]:
    """Each value is converted as it comes, since the next may come in the same object."""
    if isinstance(values, str | dict) or not isinstance(values, Iterable):
        raise TypeError(f"expected {label} as a list with one item for each photo, got {type(values).__name__}")
    return [convert(value) for value in values]


def _checked_id(id: Any) -> Id:
    if isinstance(id, str):
        return id
    if not hasattr(id, "__index__") or not -(2**63) <= operator.index(id) < 2**63:
        raise TypeError(f"expected an id as text or a 64-bit integer, got {id!r}")
    return operator.index(id)
