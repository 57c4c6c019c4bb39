"""Frames from a video file."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..extras import require
from .images import PhotoError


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
    # One thread: a loader's workers already fill the cores.
    video = cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    try:
        length = length or int(video.get(cv2.CAP_PROP_FRAME_COUNT))
        parts = min(count, length)
        start = int(phase * (length - parts))
        wanted = {start + part if consecutive else int((part + phase) * length / parts) for part in range(parts)}
        frames, decoded = list[np.ndarray](), 0
        while (length <= 0 or len(frames) < len(wanted)) and video.grab():
            if decoded in wanted and (frame := video.retrieve()[1]) is not None:
                frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))
            decoded += 1
        return frames, decoded
    finally:
        video.release()
