"""Files with their labels, and the report of what a data set was found to hold."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Self

from torch import Tensor

from ..text import printable

LOG = logging.getLogger("attn_vlad.data_sets")
_NAMED = 5


@dataclass(frozen=True)
class Labelled:
    """The files of one split, with a label for each.

    Examples:
        >>> from pathlib import Path
        >>> from attn_vlad.data.splits import Labelled
        >>> data = Labelled([Path("a.jpg"), Path("b.jpg")], torch.tensor([1, 0]), ["cat", "dog"])
        >>> data.where(data.labels == 1).present_classes()
        ['dog']
    """

    files: list[Path]
    labels: Tensor
    """Class numbers [n], or east and north in metres [n,2], or those and a heading in degrees or NaN [n,3]."""
    classes: list[str]
    """The name of each class number. Empty for positions."""
    are_places: bool = False
    """Places are not mirrored in training, and their colours are jittered."""
    is_query: Tensor | None = None
    """[n], if the set keeps queries apart from its database."""

    def where(self, keep: Tensor) -> Self:
        """The files at which `keep` [n] is True."""
        is_query = None if self.is_query is None else self.is_query[keep]
        return replace(
            self, files=list(compress(self.files, keep.tolist())), labels=self.labels[keep], is_query=is_query
        )

    def present_classes(self) -> list[str]:
        """The names of the classes that have a file."""
        return [self.classes[number] for number in self.labels.unique().tolist()] if self.classes else []


def report_found(purpose: str, data: Labelled, source: object) -> None:
    classes = data.present_classes()
    if classes:
        labels = f"of {len(classes):,} {'places' if data.are_places else 'classes'} ({first_few(classes)})"
    else:
        headings = int(data.labels[:, 2:].isfinite().sum())
        labels = f"with positions, {headings:,} of them with headings"
    queries = "" if data.is_query is None else f"; {int(data.is_query.sum()):,} are queries"
    LOG.info(printable(f"{purpose}: {len(data.files):,} samples {labels}, from {source}{queries}"))


def report_left_out(what: str, names: Sequence[object]) -> None:
    if names:
        LOG.warning(printable(f"left out, {what} ({len(names):,}): {first_few(names)}"))


def first_few(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:_NAMED])) + (", ..." if len(names) > _NAMED else "")
