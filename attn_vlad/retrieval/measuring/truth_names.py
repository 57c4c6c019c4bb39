"""Finding photos by the names that a truth file gives them."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence


class Names:
    """Looks photos up by the end of their path, with or without the extension."""

    def __init__(self, names: Sequence[str]) -> None:
        self._paths = [path_parts(name) for name in names]
        self._deepest = max(map(len, self._paths), default=0)
        self._tables: dict[tuple[int, bool], dict[str, list[int]]] = {}

    def __contains__(self, name: str) -> bool:
        return bool(self._places(name, True))

    def find(self, name: str, subject: str, by_stem: bool = True) -> int:
        places = self._places(name, by_stem)
        if len(places) != 1:
            fault = "is ambiguous; add its folder or extension" if places else "does not exist"
            raise ValueError(f"{subject} {name!r} {fault}")
        return places[0]

    def _places(self, name: str, by_stem: bool) -> list[int]:
        parts = path_parts(name)
        if len(parts) > self._deepest:
            return []
        is_file_name = parts[-1] in self._table(1, without_extension=False)
        if not is_file_name and not by_stem:
            return []
        return self._table(len(parts), without_extension=not is_file_name).get("/".join(parts), [])

    def _table(self, depth: int, without_extension: bool) -> dict[str, list[int]]:
        """The places by the last `depth` parts of their paths. In frames of videos, thousands share the very last."""
        if (depth, without_extension) not in self._tables:
            table = defaultdict(list)
            for place, parts in enumerate(self._paths):
                file = parts[-1].rpartition(".")[0] if without_extension else parts[-1]
                if len(parts) >= depth and (file or not without_extension):
                    table["/".join([*parts[-depth:-1], file])].append(place)
            self._tables[depth, without_extension] = table
        return self._tables[depth, without_extension]


def path_parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").split("/")
