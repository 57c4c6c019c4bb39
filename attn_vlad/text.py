"""Users' text on its way to a terminal or into JSON."""

import json
from typing import Any


def printable(text: object) -> str:
    """A file's name may hold control characters, which a terminal would obey."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def to_json(value: Any) -> str:
    """Arrays become lists. NaN and the infinities, which JSON lacks, become null."""
    return json.dumps(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"expected values that JSON can hold, or arrays, got {type(value).__name__}")
    return value.tolist()
