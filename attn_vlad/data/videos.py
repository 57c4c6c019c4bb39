"""Frames from a video file."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..extras import require
from ..files import PathLike
from .images import PhotoError

VIDEO_SUFFIXES = frozenset([".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"])
DEFAULT_FPS = 1.0
# Milliseconds. A smaller step back in time is a frame out of order, and a larger one a new recording.
_CLOCK_RESET = 1000


@dataclass(frozen=True, eq=False)
class VideoFrame:
    pixels: np.ndarray = field(repr=False)
    """uint8 RGB [H,W,3], upright."""
    path: Path
    time: float
    """Seconds from the start, to the millisecond."""


def is_video(file: PathLike) -> bool:
    """By its name."""
    return os.path.splitext(file)[1].lower() in VIDEO_SUFFIXES  # noqa: PTH122


def check_fps(fps: float | None) -> None:
    if fps is not None and not 0 < fps <= 1000:
        raise ValueError(f"expected fps above 0 and at most 1000, got {fps}")


def silence_decoder() -> None:
    """Keep FFmpeg's and OpenCV's own words on a broken file off the terminal. Call it before OpenCV loads."""
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # FFmpeg's AV_LOG_QUIET.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "ERROR")


def video_frames(path: PathLike, fps: float = DEFAULT_FPS) -> Iterator[VideoFrame]:
    """The first frame of each 1/`fps` seconds, by the video's own clock, as it is decoded. None is repeated.

    Args:
        path: a video file.
        fps: the most frames for each second of video.

    Yields:
        Frames with upright uint8 RGB `pixels` [H,W,3], their `path`, and their `time` in seconds.

    Examples:
        ```python
        for frame in av.video_frames("walk.mp4", fps=2):
            descriptor = model(av.read_photo(frame.pixels, model.preprocessing))
        ```
    """
    check_fps(fps)
    cv2, path, last_part = require("cv2", "retrieval"), Path(path).expanduser(), -1
    if not path.is_file():
        raise PhotoError(f"{path}: there is no such file")
    with _opened(cv2, path, torch.get_num_threads()) as video:
        for milliseconds in map(round, _grab_all(cv2, video)):
            # Half a millisecond makes up for the rounding.
            part = math.floor((milliseconds + 0.5) * float(fps) / 1000)
            if part > last_part and (frame := video.retrieve()[1]) is not None:
                last_part = part
                yield VideoFrame(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB), path, milliseconds / 1000)
    if last_part < 0:
        raise PhotoError(f"{path}: no frame of it can be decoded")


def _grab_all(cv2: Any, video: Any) -> Iterator[float]:
    """Grabs each frame, and gives its time in milliseconds. That runs on where joined recordings start theirs anew."""
    rate = video.get(cv2.CAP_PROP_FPS)
    step = 1000 / rate if rate > 0 else 0
    time, offset = -step, 0.0
    while video.grab():
        stamp = video.get(cv2.CAP_PROP_POS_MSEC)
        if stamp == 0:  # Also what OpenCV gives for a frame without a time.
            time += step
        else:
            if stamp + offset < time - _CLOCK_RESET:
                offset = time + step - stamp
            time = stamp + offset
        yield time


def count_frames(path: Path, fps: float) -> int:
    """About how many `video_frames` gives, by the file's header."""
    cv2 = require("cv2", "retrieval")
    with suppress(PhotoError), _opened(cv2, path) as video:
        length, own_rate = video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)
        if length > 0 and own_rate > 0:
            return math.ceil(length * min(1, fps / own_rate))
    return 0


def frame_near(path: Path, time: float) -> np.ndarray:
    """uint8 RGB [H,W,3], for a preview: in some formats seeking misses by a few frames."""
    cv2 = require("cv2", "retrieval")
    with _opened(cv2, path) as video:
        video.set(cv2.CAP_PROP_POS_MSEC, 1000 * time)
        frame = video.read()[1]
    if frame is None:
        raise PhotoError(f"{path}: it has no frame at {time} s")
    return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)


def read_frames(path: Path, count: int, phase: float = 0.5, consecutive: bool = False) -> Tensor:
    """uint8 RGB frames [T,3,H,W], one from each of `count` equal parts of the video, at `phase` within the part.

    With `consecutive` they are one run, at `phase` within the video. A shorter video gives all its frames.
    """
    frames, decoded = _decode(path, count, phase, consecutive, None)
    if len(frames) < min(count, decoded):
        frames, _ = _decode(path, count, phase, consecutive, decoded)  # Its header overstates the length.
    if not frames:
        raise PhotoError(f"{path}: no frame of it can be decoded")
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


def _decode(
    path: Path, count: int, phase: float, consecutive: bool, length: int | None
) -> tuple[list[np.ndarray], int]:
    """The wanted frames, and how many were passed on the way. Seeking is not exact, so it reads in order."""
    cv2 = require("cv2", "train")
    with _opened(cv2, path) as video:  # One thread: a loader's workers already fill the cores.
        length = length or int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        parts = min(count, length)
        if consecutive:
            start = int(phase * (length - parts))
            wanted = set(range(start, start + parts))
        else:
            wanted = {int((part + phase) * length / parts) for part in range(parts)}
        frames, decoded = list[np.ndarray](), 0
        while (length <= 0 or len(frames) < len(wanted)) and video.grab():
            if decoded in wanted and (frame := video.retrieve()[1]) is not None:
                frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            decoded += 1
        return frames, decoded


@contextmanager
def _opened(cv2: Any, path: Path, threads: int = 1) -> Iterator[Any]:
    name = str(path.absolute())
    # As text, a name that is not valid Unicode crashes OpenCV.
    is_text = name.encode(errors="replace").decode() == name
    video = cv2.VideoCapture(name if is_text else os.fsencode(name), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    try:
        video.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # Not every release of OpenCV turns a phone's video by default.
        yield video
    finally:
        video.release()
