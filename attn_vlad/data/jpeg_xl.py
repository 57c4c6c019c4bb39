"""The size of a JPEG XL image (ISO/IEC 18181), which its decoder tells only after it has taken the memory."""

_BARE, _CONTAINER = b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n"
SIGNATURES = (_BARE, _CONTAINER)
_RATIOS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def jpeg_xl_size(content: bytes) -> tuple[int, int]:
    """Width and height, before any turn."""
    start = _codestream(content) + len(_BARE)
    bits = int.from_bytes(content[start : start + 9], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    in_eighths = take(1)

    def side() -> int:
        return 8 * (1 + take(5)) if in_eighths else 1 + take((9, 13, 18, 30)[take(2)])

    height, ratio = side(), take(3)
    if not ratio:
        return side(), height
    across, down = _RATIOS[ratio - 1]
    return height * across // down, height


def _codestream(content: bytes) -> int:
    if content.startswith(_BARE):
        return 0
    offset = 0
    while offset < len(content):
        length, kind, body = int.from_bytes(content[offset : offset + 4]), content[offset + 4 : offset + 8], offset + 8
        if length == 1:
            length, body = int.from_bytes(content[body : body + 8]), body + 8
        if kind in (b"jxlc", b"jxlp"):
            return body + 4 if kind == b"jxlp" else body  # A part begins with its number.
        offset += max(length, 8)
    raise ValueError("it holds no JPEG XL image")
