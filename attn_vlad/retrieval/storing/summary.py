"""What a write tells its caller."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from ...data.folders import report_skipped

type Progress = Callable[[int, int], None]
"""Called with the photos done and their total."""


@dataclass
class Summary:
    """What one update did."""

    added: int = 0
    """New or changed photos."""
    moved: int = 0
    """Renamed or touched files, which were not described again."""
    removed: int = 0
    missing: int = 0
    """Photos kept although their files were not found."""
    skipped: list[str] = field(default_factory=list)
    """For each unusable file, its path and the reason."""
    unsupported: Counter[str] = field(default_factory=Counter)
    """For each suffix, such as ".psd", the number of photos that were passed over."""

    def skip(self, reason: object) -> None:
        self.skipped.append(str(reason))
        report_skipped(reason)


@dataclass
class Tally:
    """Photos done, for a `Progress`. The total may be a guess, as it is for a video."""

    progress: Progress | None
    total: int = 0
    done: int = 0

    def advance(self, count: int) -> None:
        self.done += count
        if self.progress is not None:
            self.progress(self.done, max(self.done, self.total))
