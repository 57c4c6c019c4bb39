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
    files: list[Path]
    labels: Tensor
    """Class numbers [n], or east and north in metres [n,2], or those and a heading in degrees or NaN [n,3]."""
    classes: list[str]
    are_places: bool = False
    is_query: Tensor | None = None
    """[n], if the set keeps queries apart from its database."""

    def where(self, keep: Tensor) -> Self:
        """The files at which `keep` [n] is True."""
        is_query = None if self.is_query is None else self.is_query[keep]
        return replace(
            self, files=list(compress(self.files, keep.tolist())), labels=self.labels[keep], is_query=is_query
        )

    def present_classes(self) -> list[str]:
        return [self.classes[number] for number in self.labels.unique().tolist()] if self.classes else []


def report_found(purpose: str, data: Labelled, source: object) -> None:
    classes = data.present_classes()
    if classes:
        labels = f"of {len(classes):,} {'places' if data.are_places else 'classes'} ({some(classes)})"
    else:
        headings = int(data.labels[:, 2:].isfinite().sum())
        labels = f"with positions, {headings:,} of them with headings"
    queries = "" if data.is_query is None else f"; {int(data.is_query.sum()):,} are queries"
    LOG.info(printable(f"{purpose}: {len(data.files):,} samples {labels}, from {source}{queries}"))


def report_left_out(what: str, names: Sequence[object]) -> None:
    if names:
        LOG.warning(printable(f"left out, {what} ({len(names):,}): {some(names)}"))


def some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:_NAMED])) + (", ..." if len(names) > _NAMED else "")
