"""Printing. Results go to standard output; progress and messages go to standard error."""

import io
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..text import printable, to_json

if TYPE_CHECKING:
    from ..prediction import Guess
    from ..retrieval import Diagnostics, Match, Summary
    from ..retrieval.measuring.evaluation import Scores


def say(message: object) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


def set_up_terminal() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # As standard error does with letters that its encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.lastResort = _Messages(logging.WARNING)  # For other libraries' messages.
    logger = logging.getLogger("attn_vlad")
    logger.handlers = [_Messages()]
    logger.setLevel(logging.INFO)


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal; in a log, a line for each tenth of a long job."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, tenths = Console(stderr=True), 0

    def log(done: int, total: int) -> None:
        nonlocal tenths
        if total > 32 and 10 * done // total > tenths:
            tenths = 10 * done // total
            say(f"{label}: {done}/{total}")

    if not console.is_terminal:
        yield log
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_matches(
    query: Path | str, matches: Sequence["Match"], as_json: bool = False, time: float | None = None
) -> None:
    if as_json:
        results = [_json_fields(match) for match in matches]
        when = {} if time is None else {"time": time}
        print(to_json({"query": str(query), **when, "results": results}), flush=True)
        return
    print(_named(query, time))
    for rank, match in enumerate(matches, 1):
        print(f"{rank:5}  {match.score:6.3f}  {_named(match.path or match.id, match.time)}")


def _json_fields(match: "Match") -> dict[str, object]:
    fields: dict[str, object] = {"path": str(match.path or match.id), "score": round(match.score, 6)}
    if match.time is not None:
        fields["time"] = match.time
    if match.metadata is not None:
        fields["metadata"] = match.metadata
    return fields


def _named(photo: object, time: float | None) -> str:
    return printable(photo) if time is None else f"{printable(photo)} at {time:.3f} s"


def print_guesses(file: Path, guesses: Sequence["Guess"], as_json: bool) -> None:
    if as_json:
        print(to_json({"file": str(file), "classes": [guess._asdict() for guess in guesses]}), flush=True)
        return
    print(printable(file))
    for rank, (name, probability, description) in enumerate(guesses, 1):
        print(f"{rank:5}  {probability:6.3f}  {printable(name)}" + (f" ({description})" if description else ""))


def print_scores(scores: "Scores", diagnostics: "Diagnostics | None", as_json: bool) -> None:
    figures = {} if diagnostics is None else asdict(diagnostics)
    if as_json:
        print(to_json(asdict(scores) | figures))
        return
    recalls = [f"R@{n} {scores.recall[n - 1]:.1f}" for n in (1, 5, 10, 20)]
    print(*recalls, f"mAP {scores.mean_average_precision:.1f}", sep="   ")
    print(f"{scores.queries} queries, {scores.without_match} of them with no right answer in the index")
    titles = ("mean distance within classes", "mean distance between classes", "correlation with pixel distances")
    for title, value in zip(titles, figures.values(), strict=False):
        if value is not None:
            print(f"{title} {value:.3f}")


def print_summary(summary: "Summary", total: int) -> None:
    counts = {
        "moved": summary.moved,
        "removed": summary.removed,
        "missing": summary.missing,
        "skipped": len(summary.skipped),
        "in unsupported formats": summary.unsupported.total(),
    }
    changes = "".join(f", {count} {name}" for name, count in counts.items() if count)
    noun = "photo" if total == 1 else "photos"
    say(f"{summary.added} new or changed{changes}; the index holds {total} {noun}")
