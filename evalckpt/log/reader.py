"""Reading the intact lines of sequence files, and reporting all other bytes as damaged or torn."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from itertools import accumulate, repeat
from operator import add, lshift
from typing import NamedTuple

from msgspec import Struct

from evalckpt.log.ahead import read_ahead
from evalckpt.log.files import LENGTH_BITS, Files, WriterId
from evalckpt.log.lines import MAX_LINE, OPENER, are_whole, salvage
from evalckpt.log.prefixes import WHOLE_READ_BYTES, Prefix

Lines = list[tuple[int, bytes]]  # position, and the line with or without its newline

_BLOCK = 1 << 18
UNFINISHED = "an unfinished record"


@dataclass(frozen=True)
class Damage:
    """A place in a run's files that could not be read, and the reason."""

    file: str
    offset: int
    reason: str


class Bookmark(Struct):
    """How far a file has been read, with the state that is needed to continue from there."""

    name: str
    writer: WriterId
    prefix: Prefix
    size: int  # the size of the whole file, including any torn tail
    number: int = 0  # the number of the line that is expected next
    is_skipping: bool = False
    damaged: list[Damage] = []


class Scanner:
    """Splits one file into checked lines. It takes the bytes in order, in blocks of any size."""

    def __init__(self, name: str, base: int, prefix: Prefix | None = None) -> None:
        self.name = name
        self.number = 0  # the number of the line that is expected next
        self.damaged: list[Damage] = []
        self.torn: Damage | None = None
        self.is_skipping = False  # whether bytes were skipped since the last whole line
        self._base = base
        self._prefix = prefix or Prefix()

    @property
    def offset(self) -> int:
        """The offset of the first byte that has not been scanned yet."""
        return self._prefix.size

    def scan(self, blocks: Iterable[bytes]) -> Iterator[Lines]:
        """Scan from `offset` to the present end. A torn tail is left to be scanned again."""
        self.torn = None
        held: list[bytes] = []
        size = 0
        for block in blocks:
            lines = BytesIO(block).readlines()  # several times as fast as `split`
            rest = lines.pop() if lines and not block.endswith(b"\n") else b""
            if lines:
                lines[0] = b"".join([*held, lines[0]])
                held, size = [], 0
                yield self._lines(lines)
            held.append(rest)
            size += len(rest)
            if size > 2 * MAX_LINE:
                # No newline is coming: keep only what could still start a line.
                data = b"".join(held)
                cut = data.rfind(OPENER, size - MAX_LINE)
                cut = size - len(OPENER) if cut < 0 else cut
                yield self._salvage(data[:cut], 0)
                held, size = [data[cut:]], size - cut
        if size:
            yield self._tail(b"".join(held))

    def _lines(self, lines: list[bytes]) -> Lines:
        sizes = list(map(len, lines))
        if max(sizes) > MAX_LINE or not are_whole(lines, self.number):
            return [found for line in lines for found in self._salvage(line[:-1], 1)]
        # A position's length leaves out the newline.
        first = self._base + (self.offset << LENGTH_BITS) - 1
        starts = accumulate(map(lshift, sizes, repeat(LENGTH_BITS)), initial=first)
        self._prefix.add(b"".join(lines))
        self.number += len(lines)
        self.is_skipping = False
        return list(zip(map(add, starts, sizes), lines, strict=True))

    def _salvage(self, data: bytes, newline: int) -> Lines:
        found, end = self._whole_lines(data)
        self._skip(data[end:], end)
        self._prefix.add(data + b"\n" * newline)
        return found

    def _tail(self, data: bytes) -> Lines:
        found, end = self._whole_lines(data)
        self._prefix.add(data[:end])
        if data[end:].strip(b"\r"):
            self.torn = Damage(self.name, self.offset, UNFINISHED)
        return found

    def _whole_lines(self, data: bytes) -> tuple[Lines, int]:
        found: Lines = []
        done = 0
        for start, end, number in salvage(data):
            if end - start > MAX_LINE:
                continue
            self._skip(data[done:start], done)
            offset = self.offset + start
            if number > self.number and not self.is_skipping:
                which = f"records {self.number} to {number - 1} are missing"
                reason = f"record {self.number} is missing" if number == self.number + 1 else which
                self.damaged.append(Damage(self.name, offset, reason))
            elif number < self.number:
                self.damaged.append(Damage(self.name, offset, f"record {number} is out of order"))
            found.append((self._base + (offset << LENGTH_BITS) + end - start, data[start:end]))
            self.number, self.is_skipping, done = max(self.number, number + 1), False, end
        return found, done

    def _skip(self, junk: bytes, start: int) -> None:
        if not junk.strip(b"\r"):
            return
        if len(junk) > MAX_LINE:
            reason = f"longer than the limit of {MAX_LINE >> 20} MiB for a record"
        elif junk.startswith(OPENER):
            reason = "checksum mismatch"
        elif self.is_skipping:
            return  # This is the rest of the damage that was just reported.
        else:
            reason = "not a record"
        self.damaged.append(Damage(self.name, self.offset + start, reason))
        self.is_skipping = True


class _Unread(NamedTuple):
    writer: WriterId
    scanner: Scanner
    size: int


class LogReader:
    """Reads one folder of sequence files. Each call reads only what is new."""

    def __init__(self, files: Files, folder: str) -> None:
        self._files = files
        self._folder = folder
        self._scanners: dict[str, Scanner] = {}
        self._numbers: dict[WriterId, int] = {}  # The parts of a series are numbered as one file.
        self.names: dict[WriterId, list[str]] = {}
        self.skipped: dict[str, int] = {}  # files that are not read while they have these sizes

    @property
    def damaged(self) -> list[Damage]:
        return [damage for _, one in sorted(self._scanners.items()) for damage in one.damaged]

    @property
    def torn(self) -> list[Damage]:
        return [one.torn for _, one in sorted(self._scanners.items()) if one.torn]

    def fill_in(self, bookmark: Bookmark) -> None:
        """Add to a file's bookmark what this reader knows of it."""
        if scanner := self._scanners.get(bookmark.name):
            bookmark.number, bookmark.is_skipping = scanner.number, scanner.is_skipping
            bookmark.size, bookmark.damaged = self._files.sizes[scanner.name], scanner.damaged

    def can_resume(self, bookmarks: list[Bookmark]) -> bool:
        """Return whether everything new in the folder comes after these bookmarks."""
        read = {b.name: b for b in bookmarks if b.name.startswith(f"{self._folder}/")}
        last = {bookmark.writer: name for name, bookmark in sorted(read.items())}
        listed = {name: (writer, size) for name, writer, size in self._listing()}
        return all(listed.get(n, (0, -1))[1] >= b.prefix.size for n, b in read.items()) and all(
            name >= last.get(writer, "") or size == (read[name].size if name in read else 0)
            for name, (writer, size) in listed.items()
        )

    def resume(self, bookmark: Bookmark, base: int) -> None:
        """Treat a file as read up to its bookmark."""
        name, writer = bookmark.name, bookmark.writer
        if name.startswith(f"{self._folder}/"):
            self._files.prefixes[name], self._files.sizes[name] = bookmark.prefix, bookmark.size
            scanner = self._scanner(name, writer, base)
            scanner.damaged, scanner.is_skipping = bookmark.damaged, bookmark.is_skipping
            scanner.number = bookmark.number
            self._numbers[writer] = max(self._numbers.get(writer, 0), bookmark.number)

    def read(self, skip: WriterId | None = None) -> Iterator[tuple[WriterId, Lines]]:
        """Yield the new lines of every writer except `skip`, in the order of writers."""
        unread = self._list(skip)
        is_slow = self._files.storage.has_slow_requests
        fetched = read_ahead(self._fetch, unread) if is_slow else map(self._blocks, unread)
        for (writer, scanner, _), blocks in zip(unread, fetched, strict=True):
            scanner.number = self._numbers.get(writer, 0)
            for lines in scanner.scan(blocks):
                yield writer, lines
            self._numbers[writer] = scanner.number

    def _listing(self) -> Iterator[tuple[str, WriterId, int]]:
        for short, size in sorted(self._files.storage.list(self._folder).files.items()):
            name = f"{self._folder}/{short}"
            if (extent := self._files.extent) is not None:
                size = min(size, extent.get(name, -1))
            if short.endswith(".jsonl") and not short.startswith(".") and size >= 0:
                # A file that someone has renamed is still read.
                yield name, WriterId.of(short) or WriterId(0, short), size

    def _scanner(self, name: str, writer: WriterId, base: int) -> Scanner:
        self.names.setdefault(writer, []).append(name)
        self._scanners[name] = Scanner(name, base, self._files.prefixes[name])
        return self._scanners[name]

    def _list(self, skip: WriterId | None) -> list[_Unread]:
        unread = []
        for name, writer, size in self._listing():
            if writer == skip or self.skipped.get(name) == size:
                continue
            scanner = self._scanners.get(name) or self._scanner(
                name, writer, self._files.add(name, writer)
            )
            self._files.sizes[name] = size
            if size == 0:
                scanner.torn = Damage(name, 0, "an empty file")
            elif size > scanner.offset:
                unread.append(_Unread(writer, scanner, size))
        return sorted(unread, key=lambda file: file.writer)

    def _blocks(self, file: _Unread, block: int = _BLOCK) -> Iterable[bytes]:
        name = file.scanner.name
        for start in range(file.scanner.offset, file.size, block):
            try:
                yield self._files.storage.read(name, start, min(block, file.size - start))
            except FileNotFoundError:
                file.scanner.damaged.append(Damage(name, start, "removed while it was being read"))
                return

    def _fetch(self, file: _Unread) -> Iterable[bytes]:
        blocks = self._blocks(file, WHOLE_READ_BYTES)
        return list(blocks) if file.size <= WHOLE_READ_BYTES else blocks
