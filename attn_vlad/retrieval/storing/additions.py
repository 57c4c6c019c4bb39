"""From what a caller gives `Index.add` to the work for the writer."""

from pathlib import Path

from ...data.images import frame_to_image
from ...data.videos import DEFAULT_FPS, is_video
from ..catalogue import Catalogue, Id, Status
from ..catalogue.videos import VideoRows
from ..describing.encoded import Encoded, Input
from ..describing.loading import origin_of
from . import renames, storage
from .naming import Arrival, file_name, is_in_folder
from .summary import Summary
from .work import Video, Work


def plan(
    catalogue: Catalogue,
    photos: list[Input],
    ids: list[Id] | None,
    metadata: list[str] | None,
    replace: bool,
    fps: float | None,
    summary: Summary,
) -> Work:
    """Checks everything before anything is written."""
    folder, arrivals = storage.photo_folder(catalogue), {}
    with catalogue.transaction():
        next_number = catalogue.next_number()
        for place, photo in enumerate(photos):
            id = None if ids is None else ids[place]
            if id is not None and not replace and catalogue.row_of(id) is not None:
                raise ValueError(f"the id {id!r} is taken; pass replace=True to replace its photo")
            arrival = _arrival(photo, id, next_number + place, folder)
            key = arrival.file if arrival.id is None else arrival.id
            if key in arrivals:
                raise ValueError(f"the id {key!r} is given twice")
            arrivals[key] = arrival._replace(metadata=None if metadata is None else metadata[place], replaces=replace)
    renames.follow_before_adding(catalogue, folder, list(arrivals.values()), summary)
    stills, videos = [], []
    for arrival, photo in zip(arrivals.values(), photos, strict=True):
        if isinstance(photo, Path) and is_video(photo):
            rate = fps or VideoRows(catalogue, str(arrival.file)).rate() or catalogue.setting("fps") or DEFAULT_FPS
            videos.append(Video(catalogue, arrival, photo, rate))
        else:
            stills.append((arrival, photo))
    return Work(lambda: stills, len(stills), videos)


def _arrival(photo: Input, id: Id | None, number: int, folder: Path | None) -> Arrival:
    """`number` is the id of a frame that is given none."""
    origin = origin_of(photo)
    if origin is None:
        if not isinstance(photo, Encoded):
            frame_to_image(photo)
        return Arrival(number if id is None else id)
    if origin.time is not None:
        return Arrival(number if id is None else id, str(origin.file.resolve()), time=origin.time)
    if id is not None and is_video(origin.file):
        raise ValueError(f"{origin.file} is a video, whose frames are named by their times; give it no id")
    file = file_name(origin.file, folder)
    if id is not None and not is_in_folder(file):
        file = str(origin.file.resolve())  # A link such as latest.jpg will lead elsewhere.
    return Arrival(id, file, None if origin.status is None else Status.of(origin.status))
