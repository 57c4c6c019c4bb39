"""Finding photos by the names that a truth file gives them."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence


class Names:
    """Looks photos up by the end of their path, with or without the extension."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_file, self._by_stem = defaultdict(list), defaultdict(list)
        for place, name in enumerate(names):
            *folders, file = path_parts(name)
            self._by_file[file].append((folders, place))
            if stem := file.rpartition(".")[0]:
                self._by_stem[stem].append((folders, place))

    def __contains__(self, name: str) -> bool:
        return bool(self._places(name, True))

    def find(self, name: str, subject: str, by_stem: bool = True) -> int:
        places = self._places(name, by_stem)
        if len(places) != 1:
            fault = "is ambiguous; add its folder or extension" if places else "does not exist"
            raise ValueError(f"{subject} {name!r} {fault}")
        return places[0]

    def _places(self, name: str, by_stem: bool) -> list[int]:
        *wanted, file = path_parts(name)
        candidates = self._by_file.get(file) or (self._by_stem.get(file, []) if by_stem else [])
        return [place for folders, place in candidates if not wanted or folders[-len(wanted) :] == wanted]


def path_parts(name: str) -> list[str]:
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").split("/")
