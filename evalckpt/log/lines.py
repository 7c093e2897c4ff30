"""The form of one line, `{"#":"<crc32>","n":<number>,<the record's members>}`, and its checks."""

import re
import struct
from binascii import hexlify
from collections.abc import Iterator
from itertools import count, repeat
from operator import itemgetter, mod
from zlib import crc32

OPENER = b'{"#":"'
CHECKED_FROM = 16  # The checksum covers all from `"n"` to the closing brace.
MAX_LINE = 64 << 20

_START = re.compile(rb'\{"#":"([0-9a-f]{8})","n":(\d{1,18}),')


def frame(number: int, body: bytes) -> bytes:
    """Return the line and its newline for a JSON object that has no newline and no `OPENER`."""
    checked = b'"n":%d,%b' % (number, body[1:])
    return b'{"#":"%08x",%b\n' % (crc32(checked), checked)


def is_whole(line: bytes) -> bool:
    return line.startswith(b'{"#":"%08x",' % crc32(line[CHECKED_FROM:]))


def are_whole(lines: list[bytes], first: int) -> bool:
    """Return whether all lines, with their newlines, are intact and numbered from `first`."""
    # This is done in bulk, because a Python loop would cost more than the checksums.
    checksums = map(crc32, map(itemgetter(slice(CHECKED_FROM, -1)), lines))
    digits = hexlify(struct.pack(f">{len(lines)}I", *checksums), b" ", 4).split()
    starts = map(mod, repeat(b'{"#":"%b","n":%d,'), zip(digits, count(first)))
    return all(map(bytes.startswith, lines, starts))


def salvage(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and number of each intact line in bytes whose newlines may be lost."""
    start = data.find(OPENER)
    while start >= 0:
        following = data.find(OPENER, start + 1)
        if match := _START.match(data, start):
            limit = len(data) if following < 0 else following
            end = _find_end(data, start + CHECKED_FROM, limit, int(match[1], 16))
            if end:
                yield start, end, int(match[2])
        start = following


def _find_end(data: bytes, position: int, limit: int, checksum: int) -> int:
    running = 0
    while end := data.find(b"}", position, limit) + 1:
        running = crc32(data[position:end], running)
        if running == checksum:
            return end
        position = end
    return 0
