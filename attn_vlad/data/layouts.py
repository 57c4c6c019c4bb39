"""Finding the training and validation folders of a data set as it was unpacked."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .folders import is_hidden, is_listed
from .labelled import first_few, report_left_out

EXPECTED = "train/CLASS/PHOTO beside val/CLASS/PHOTO, or CLASS/PHOTO alone"
KAGGLE = ("ILSVRC", "Data", "CLS-LOC")
_TRAINING = ("train", "training")
# The first that is present is used.
_VALIDATION = ("val", "valid", "validation", "test", "testing")
_SPLIT_NAME = re.compile(r"(?:ilsvrc2012_img_|seg_)?([a-z]+?)(?:[ _-]?(?:set|data|images))?")


class Layout(NamedTuple):
    training: Path
    validation: Path | None


def find_layout(root: Path) -> Layout:
    """Without a folder for training, `training` is the one that holds the classes."""
    if not root.is_dir():
        raise FileNotFoundError(f"there is no folder {root}")
    base = _unwrapped(root)
    folders = subfolders(base)
    training, validation = _split_folder(folders, _TRAINING), _split_folder(folders, _VALIDATION)
    # A lone folder "train" that holds no folders is a class, as in CIFAR-100.
    if training is None or (validation is None and not subfolders(training)):
        _refuse_unknown_splits(base, folders)
        return Layout(base, None)
    report_left_out("folders beside the splits in use", [f for f in folders if f not in (training, validation)])
    report_left_out("photos beside the splits", _loose_photos(base))
    return Layout(_inside_its_twin(training), None if validation is None else _inside_its_twin(validation))


def subfolders(folder: Path) -> list[Path]:
    """Those that are not hidden, links included, in sorted order."""
    with os.scandir(folder) as entries:
        return sorted(folder / entry.name for entry in entries if entry.is_dir() and not is_hidden(entry.name))


def walk_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The files below `folder` that are not hidden. Links are followed, unless they lead back to a folder `above`."""
    if (real := folder.resolve()) not in above:
        yield from sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name) and entry.is_file())
        for inner in subfolders(folder):
            yield from walk_files(inner, above | {real, *real.parents})


def _loose_photos(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if is_listed(entry.name) and entry.is_file())


def _unwrapped(folder: Path) -> Path:
    """Archives put a data set inside folders of their own."""
    for inner in (folder.joinpath(*KAGGLE), folder.joinpath(*KAGGLE[1:])):
        if inner.is_dir():
            return inner
    if (folder / "Dataframes").is_dir() and (folder / "Images").is_dir():  # GSV-Cities.
        return folder / "Images"
    inside = subfolders(folder)
    if len(inside) != 1 or _split_name(inside[0]) in _TRAINING or _loose_photos(folder):
        return folder
    leads_back = folder.resolve().is_relative_to(inside[0].resolve())
    return folder if leads_back or not subfolders(inside[0]) else _unwrapped(inside[0])


def _inside_its_twin(folder: Path) -> Path:
    """Unpacking train.zip often gives train/train/."""
    twin = folder / folder.name
    return twin if subfolders(folder) == [twin] and subfolders(twin) and not _loose_photos(folder) else folder


def _split_name(folder: Path) -> str | None:
    match = _SPLIT_NAME.fullmatch(folder.name.lower())
    return match[1] if match else None


def _split_folder(folders: list[Path], names: tuple[str, ...]) -> Path | None:
    for name in names:
        found = [folder for folder in folders if _split_name(folder) == name]
        if len(found) > 1:
            raise ValueError(f"expected one folder for the split {name}, got {first_few(found)}")
        if found:
            return found[0]
    return None


def _refuse_unknown_splits(base: Path, folders: list[Path]) -> None:
    """Folders that all hold the same folders are more likely splits than classes."""
    if len(folders) < 2:
        return
    shared = sorted(set.intersection(*({inner.name for inner in subfolders(folder)} for folder in folders)))
    if len(shared) > 1:
        raise ValueError(
            f"cannot tell splits from classes in {base}: {first_few([folder.name for folder in folders])} all hold "
            f"{first_few(shared)}; expected {EXPECTED}. Rename the splits, or put the classes in a folder named train"
        )
