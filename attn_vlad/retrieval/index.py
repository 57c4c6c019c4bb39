"""The index that users open, fill and search."""

import operator
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load
from torch import Tensor

from ..data.images import PhotoError, is_file
from ..data.videos import DEFAULT_FPS, check_fps, is_video, video_frames
from ..files import PathLike
from ..models import Model
from ..text import printable, to_json
from .arguments import checked_fps, checked_id, listed, listed_photos, one_or_more
from .catalogue import Catalogue, Id, from_key
from .describing.distributed import Team
from .describing.encoded import Encoded, Input
from .describing.encoder import Encoder, choose_device, pooling_of
from .describing.loading import chunks
from .searching import faiss_process
from .searching.searcher import Filters, Match, Searcher
from .searching.vectors import wants_compression
from .storing import additions, storage, sync
from .storing.naming import file_name
from .storing.summary import Progress, Summary, Tally
from .storing.vocabulary import SETTLED
from .storing.writer import Writer

type Device = str | torch.device | None
type Photos = Input | Iterable[Input]
type Reference = Id | Path | Match
"""An indexed photo."""
# Frames of an iterator that are held at once.
_STREAM_CHUNK = 64


class Index:
    """A searchable collection of photos, in a folder on disk. Get one from `build`, `create` or `open`.

    A photo is a file, a PIL image, a uint8 RGB array [H,W,3], a uint8 tensor [3,H,W], one of `video_frames`, or the
    result of `encode`. Every change is on the disk when its call returns.

    Examples:
        >>> from skimage import data
        >>> with av.Index.create("my_index") as index:
        ...     summary = index.add([data.chelsea(), data.coffee()], ids=["cat", "cup"])
        ...     matches = index.search(data.coffee()[50:, 50:], k=1)
        >>> matches[0].id
        'cup'
    """

    def __init__(self, catalogue: Catalogue, device: Device = None, full_precision: bool = False) -> None:
        self.catalogue, self.path = catalogue, catalogue.path.parent
        self._device, self._full_precision = choose_device(device), full_precision
        self._encoder: Encoder | None = None
        self._loaded_vocabulary: tuple[int, bytes | None] | None = None
        self.searcher = Searcher(catalogue, self.encoder, self._device)
        self._writer = Writer(catalogue, self.encoder, after_commit=self.searcher.save_compressed)
        self._busy = threading.RLock()

    @classmethod
    def open(cls, path: PathLike, *, device: Device = None, full_precision: bool = False) -> Self:
        """The index that is at `path`.

        Args:
            path: the index's folder.
            device: where the model runs. By default a GPU if there is one.
            full_precision: keep the backbone in float32, where it would otherwise run in bfloat16.
        """
        return cls(storage.open_catalogue(Path(path).expanduser().resolve()), device, full_precision)

    @classmethod
    def create(
        cls,
        path: PathLike,
        model: storage.ModelSource = None,
        *,
        seed: int = 0,
        ignore_exif: bool = False,
        fit_vocabulary: bool = False,
        patches: bool = True,
        device: Device = None,
        full_precision: bool = False,
    ) -> Self:
        """An empty index at `path`, or the one that is there already.

        Args:
            path: the index's folder.
            model: a backbone's name, a saved model's folder or Hub name, or a `Model`. By default DINOv2-S.
            seed: for k-means, if the index fits a vocabulary to its photos. It does so for a model without one.
            ignore_exif: take all photos and queries as they are stored, without turning them upright.
            fit_vocabulary: fit a vocabulary even if the model has one.
            patches: store each photo's patches. Without them the index is smaller, and ranks by descriptors alone.
            device: as for `open`.
            full_precision: as for `open`.
        """
        device = choose_device(device)
        faiss_process.check_installed()  # Now, not after hours of indexing.
        choices = storage.Choices(operator.index(seed), ignore_exif, fit_vocabulary, patches)
        return cls(storage.open_or_create(Path(path).expanduser().resolve(), model, choices), device, full_precision)

    @classmethod
    def build(
        cls,
        photos: Photos,
        path: PathLike,
        model: storage.ModelSource = None,
        *,
        fps: float | None = None,
        progress: Progress | None = None,
        **options: Any,
    ) -> Self:
        """An index of `photos` at `path`. Run again, it handles only what changed.

        It calls `create` with `model` and `options`, and then `update` for a folder or `add` for other photos.
        """
        check_fps(fps)
        if isinstance(photos, str | Path) and not Path(photos).expanduser().is_file():
            sync.check_folder(Path(photos).expanduser())
            index = cls.create(path, model, **options)
            index.update(photos, fps=fps, progress=progress)
        else:
            index = cls.create(path, model, **options)
            index.add(photos, fps=fps, progress=progress)
        return index

    def update(
        self,
        folder: PathLike | None = None,
        *,
        prune: bool = False,
        fps: float | None = None,
        progress: Progress | None = None,
        team: Team | None = None,
    ) -> Summary:
        """Follow the new, changed, renamed and deleted files of `folder`, by default the one indexed before.

        When most photos are gone at once, as with an unmounted drive, they are kept unless `prune` is set. Videos
        beside photos are passed over until `fps` is given once.
        """
        fps = checked_fps(fps)
        root = self.folder if folder is None else Path(folder).expanduser().resolve()
        if root is None:
            raise ValueError("this index has no folder of photos yet; pass one")
        sync.check_folder(root)
        summary = Summary()
        with self._writing():
            work = sync.plan(self.catalogue, root, summary, prune, fps)
            helpers = team.join(self.encoder(), self.path / storage.NETWORK) if team and work.total else None
            self._writer.write(work, summary, Tally(progress, work.total), helpers)
        return summary

    def add(
        self,
        photos: Photos,
        ids: Id | Iterable[Id] | None = None,
        metadata: Any = None,
        *,
        replace: bool = False,
        fps: float | None = None,
        progress: Progress | None = None,
    ) -> Summary:
        """Add one photo, or several with one id and one item of `metadata` (anything JSON can hold) for each.

        A file's id defaults to its path, and a frame's to the next free integer. An id that is taken is an error
        unless `replace` is set. A file that is added again keeps its id and metadata, unless others are given or
        `replace` is set and its content differs. A list is checked whole before anything is written; any other
        iterable, such as a camera's frames, is read and stored part by part. A video gives `fps` frames a second, by
        default one, which share its metadata.
        """
        fps = checked_fps(fps)
        summary, tally, done = Summary(), Tally(progress), 0
        items, is_single = listed_photos(photos, summary.unsupported, videos=fps is not None)
        all_ids = listed("ids", ids, checked_id, is_single)
        all_metadata = listed("metadata", metadata, to_json, is_single)

        def check_lengths(count: int, is_all: bool) -> None:
            for label, values in (("ids", all_ids), ("metadata", all_metadata)):
                if values is not None and (len(values) < count or (is_all and len(values) > count)):
                    kept = f"; the first {done} are in the index" if done else ""
                    raise ValueError(f"expected {label} for each of {count} photos, got {len(values)}{kept}")

        with self._writing():
            for part in [items] if isinstance(items, list) else chunks(items, _STREAM_CHUNK):
                check_lengths(done + len(part), is_all=part is items)
                places = slice(done, done + len(part))
                part_ids = None if all_ids is None else all_ids[places]
                part_metadata = None if all_metadata is None else all_metadata[places]
                photos = list(map(self._checked, part))
                work = additions.plan(self.catalogue, photos, part_ids, part_metadata, replace, fps, summary)
                tally.total = max(len(all_ids or all_metadata or []), tally.done + work.total)
                self._writer.write(work, summary, tally)
                done += len(part)
        check_lengths(done, is_all=True)
        if summary.skipped and not summary.added:
            raise PhotoError(printable(summary.skipped[0]))
        return summary

    def remove(self, photos: Reference | Iterable[Reference]) -> None:
        """Remove photos by id, path or match, all or none. `update` adds a file back if it is still in the folder."""
        photos = one_or_more(photos)
        with self._writing(), self.catalogue.transaction(write=True):
            rows = [self._rows(photo) for photo in photos]
            if [] in rows:
                raise KeyError(f"the index has no photo {photos[rows.index([])]!r}")
            self.catalogue.mark_videos_incomplete(chain.from_iterable(rows))
            for row in chain.from_iterable(rows):
                self.catalogue.delete(row)

    def search(
        self,
        query: Input | Match | Iterable[Input | Match],
        k: int = 5,
        *,
        rerank: bool | int = True,
        skip_last: int = 0,
        exclude: Reference | Iterable[Reference] | None = None,
        min_score: float | None = None,
        fps: float = DEFAULT_FPS,
    ) -> Any:
        """Up to `k` matches for one photo, best first; or a list of such lists for several, a folder or a video.

        Args:
            query: one or more photos. A `Match` stands for its indexed photo.
            k: the most matches for each query.
            rerank: compare the best candidates patch by patch: True, False, or the number of candidates.
            skip_last: leave out so many of the photos that were added last.
            exclude: leave out these ids, paths or matches.
            min_score: leave out matches that score less.
            fps: the frames to take from each second of a video.
        """
        items, is_single = self._queries(query, fps)
        results = []
        with self._busy:
            excluded = [] if exclude is None else one_or_more(exclude)
            filters = Filters(skip_last, {row for photo in excluded for row in self._rows(photo)}, min_score)
            for answer in self.searcher.answer(items, k, rerank, filters):
                if isinstance(answer, PhotoError):
                    raise answer
                results.append(answer.matches)
        return results[0] if is_single else results

    def encode(self, photos: Photos, *, fps: float = DEFAULT_FPS) -> Any:
        """One photo, or a list of several, as the backbone saw it. `search` and `add` take that in its place."""
        items, is_single = self._queries(photos, fps)
        with self._busy:
            encoded = self._encode(items, keep_features=self.encoder().fits_vocabulary, keep_patches=True)
            results = [replace(photo, network=self._network) for photo in encoded]
        return results[0] if is_single else results

    def describe(self, photos: Photos, *, fps: float = DEFAULT_FPS) -> Tensor:
        """The unit descriptor [size] of one photo, or [n, size] of several. A young index's vocabulary may change."""
        items, is_single = self._queries(photos, fps)
        with self._busy:
            if self.catalogue.setting("fitted_on") == 0:
                raise ValueError("this index has no vocabulary yet; add a photo first")
            descriptors = [photo.descriptor for photo in self._encode(items, keep_features=False, keep_patches=False)]
        if not descriptors:
            return self.encoder().describe([])
        return descriptors[0] if is_single else torch.stack(descriptors)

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
        """What `attn-vlad info` prints: the number of photos, the model, the size on disk and more."""
        with self.catalogue.transaction():
            count, size = len(self), self.catalogue.setting("descriptor_size")
            fitted_on = self.catalogue.setting("fitted_on")
            if fitted_on is None:
                vocabulary = "the model's own"
            elif fitted_on >= SETTLED:
                vocabulary = f"from {fitted_on} photos, final"
            else:
                vocabulary = f"from {fitted_on} photos, refitted as the index doubles"
            return {
                "photos": count,
                "folder": None if self.folder is None else str(self.folder),
                "model": from_key(self.catalogue.setting("model")),
                "descriptor_size": size,
                "vocabulary": vocabulary,
                "patches": self.catalogue.keeps_patches(),
                "search": "compressed" if wants_compression(count, size) else "exact",
                "bytes": sum(file.stat().st_size for file in self.path.rglob("*") if file.is_file()),
                "format_version": self.catalogue.version(),
            }

    def encoder(self) -> Encoder:
        """The loaded model, with the current vocabulary."""
        if self._encoder is None:
            self._encoder = Encoder(storage.load_network(self.catalogue), self._device, self._full_precision)
        with self.catalogue.transaction():
            generation = self.catalogue.setting("generation")
            # The encoder's own also differs after a fit that was not committed.
            if (generation, self._encoder.vocabulary_hash) != self._loaded_vocabulary:
                self._encoder.use_vocabulary(self.catalogue.vocabulary())
                self._loaded_vocabulary = generation, self._encoder.vocabulary_hash
        return self._encoder

    def close(self) -> None:
        """Close the index's files, as the end of a `with` block does."""
        self.searcher.forget()
        self.catalogue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return self.catalogue.count()

    def __bool__(self) -> bool:
        return True  # Even when empty, like a file.

    def __contains__(self, photo: Reference) -> bool:
        return bool(self._rows(photo))

    def __iter__(self) -> Iterator[Match]:
        """Every photo's id, path and metadata, as its match with itself, oldest first."""
        folder, last_row = self.folder, 0
        while True:
            with self.catalogue.transaction():
                rows = self.catalogue.rows(after=last_row, limit=1024)
                page = self.searcher.matches([(row, 1.0) for row in rows], folder)
            if not rows:
                return
            last_row = rows[-1]
            yield from page

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._busy, storage.write_lock(self.path):
            storage.upgrade(self.catalogue)
            yield
            self.searcher.save_compressed()
            self.catalogue.release_space()

    @cached_property
    def _network(self) -> str:
        return storage.network_identity(self.catalogue)

    def _checked(self, photo: Any) -> Any:
        if isinstance(photo, Encoded) and photo.network != self._network:
            raise ValueError(
                f"this photo was encoded by another model than that of {self.path}; encode it with this index"
            )
        return photo

    def _queries(self, photos: Any, fps: float | None) -> tuple[Iterable[Any], bool]:
        """The photos, and whether the caller gave a single one."""
        if is_file(photos) and is_video(photos) and not Path(photos).expanduser().is_dir():
            return video_frames(photos, DEFAULT_FPS if fps is None else fps), False
        items, is_single = listed_photos(photos)
        return map(self._checked, items), is_single

    def _encode(self, photos: Iterable[Input], keep_features: bool, keep_patches: bool) -> Iterator[Encoded]:
        for result in chain.from_iterable(self.encoder().encode(photos, keep_features, keep_patches)):
            if isinstance(result, PhotoError):
                raise result
            yield result

    def _rows(self, photo: Any) -> list[int]:
        """Of the photo with this id, or else of those in this file."""
        id: Any = photo.id if isinstance(photo, Match) else photo
        if not isinstance(id, Path) and (row := self.catalogue.row_of(checked_id(id))) is not None:
            return [row]
        if not is_file(id):
            return []
        path = Path(id).expanduser()
        names = {file_name(path, self.folder), file_name(path, None)}
        return [row for name in names for row in self.catalogue.rows_in(name)]
