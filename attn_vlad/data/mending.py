"""A file's pixels without whatever else it holds, for a decoder that stumbled over the rest."""

import re
import struct
import zlib
from itertools import product
from typing import NamedTuple

_MARKER = re.compile(rb"\xff([^\x00\xd0-\xd7\xff])")
_SCAN, _END, _EXIF, _ADOBE = 0xDA, 0xD9, 0xE1, 0xEE
# Between the scans of a progressive JPEG: tables, a restart interval and the next scan.
_BETWEEN_SCANS = (0xC4, 0xDB, 0xDD, _SCAN)
# Decodes to something, also after any restart marker. A decoder that has all its pixels passes over it.
_FILLER = b"".join(bytes(range(40, 250, 3)) + bytes([0xFF, 0xD0 + restart % 8]) for restart in range(9))


class Mended(NamedTuple):
    content: bytes
    exif: bytes | None = None
    twin: bytes | None = None
    """Decodes to the same pixels only if they are all there. A JPEG's decoder makes up those that are not."""


def mend(content: bytes) -> Mended:
    """Raises `ValueError` if there is nothing to leave out, or pixels are missing."""
    if content.startswith(b"\xff\xd8"):
        return _jpeg(content)
    if content.startswith(b"\x89PNG"):
        return _png(content)
    if content[8:12] == b"WEBP":
        return _webp(content)
    raise ValueError("expected a JPEG, PNG or WebP file")


def _jpeg(content: bytes) -> Mended:
    parts, exif, offset = [content[:2]], None, 2
    scans: list[bytes] = []
    has_end = False
    while marker := _MARKER.search(content, offset):
        kind, start = marker[1][0], marker.end()
        end = start + max(2, int.from_bytes(content[start : start + 2]))
        body = content[start + 2 : end]
        if scans:
            parts.append(content[offset : marker.start()])
            # What follows a lost end marker, such as a video, has bytes that look like markers.
            fits = 6 <= len(body) <= 12 if kind == _SCAN else content[end : end + 1] == b"\xff"
            if kind not in _BETWEEN_SCANS or not fits:
                has_end = kind == _END
                break
        if kind == _SCAN:
            scans.append(body)
        elif kind == _EXIF and exif is None and body.startswith(b"Exif\0\0"):
            exif = body
        # Of the application segments and comments, only Adobe's bears on the pixels: it gives the colour space.
        if kind < 0xE0 or (kind == _ADOBE and len(body) >= 12):
            parts.append(content[marker.start() : end])
        offset = end
    else:
        # A download that broke off may be padded with zeros, which would decode.
        rest = content[offset:]
        parts.append(rest[: len(rest.rstrip(b"\0")) + 4].removesuffix(b"\xff"))
    if not has_end and not _are_complete(scans):
        raise ValueError("expected further scans")
    pixels, ending = b"".join(parts), bytes([0xFF, _END])
    return Mended(pixels + ending, exif, pixels + _FILLER + ending)


def _are_complete(scans: list[bytes]) -> bool:
    """Whether the scans' headers give each component's 64 coefficients down to their last bit."""
    components, finished = set[int](), set[tuple[int, int]]()
    for header in scans:
        own, (first, last, bits) = header[1:-3:2], header[-3:]
        components.update(own)
        if bits % 16 == 0:
            finished.update(product(own, range(first, last + 1)))
    return len(finished) == 64 * len(components)


def _png(content: bytes) -> Mended:
    parts, exif, offset = [content[:8]], None, 8
    while len(content) >= offset + 8:
        length, kind = struct.unpack_from(">I4s", content, offset)
        body = content[offset + 8 : offset + 8 + length]
        if kind in (b"IHDR", b"PLTE"):
            parts.append(content[offset : offset + 12 + length])
        elif kind in (b"IDAT", b"tRNS"):
            parts.append(_png_chunk(kind, body))
        elif kind == b"eXIf":
            exif = body
        elif kind == b"IEND":
            break
        offset += 12 + length
    return Mended(b"".join([*parts, _png_chunk(b"IEND", b"")]), exif)


def _png_chunk(kind: bytes, body: bytes) -> bytes:
    return len(body).to_bytes(4) + kind + body + zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)


def _webp(content: bytes) -> Mended:
    parts, exif, offset = [b"WEBP"], None, 12
    while len(content) >= offset + 8:
        kind, length = struct.unpack_from("<4sI", content, offset)
        chunk = content[offset : offset + 8 + length]
        if kind in (b"VP8X", b"ALPH", b"VP8 ", b"VP8L", b"ANIM", b"ANMF") and len(chunk) == 8 + length:
            parts.append(chunk + bytes(length % 2))
        elif kind == b"EXIF":
            exif = chunk[8:]
        offset += 8 + length + length % 2
    body = b"".join(parts)
    return Mended(b"RIFF" + len(body).to_bytes(4, "little") + body, exif)
