"""Which id and metadata a photo has. An id that the user gave stays; any other is the name of the photo's file."""

from pathlib import Path
from typing import NamedTuple

from ..catalogue import Catalogue, Entry, Id, Known, Status

type Place = tuple[Id | None, str | None, float | None]


class Arrival(NamedTuple):
    """A photo on its way into the catalogue."""

    id: Id | None
    """None for a file to which the user gave none."""
    file: str | None = None
    status: Status | None = None
    metadata: str | None = None
    replaces: bool = False
    """Whether other content in the same file is another photo, rather than an edit."""
    time: float | None = None
    """For a frame of a video."""
    fps: float | None = None
    digest: bytes | None = None
    """With `fps`: of a video that the index reads as a whole."""

    @property
    def place(self) -> Place:
        """What tells it from the others that come with it."""
        return self.id, self.file, self.time


def file_name(file: Path, folder: Path | None) -> str:
    """The path below `folder`, or else the absolute one. A link that leads out of the folder keeps its own name."""
    real = file.parent.resolve() / file.name
    for path in (real, file.absolute()):
        if folder is not None and path.is_relative_to(folder) and ".." not in path.parts:
            return path.relative_to(folder).as_posix()
    return str(real)


def is_in_folder(name: str | None) -> bool:
    return name is not None and not Path(name).is_absolute()


def default_id(file: str, time: float | None) -> str:
    """A frame is named as a browser would address it."""
    return file if time is None else f"{file}#t={time:.3f}"


def is_known(catalogue: Catalogue, arrival: Arrival) -> bool:
    if arrival.id is not None:
        return catalogue.row_of(arrival.id) is not None
    return arrival.file is not None and bool(catalogue.read_at(arrival.file, arrival.time))


def make_room(catalogue: Catalogue, arrival: Arrival, digest: bytes | None) -> Entry:
    """Delete what `arrival` takes the place of, and return its entry. `digest` is None unless its file was read."""
    id, file = arrival.id, arrival.file
    at_file: list[Known] = [] if file is None or digest is None else catalogue.read_at(file, arrival.time)
    if id is None:
        id = next((p.id for p in at_file if p.named and (p.in_folder or p.digest == digest)), None)
    replaced = ([] if id is None else catalogue.with_id(id)) + [photo for photo in at_file if not photo.named]
    metadata = arrival.metadata
    for photo in replaced:
        is_same = digest is not None and photo.digest == digest
        is_edited = photo in at_file and not arrival.replaces
        if metadata is None and (is_same or is_edited):
            metadata = photo.metadata
        catalogue.delete(photo.row)
    for photo in at_file:
        if photo.digest != digest:
            catalogue.detach(photo.row)
    if id is not None:
        return Entry(id, True, file, is_in_folder(file), metadata, arrival.time)
    assert file is not None
    return Entry(_free_id(catalogue, file, arrival.time), False, file, is_in_folder(file), metadata, arrival.time)


def set_file(catalogue: Catalogue, row: int, file: str | None) -> None:
    """Call `rename` before the transaction ends."""
    catalogue.set_file(row, file, None if file is None else is_in_folder(file))


def rename(catalogue: Catalogue, row: int, file: str) -> None:
    """Name a photo after `file`, unless the user named it."""
    (entry,) = catalogue.entries([row])
    if not entry.named:
        catalogue.set_id(row, _free_id(catalogue, file, entry.time))


def _free_id(catalogue: Catalogue, file: str, time: float | None) -> str:
    """The user may have given the file's name to another photo."""
    id = default_id(file, time)
    while catalogue.row_of(id) is not None:
        id = f"./{id}"
    return id
