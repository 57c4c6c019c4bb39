"""The files and labels of a data set on disk, split into training and validation."""

import logging
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import torch
from torch import Tensor

from .folders import list_photos
from .places import utm_position


@dataclass(frozen=True)
class Labelled:
    files: list[Path]
    labels: Tensor
    """Class numbers [n], or positions [n,2] in metres."""
    classes: list[str]

    def where(self, keep: Tensor) -> Self:
        """The files at which `keep` [n] is True."""
        files = [file for file, kept in zip(self.files, keep.tolist(), strict=True) if kept]
        return type(self)(files, self.labels[keep], self.classes)


def class_folders(root: Path, classes: list[str] | None = None) -> Labelled:
    """The photos below each folder in `root`. Classes are numbered in sorted order, or as in `classes`."""
    files = list_photos([root])
    parts = [file.relative_to(root).parts for file in files]
    if loose := [path[0] for path in parts if len(path) == 1]:
        raise ValueError(f"expected one folder per class in {root}, got the loose file {loose[0]}")
    found = sorted({path[0] for path in parts})
    numbers = {name: number for number, name in enumerate(classes or found)}
    if unknown := [name for name in found if name not in numbers]:
        raise ValueError(f"{root} has the class {unknown[0]}, which the training data lacks")
    return Labelled(files, torch.tensor([numbers[path[0]] for path in parts]), list(numbers))


def classification_splits(root: Path) -> tuple[Labelled, Labelled]:
    """`root`/train and `root`/val (or /test); without those, a fixed tenth of the photos is held out."""
    training = class_folders(_training_folder(root))
    if (validation := _validation_folder(root)) is not None:
        return training, class_folders(validation, training.classes)
    # By name, so that no photo changes sides when others are added.
    held_out = torch.tensor([zlib.crc32(ascii(file.parts[-2:]).encode()) % 10 == 0 for file in training.files])
    return training.where(~held_out), training.where(held_out)


def retrieval_splits(root: Path) -> tuple[Labelled, Labelled]:
    """`root`/train and `root`/val, as class folders or `@east@north@` names; or else alternate classes of `root`."""
    if (validation := _validation_folder(root)) is not None:
        return _places_or_classes(root / "train"), _places_or_classes(validation)
    everything = _places_or_classes(_training_folder(root))
    if not everything.classes:
        raise ValueError(f"expected the folders train and val in {root}, since places cannot be split by class")
    return everything.where(everything.labels % 2 == 0), everything.where(everything.labels % 2 == 1)


def ucf101_splits(root: Path, split: int = 1) -> tuple[Labelled, Labelled]:
    """The official training and test lists of `split`, for the classes whose videos are somewhere below `root`."""
    videos = {(file.parent.name, file.name): file for file in root.rglob("*.avi")}
    present = {folder for folder, _ in videos}
    # The test lists have no labels, and the folders' order is not that of classInd.txt.
    classes = [words[1] for words in _read_list(root, "classInd.txt", 2) if words[1] in present]
    if not classes:
        raise FileNotFoundError(f"there are no UCF101 class folders with .avi files below {root}")
    numbers, results = {name: number for number, name in enumerate(classes)}, []
    for name in (f"trainlist0{split}.txt", f"testlist0{split}.txt"):
        paths = (PurePosixPath(words[0].replace("\\", "/")) for words in _read_list(root, name, 1))
        listed = [(path.parent.name, path.name) for path in paths if path.parent.name in numbers]
        found = [key for key in listed if key in videos]
        if len(found) < len(listed):
            absent = "/".join(next(key for key in listed if key not in videos))
            logging.getLogger("attn_vlad").warning(
                "skipped %d missing videos of %s, such as %s", len(listed) - len(found), name, absent
            )
        results.append(
            Labelled([videos[key] for key in found], torch.tensor([numbers[key[0]] for key in found]), classes)
        )
    return results[0], results[1]


def _training_folder(root: Path) -> Path:
    """A folder "train" that holds no folders is a class, as in CIFAR-100."""
    return root / "train" if any(entry.is_dir() for entry in root.glob("train/*")) else root


def _validation_folder(root: Path) -> Path | None:
    names = ("val", "valid", "validation", "test") if (root / "train").is_dir() else ()
    return next((root / name for name in names if (root / name).is_dir()), None)


def _places_or_classes(root: Path) -> Labelled:
    files = list_photos([root])
    if not files[0].name.startswith("@"):
        return class_folders(root)
    return Labelled(files, torch.tensor([utm_position(file.name) for file in files], dtype=torch.float64), [])


def _read_list(root: Path, name: str, columns: int) -> list[list[str]]:
    if (path := next(root.rglob(name), None)) is None:
        raise FileNotFoundError(f"there is no {name} below {root}; unpack UCF101's train/test lists there")
    try:
        lines = [line.split() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    for number, words in enumerate(lines, 1):
        if words and not (words[0].endswith(".avi") if columns == 1 else len(words) == 2 and words[0].isdigit()):
            expected = "Class/video.avi" if columns == 1 else "a number and a class"
            raise ValueError(f"{path}, line {number}: expected {expected}, got {' '.join(words)!r}")
    return [words for words in lines if words]
