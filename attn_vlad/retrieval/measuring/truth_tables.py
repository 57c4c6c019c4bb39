"""Right answers from a CSV file. Whatever in it is not understood is an error. docs/evaluation.md has the form."""

import csv
import re
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from .truth_names import Names

_FILE_NAME = re.compile(r"\.[a-zA-Z][a-zA-Z0-9]{2,3}$")
_VERDICTS = {
    **dict.fromkeys(["1", "1.0", "y", "yes", "true", "positive", "match"], True),
    **dict.fromkeys(["0", "0.0", "-1", "n", "no", "false", "negative"], False),
}
_DELIMITERS = ",;\t "
_HINT = "title it query, match, negative, is_match or note, or remove it"


class _Role(Enum):
    QUERY = auto()
    MATCH = auto()
    VERDICT = auto()
    """Whether the row's photos match."""
    IGNORED = auto()
    UNKNOWN = auto()


_PHOTO = r"(images?|imgs?|photos?|pictures?|frames?|files?|file ?names?|names?|paths?|ids?|list)"
_RIGHT = r"(match(es|ing)?|pos(itives?)?|ref(erences?)?|db|database|gallery|gt|ground ?truth|answers?|targets?|indexed)"
_WRONG = r"(neg(atives?)?|(no[nt]? ?|mis)match(es|ing)?|wrong|distractors?)"
# By a title's words, in lower case and without numbers. The first that fits counts.
_TITLES = [
    (rf"(quer(y|ies)|q|anchor)( {_PHOTO})*", _Role.QUERY),
    (rf"((hard|easy|true) )?{_WRONG}( {_RIGHT}| {_PHOTO})*|notes?|comments?|remarks?|description", _Role.IGNORED),
    (r"is (match|same|positive|correct)|same( place)?|correct|label", _Role.VERDICT),
    (rf"((true|correct|right) )?({_RIGHT}|{_PHOTO})( {_RIGHT}| {_PHOTO})*", _Role.MATCH),
]


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_table(queries: Sequence[str], photos: Sequence[str], path: Path) -> list[set[int]]:
    """For each query, the places of its matches among `photos`."""
    query_names, photo_names = Names(queries), Names(photos)
    titles, rows = _split_header(_parse(path, query_names), query_names, photo_names, path)
    roles = _roles(titles, rows, path)
    matches: list[set[int]] = [set() for _ in queries]
    for line, cells in rows:
        where, by_role = f"{path}, line {line}:", {role: list[str]() for role in _Role}
        for place, (cell, role) in enumerate(zip(cells, roles, strict=False)):
            if cell and role == _Role.UNKNOWN:
                column = repr(titles[place]) if place < len(titles) and titles[place] else place + 1
                aside = "" if cell in photo_names else f" ({cell!r} does not exist as an indexed photo)"
                raise ValueError(f"{where} the column {column} is not understood{aside}; {_HINT}")
            if cell:
                by_role[role].append(cell)
        if not by_role[_Role.QUERY]:
            raise ValueError(f"{where} the query is missing")
        found = matches[query_names.find(by_role[_Role.QUERY][0], f"{where} the query")]
        # Beside a whole file name, a bare "1" is a label and not the photo 1.jpg.
        by_stem = not any(map(_FILE_NAME.search, by_role[_Role.MATCH]))
        places = [photo_names.find(name, f"{where} the indexed photo", by_stem) for name in by_role[_Role.MATCH]]
        if _Role.VERDICT not in roles or _verdict(by_role[_Role.VERDICT], where):
            found.update(places)
    if not titles and len(rows) > 1 and all(len(cells) > 2 and cells[-1].lower() in _VERDICTS for _, cells in rows):
        raise ValueError(f"{path}: the last column may hold labels or photos; add a header, and {_HINT}")
    return matches


def _parse(path: Path, query_names: Names) -> list[_Row]:
    """The rows that hold something, split at the delimiter that brings out most queries."""
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None

    def split(delimiter: str) -> list[_Row]:
        reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), list[_Row]()
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells and cells[0].startswith(("#", "```")) and cells[0] not in query_names:
                # NumPy writes its header as a comment.
                cells = list(filter(None, [cells[0].lstrip("# "), *cells[1:]]))
                roles = set(map(_role, cells))
                if rows or _Role.QUERY not in roles or _Role.UNKNOWN in roles:
                    continue
            if cells:
                rows.append(_Row(reader.line_num, cells))
        return rows

    # All delimiters that do not occur give the same rows, so the first stands for them.
    absent = [delimiter for delimiter in _DELIMITERS if not any(delimiter in line for line in lines)]
    delimiters = [delimiter for delimiter in _DELIMITERS if delimiter not in absent[1:]]
    try:
        return max(map(split, delimiters), key=lambda rows: sum(cell in query_names for _, row in rows for cell in row))
    except csv.Error as error:
        raise ValueError(f"{path} is not a CSV file: {error}") from error


def _split_header(rows: list[_Row], query_names: Names, photo_names: Names, path: Path) -> tuple[list[str], list[_Row]]:
    """The columns' titles, if any, and the rows of names. Lines above the header are a title, and are passed over."""

    def has_names(row: _Row) -> bool:
        return any(
            _FILE_NAME.search(cell) or (_role(cell) != _Role.QUERY and (cell in query_names or cell in photo_names))
            for cell in row.cells
        )

    start = next((place for place, row in enumerate(rows) if has_names(row)), None)
    if start is None:
        raise ValueError(f"{path} names none of the queries and none of the indexed photos")
    above = [row for row in rows[:start] if len(row.cells) > 1]
    header = next((row for row in reversed(above) if _Role.QUERY in map(_role, row.cells)), None)
    # Where names have no extension, only the title of the queries tells a header from a row of wrong names.
    if header is None and above and any(map(_FILE_NAME.search, rows[start].cells)):
        header = above[-1]
    return header.cells if header else [], [row for row in above if not header or row.line > header.line] + rows[start:]


def _words(title: str) -> str:
    return " ".join(re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower()))


def _role(title: str) -> _Role:
    words = _words(title)
    role = next((role for pattern, role in _TITLES if re.fullmatch(pattern, words)), _Role.UNKNOWN)
    is_a_name = role == _Role.QUERY and re.search(r"\d", title)  # Such as query_007.
    return _Role.UNKNOWN if is_a_name else role


def _roles(titles: list[str], rows: list[_Row], path: Path) -> list[_Role]:
    """One for each column of the longest row."""
    width = max(len(titles), *(len(cells) for _, cells in rows))
    if not titles:
        return [_Role.QUERY] + [_Role.MATCH] * (width - 1)
    roles = list(map(_role, titles))
    if roles.count(_Role.QUERY) > 1:
        twins = [title for title, role in zip(titles, roles, strict=True) if role == _Role.QUERY]
        raise ValueError(f"{path}: expected one column of queries, got {twins}")
    named = [place for place, title in enumerate(titles) if title]
    if _Role.QUERY not in roles:
        roles[next((place for place in named if "quer" in titles[place].lower()), named[0])] = _Role.QUERY
    for place in named:
        values = {cells[place].lower() for _, cells in rows if place < len(cells)} - {""}
        only_verdicts = roles[place] == _Role.MATCH and bool(values) and values <= _VERDICTS.keys()
        if roles[place] == _Role.UNKNOWN and len(named) == 2:
            roles[place] = _Role.MATCH
        elif titles[place].lower() == "label" and not all(_VERDICTS.get(v) or v.isalpha() for v in values):
            roles[place] = _Role.UNKNOWN  # A 0 may be a class, and in a contrastive loss it often means "same".
        elif re.fullmatch(_RIGHT, titles[place].lower()) and roles.count(_Role.MATCH) > 1 and only_verdicts:
            roles[place] = _Role.VERDICT
    # A title such as "image" or "id" means the matches only where no other does.
    of_photos = {place: _words(titles[place]) for place in named if roles[place] == _Role.MATCH}
    for place, words in of_photos.items():
        if len(set(of_photos.values())) > 1 and not re.search(rf"\b{_RIGHT}\b", words):
            roles[place] = _Role.UNKNOWN
    roles[: named[0]] = [_Role.IGNORED] * named[0]  # Row numbers, as pandas writes them.
    # A row may have more photos than the header has titles.
    role_of_untitled = _Role.MATCH if roles[-1] == _Role.MATCH else _Role.UNKNOWN
    return roles + [role_of_untitled] * (width - len(roles))


def _verdict(cells: list[str], where: str) -> bool:
    verdicts = {_VERDICTS.get(cell.lower()) for cell in cells}
    if verdicts not in ({True}, {False}):
        raise ValueError(
            f"{where} expected yes or no, or 1 or 0, for whether the photos match, got {' '.join(cells)!r}"
        )
    return verdicts == {True}
