"""UCF101, by its official lists."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import torch

from .label_files import bad_line, read_lines
from .labelled import Labelled, report_found, report_left_out
from .layouts import walk_files


def ucf101_splits(root: Path, split: int = 1) -> tuple[Labelled, Labelled]:
    """The official training and test lists of `split`, for the classes whose videos are somewhere below `root`."""
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    files = list(walk_files(root))
    videos = {_key(file): file for file in files if file.suffix.lower() == ".avi"}
    present = {folder for folder, _ in videos}
    # The test lists have no labels, and the folders' order is not that of classInd.txt.
    listed_classes = _read_classes(_find("classInd.txt", files, root))
    classes = [name for name in listed_classes if name.lower() in present]
    if len(classes) < 2:
        raise FileNotFoundError(
            f"expected at least two of UCF101's classes below {root}, as in Archery/v_Archery_g01_c01.avi, "
            f"got {len(classes)}"
        )
    report_left_out("classes without videos", [name for name in listed_classes if name not in classes])
    numbers = {name.lower(): number for number, name in enumerate(classes)}
    results, unlisted = [], dict(videos)
    for purpose, name in (("training", f"trainlist0{split}.txt"), ("validation", f"testlist0{split}.txt")):
        listed = [path for path in _read_videos(_find(name, files, root)) if path.parent.name.lower() in numbers]
        report_left_out(f"missing videos of {name}", [path for path in listed if _key(path) not in videos])
        found = [key for key in map(_key, listed) if key in videos]
        if not found:
            raise FileNotFoundError(f"none of the videos in {name} is below {root}")
        labels = torch.tensor([numbers[folder] for folder, _ in found])
        results.append(Labelled([videos[key] for key in found], labels, classes))
        report_found(purpose, results[-1], name)
        for key in found:
            unlisted.pop(key, None)
    report_left_out("videos in neither list", list(unlisted.values()))
    return results[0], results[1]


def _key(video: Path | PurePosixPath) -> tuple[str, str]:
    """In lower case: the set itself spells one class both HandstandPushups and HandStandPushups."""
    return video.parent.name.lower(), video.name.lower()


def _find(name: str, files: list[Path], root: Path) -> Path:
    if (path := next((file for file in files if file.name == name), None)) is None:
        raise FileNotFoundError(f"there is no {name} below {root}; unpack UCF101's train/test lists there")
    return path


def _read_classes(path: Path) -> list[str]:
    classes = []
    for number, words in read_lines(path):
        if len(words) != 2 or not words[0].isdigit():
            raise bad_line(path, number, words, "a number and a class")
        classes.append(words[1])
    return classes


def _read_videos(path: Path) -> Iterator[PurePosixPath]:
    for number, words in read_lines(path):
        if not words[0].lower().endswith(".avi"):
            raise bad_line(path, number, words, "Class/video.avi")
        yield PurePosixPath(words[0].replace("\\", "/"))
