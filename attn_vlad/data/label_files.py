"""The classes of a validation folder that is flat, from the file that ImageNet's downloads keep them in."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath

from ..extras import require
from .layouts import KAGGLE

type Labels = dict[str, str]
"""From a photo's name without its extension to its class."""

_DEVKIT = "ILSVRC2012_devkit_t12/data"
_SYNSET = re.compile(r"n\d{8}")


def read_labels(folder: Path, root: Path) -> tuple[Labels, Path]:
    """The labels of the photos in `folder`, and their file, which may lie anywhere from there up to `root`."""
    places = [place for place in (folder, *folder.parents) if place.is_relative_to(root)]
    if (real := folder.resolve()).parent.parts[-3:] == KAGGLE:
        places.append(real.parents[3])
    for place in places:
        for name, read in _READERS.items():
            if (place / name).is_file():
                return read(place / name), place / name
    raise ValueError(
        f"{folder} has no class folders; expected those, or beside it LOC_val_solution.csv, val_annotations.txt, "
        f"imagenet_2012_validation_synset_labels.txt or the unpacked {PurePath(_DEVKIT).parent}. "
        "To hold out a tenth of the training photos instead, give their own folder"
    )


def read_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the words of each line that has some. No label file has a space or a delimiter in a name."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    for number, line in enumerate(text.splitlines(), 1):
        if words := re.findall(r"""[^\s,;"']+""", line):
            yield number, words


def bad_line(path: Path, number: int, words: list[str], expected: str) -> ValueError:
    return ValueError(f"{path}, line {number}: expected {expected}, got {' '.join(words)!r}")


def _by_name(path: Path) -> Labels:
    """A photo and its class on each line. Boxes may follow."""
    labels: Labels = {}
    for number, words in read_lines(path):
        if not labels and words[0].lower() == "imageid":
            continue
        if len(words) < 2 or not _SYNSET.fullmatch(words[1]):
            raise bad_line(path, number, words, "a photo and a class such as n01440764")
        if labels.setdefault(PurePath(words[0]).stem, words[1]) != words[1]:
            raise ValueError(f"{path}, line {number}: {words[0]} has another class on an earlier line")
    return labels


def _by_line(path: Path, synsets: dict[str, str] | None = None) -> Labels:
    """Line n has the class of photo n: its synset, or else its key in `synsets`."""
    labels: Labels = {}
    for number, words in read_lines(path):
        synset = words[0] if synsets is None else synsets.get(words[0], "")
        if len(words) > 1 or not _SYNSET.fullmatch(synset):
            raise bad_line(path, number, words, "one class")
        labels[f"ILSVRC2012_val_{len(labels) + 1:08}"] = synset
    return labels


def _from_devkit(path: Path) -> Labels:
    """Its class numbers are not in the order of the folders."""
    meta, loadmat = path.with_name("meta.mat"), require("scipy.io", "train").loadmat
    if not meta.is_file():
        raise FileNotFoundError(f"expected the devkit's meta.mat beside {path}, to tell which class each number is")
    try:
        table = loadmat(meta, squeeze_me=True)["synsets"]
        synsets = {str(int(number)): str(name) for number, name in table[["ILSVRC2012_ID", "WNID"]].tolist()}
    except Exception as error:  # SciPy raises all kinds of errors on damaged files.
        raise ValueError(f"{meta} is damaged: {error!r}") from error
    return _by_line(path, synsets)


_READERS: dict[str, Callable[[Path], Labels]] = {
    "LOC_val_solution.csv": _by_name,
    "val_annotations.txt": _by_name,
    "imagenet_2012_validation_synset_labels.txt": _by_line,
    "ILSVRC2012_validation_ground_truth.txt": _from_devkit,
    f"{_DEVKIT}/ILSVRC2012_validation_ground_truth.txt": _from_devkit,
}
