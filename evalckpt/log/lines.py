"""One line: `{"#":"<crc32>","n":<number>,<the record's members>}`."""

import re
from collections.abc import Iterator
from zlib import crc32

OPENER = b'{"#":"'
PREFIX = b'{"#":"%08x","n":%d,'
CHECKED_FROM = 16  # The checksum covers all from `"n"` to the closing brace.
MAX_LINE = 64 << 20

_START = re.compile(rb'\{"#":"([0-9a-f]{8})","n":(\d{1,18}),')


def frame(number: int, body: bytes) -> bytes:
    """The line, with its newline, for a JSON object that holds no newline and no `OPENER`."""
    checked = b'"n":%d,%b' % (number, body[1:])
    return b'{"#":"%08x",%b\n' % (crc32(checked), checked)


def is_whole(line: bytes) -> bool:
    return line.startswith(b'{"#":"%08x",' % crc32(line[CHECKED_FROM:]))


def salvage(data: bytes) -> Iterator[tuple[int, int, int]]:
    """The start, end and number of each whole line in bytes whose newlines may be gone."""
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
