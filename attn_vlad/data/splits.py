"""The files and labels of a data set on disk, split into training and validation. docs/training.md has the layouts."""

import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from ..text import printable
from .folders import list_photos
from .label_files import read_labels
from .labelled import LOG, Labelled, first_few, report_found, report_left_out
from .layouts import EXPECTED, find_layout, subfolders
from .places import FAR, gsv_cities_place, heading, utm_position
from .ucf101 import ucf101_splits

__all__ = ["Labelled", "class_folders", "classification_splits", "retrieval_splits", "ucf101_splits"]

_QUERIES, _DATABASE = ("queries", "query"), ("database", "gallery")
# As GSV-Cities' own loader has it.
_PHOTOS_PER_PLACE = 4
_HELD_OUT_PLACES = 1000


def class_folders(root: Path, classes: list[str] | None = None) -> Labelled:
    """The photos below each folder in `root`. Classes are numbered in sorted order, or as in `classes`."""
    return _by_folder(root, list_photos([root]), classes)


def classification_splits(root: Path) -> tuple[Labelled, Labelled]:
    """The training and validation folders below `root`; without those, a fixed tenth of the photos is held out.

    Args:
        root: the folder that the data set was unpacked into.

    Returns:
        The training and the validation split, each with class numbers [n] as its labels.

    Examples:
        >>> from pathlib import Path
        >>> from attn_vlad.data.splits import classification_splits
        >>> for folder in ("train/cat", "train/dog", "val/cat", "val/dog"):
        ...     Path(folder).mkdir(parents=True)
        ...     Path(folder, "1.jpg").touch()
        >>> training, validation = classification_splits(Path("."))
        >>> training.classes, training.labels
        (['cat', 'dog'], tensor([0, 1]))
    """
    layout = find_layout(root)
    training = class_folders(layout.training)
    _check_variety(training, layout.training)
    source: object
    if layout.validation is None:
        # By name, so that no photo changes sides when others are added.
        held_out = torch.tensor([zlib.crc32(ascii(file.parts[-2:]).encode()) % 10 == 0 for file in training.files])
        training, validation = training.where(~held_out), training.where(held_out)
        source = "about a tenth, held out"
    elif _is_flat(layout.validation):
        validation, source = _by_label_file(layout.validation, root, training.classes)
    else:
        validation, source = class_folders(layout.validation, training.classes), layout.validation
    report_found("training", training, layout.training)
    report_found("validation", validation, source)
    if untested := sorted(set(training.classes) - set(validation.present_classes())):
        LOG.info(printable(f"classes without validation samples ({len(untested):,}): {first_few(untested)}"))
    return training, validation


def retrieval_splits(root: Path) -> tuple[Labelled, Labelled]:
    """The training and validation folders below `root`, of classes or places; or else some classes are held out.

    Args:
        root: the folder that the data set was unpacked into.

    Returns:
        The training and the validation split. Their labels are classes [n], positions [n,2] in metres, or those and
            headings [n,3] in degrees. Where there is a folder of queries, `is_query` marks its photos.
    """
    layout = find_layout(root)
    training = _places_or_classes(layout.training, list_photos([layout.training]))
    _check_variety(training, layout.training)
    source: object = layout.validation
    if layout.validation is None:
        if not training.classes:
            raise ValueError(f"expected the folders train and val in {root}, since positions cannot be split by class")
        every = max(10, len(training.classes) // _HELD_OUT_PLACES) if training.are_places else 2
        every = min(every, max(2, len(training.classes) // 2))
        held_out = training.labels % every == 1
        training, validation = training.where(~held_out), training.where(held_out)
        source = f"one in {every}, held out"
    else:
        files = list_photos([layout.validation])
        if _is_flat(layout.validation) and not _names_a_place(files[0]):
            validation, source = _by_label_file(layout.validation, root, None)
        else:
            validation = _places_or_classes(layout.validation, files)
    _check_variety(validation, f"the validation data ({source})")
    report_found("training", training, layout.training)
    report_found("validation", validation, source)
    return training, validation


def _check_variety(data: Labelled, source: object) -> None:
    """With one class or one place, any model would score 100."""
    if not data.classes:
        if (data.labels[:, :2] - data.labels[0, :2]).norm(dim=1).max() <= FAR:
            raise ValueError(f"all photos in {source} lie within {FAR:g} m; expected names with @east@north@ in metres")
    elif len(found := data.present_classes()) < 2:
        raise ValueError(f"expected at least two classes in {source}, got only {found[0]}; the layout is {EXPECTED}")


def _numbered(files: list[Path], names: list[str], classes: list[str] | None = None) -> Labelled:
    numbers = {name: number for number, name in enumerate(classes or sorted(set(names)))}
    return Labelled(files, torch.tensor([numbers[name] for name in names]), list(numbers))


def _by_folder(root: Path, files: list[Path], classes: list[str] | None = None, depth: int = 0) -> Labelled:
    """The class is the folder `depth` levels below those in `root`."""
    level = len(root.expanduser().parts) + depth
    parts = [file.parts for file in files]
    if loose := [file for file, own in zip(files, parts, strict=True) if len(own) <= level + 1]:
        raise ValueError(f"expected one folder per class in {loose[0].parent}, got the loose file {loose[0].name}")
    names = [own[level] for own in parts]
    if classes and (unknown := sorted(set(names) - set(classes))):
        raise ValueError(f"{root} has the class {unknown[0]}, which the training data lacks")
    used = {own[level - depth] for own in parts}
    report_left_out("folders without photos", [f for f in subfolders(root.expanduser()) if f.name not in used])
    return _numbered(files, names, classes)


def _is_flat(folder: Path) -> bool:
    return [inner.name for inner in subfolders(folder)] in ([], ["images"])


def _by_label_file(folder: Path, root: Path, classes: list[str] | None) -> tuple[Labelled, str]:
    files, (labels, path) = list_photos([folder]), read_labels(folder, root)
    labelled = [file for file in files if file.stem in labels]
    known = set(classes or labels.values())
    kept = [file for file in labelled if labels[file.stem] in known]
    if not kept:
        raise ValueError(f"{path} gives no photo in {folder} a class of the training data")
    report_left_out(f"photos that {path.name} does not list", [file for file in files if file.stem not in labels])
    report_left_out("photos of classes that training lacks", [f for f in labelled if labels[f.stem] not in known])
    report_left_out(f"missing photos of {path.name}", sorted(labels.keys() - {file.stem for file in files}))
    return _numbered(kept, [labels[file.stem] for file in kept], classes), f"{folder} and {path.name}"


def _names_a_place(file: Path) -> bool:
    return file.name.startswith("@") or gsv_cities_place(file.name) is not None


def _places_or_classes(root: Path, files: list[Path]) -> Labelled:
    example = next(filter(_names_a_place, files), None)
    if example is not None and not example.name.startswith("@"):
        return _gsv_cities(files)
    level = len(root.parts)
    sides = [file.parts[level].lower() for file in files]
    if example is None:
        has_sides = set(sides) <= {*_QUERIES, *_DATABASE}
        data = _by_folder(root, files, depth=1 if has_sides else 0)
    else:
        poses = torch.tensor([(*utm_position(file.name), heading(file.name)) for file in files], dtype=torch.float64)
        has_headings = bool(poses[:, 2].isfinite().any())
        data = Labelled(files, poses if has_headings else poses[:, :2].contiguous(), [], are_places=True)
    is_query = torch.tensor([any(part.lower() in _QUERIES for part in file.parts[level:-1]) for file in files])
    if is_query.all():
        raise ValueError(f"{root} holds only queries; expected a folder named database beside them")
    return replace(data, is_query=is_query) if is_query.any() else data


def _gsv_cities(files: list[Path]) -> Labelled:
    """The names hold all that its Dataframes do."""
    places = {file: place for file in files if (place := gsv_cities_place(file.name))}
    report_left_out("photos that are not named as in GSV-Cities", [file for file in files if file not in places])
    counts = Counter(places.values())
    rare = [place for place, count in counts.items() if count < _PHOTOS_PER_PLACE]
    report_left_out(f"places with fewer than {_PHOTOS_PER_PLACE} photos", rare)
    kept = [file for file, place in places.items() if counts[place] >= _PHOTOS_PER_PLACE]
    if not kept:
        raise ValueError(f"no place in {files[0].parent} or beside it has {_PHOTOS_PER_PLACE} photos")
    return replace(_numbered(kept, [places[file] for file in kept]), are_places=True)
