"""Which id and metadata a photo has. An id that the user gave stays; any other is the name of the photo's file."""

from pathlib import Path
from typing import NamedTuple

from ..catalogue import Catalogue, Entry, Id, Status, from_key, to_key

# Whether a photo has anything that describing its file would not bring back.
IS_PRECIOUS = "(named OR coalesce(metadata, 'null') != 'null')"


class Arrival(NamedTuple):
    """A photo on its way into the catalogue."""

    id: Id | None
    """None for a file to which the user gave none."""
    file: str | None = None
    status: Status | None = None
    metadata: str | None = None
    replaces: bool = False
    """Whether other content in the same file is another photo, rather than an edit."""


class Known(NamedTuple):
    """A photo in the catalogue."""

    row: int
    id: Id
    named: bool
    file: str | None
    in_folder: bool
    digest: bytes | None
    metadata: str | None
    is_precious: bool


def file_name(file: Path, folder: Path | None) -> str:
    """The path below `folder`, or else the absolute one. A link that leads out of the folder keeps its own name."""
    real = file.parent.resolve() / file.name
    for path in (real, file.absolute()):
        if folder is not None and path.is_relative_to(folder) and ".." not in path.parts:
            return path.relative_to(folder).as_posix()
    return str(real)


def is_in_folder(name: str | None) -> bool:
    return name is not None and not Path(name).is_absolute()


def known(catalogue: Catalogue, column: str, value: Id | None) -> list[Known]:
    """The photos with this id or file, newest first."""
    columns = f"row, id, named, file, in_folder, digest, metadata, {IS_PRECIOUS}"
    query = f"SELECT {columns} FROM photos WHERE {column} = ? ORDER BY row DESC"
    photos = map(Known._make, catalogue.all(query, to_key(value)))
    return [photo._replace(id=from_key(photo.id), file=from_key(photo.file)) for photo in photos]


def make_room(catalogue: Catalogue, arrival: Arrival, digest: bytes | None) -> tuple[Entry, bool]:
    """Delete what `arrival` takes the place of. Returns its entry, and whether the user gave the id."""
    id, at_file = arrival.id, known(catalogue, "file", arrival.file)
    if id is None:
        id = next((p.id for p in at_file if p.named and (p.in_folder or p.digest == digest)), None)
    replaced = known(catalogue, "id", id) + [photo for photo in at_file if not photo.named]
    metadata = arrival.metadata
    for photo in replaced:
        is_same = digest is not None and photo.digest == digest
        is_edited = photo in at_file and not arrival.replaces
        if metadata is None and (is_same or is_edited):
            metadata = photo.metadata
        catalogue.delete("row = ?", photo.row)
    for photo in at_file:
        if photo.digest != digest:
            detach(catalogue, photo.row)
    if id is not None:
        return Entry(id, arrival.file, is_in_folder(arrival.file), metadata), True
    assert arrival.file is not None
    return Entry(_free_id(catalogue, arrival.file), arrival.file, is_in_folder(arrival.file), metadata), False


def detach(catalogue: Catalogue, row: int) -> None:
    """Keep a photo whose file now holds another, like a frame from memory."""
    catalogue.one("UPDATE photos SET file = NULL, in_folder = 0, named = 1 WHERE row = ?", row)


def set_file(catalogue: Catalogue, row: int, file: str | None) -> None:
    """Call `rename` before the transaction ends. Until then a fraction holds the id, so that two photos can swap."""
    catalogue.one(
        "UPDATE photos SET file = ?, in_folder = coalesce(?, in_folder), "
        "id = CASE WHEN named THEN id ELSE row + 0.5 END WHERE row = ?",
        to_key(file),
        None if file is None else is_in_folder(file),
        row,
    )


def rename(catalogue: Catalogue, row: int, file: str) -> None:
    """Name a photo after `file`, unless the user named it."""
    catalogue.one("UPDATE photos SET id = ? WHERE row = ? AND NOT named", to_key(_free_id(catalogue, file)), row)


def _free_id(catalogue: Catalogue, file: str) -> str:
    """The user may have given the file's name to another photo."""
    while catalogue.row_of(file) is not None:
        file = f"./{file}"
    return file
