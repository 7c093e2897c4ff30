"""The hash of plain data, in one pass: numbers, texts, containers, arrays and frames."""

import os
import re
import string
from hashlib import sha256
from pathlib import Path, PurePath
from typing import Any

from evalckpt.fs.system import relative_path, slashed
from evalckpt.inspection import harmless
from evalckpt.inspection.findings import Findings
from evalckpt.inspection.members import (
    BY_TEXT,
    MAPPINGS,
    SEQUENCES,
    is_data,
    is_exception,
    is_from,
    items_of,
    own_attributes,
)
from evalckpt.records.secrets import scrub, texts_in

MOST_ITEMS = 2_000_000
_CHUNK = 1 << 22
# One from a drive, or one to a file. Any other text with backslashes may be LaTeX or a pattern.
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\[^\n]*|[\w.-]+([\\/][\w .-]+)+\.\w{1,8}")
_OBJECTS_BY_NAME = 50  # Later ones in the same container are hashed as data.


class NotFollowed(Exception):
    """Its message says why. A loud one is told at each start, and not only in a dry run."""

    def __init__(self, why: str, is_loud: bool = True) -> None:
        super().__init__(why)
        self.is_loud = is_loud


class DataHash:
    """What is not plain data is left in `others`, with its place, for the caller to follow."""

    def __init__(self, value: Any, found: Findings) -> None:
        self.others: list[tuple[str, Any]] = []
        self.size = 0  # items, and kilobytes
        self._items = 0
        self._found = found
        self._keys = found.shared.keys
        self._may_pass_over = found.shared.may_pass_over
        self._written = found.shared.containers | {holder for holder, _ in found.shared.places}
        self._classes: set[type] = set()
        self._hash = sha256()
        self._paths: list[str] = []
        self._open: set[int] = set()
        try:
            self._add(value, (), is_top=True)
        except RecursionError:
            raise NotFollowed("it is nested too deep") from None

    def fingerprint(self) -> str:
        """Paths are spelled in full and from the project's folder, so a move changes only one."""
        data = self._hash.hexdigest()
        if not self._paths:
            return data[:16]
        spellings = (
            [relative_path(path, self._found.project.folder) for path in self._paths],
            self._paths,
        )
        return "/".join(sha256(ascii([data, s]).encode()).hexdigest()[:16] for s in spellings)

    def _write(self, text: str) -> None:
        self._hash.update(b"%d:" % len(text))
        for start in range(0, len(text), _CHUNK):
            self._hash.update(text[start : start + _CHUNK].encode("utf-8", "surrogatepass"))

    def _add(self, value: Any, place: tuple[Any, ...], is_top: bool = False) -> None:
        kind = type(value)
        self.size += 1
        if kind is str:
            self._text(value)
        elif value is None or kind is bool or kind is float:
            self._write(f"{value!r} ")
        elif kind is int:
            self._write(f"{value:#x} ")
        elif not is_top and self._is_other(value, kind):
            self._add_other(value, kind, place)
        elif id(value) not in self._open:
            self._open.add(id(value))
            self._add_composite(value, kind, place)
            self._open.discard(id(value))

    def _is_other(self, value: Any, kind: type) -> bool:
        is_own = kind not in (list, dict, tuple) and self._found.project.has_class(kind)
        return is_own or id(value) in self._written or not is_data(kind)

    def _add_other(self, value: Any, kind: type, place: tuple[Any, ...]) -> None:
        if is_exception(value):
            raise NotFollowed("it holds an exception", is_loud=False)
        is_one_of_many = len(self.others) >= _OBJECTS_BY_NAME and kind in self._classes
        if not is_one_of_many or callable(value) or id(value) in self._written:
            self.others.append(("".join(f"[{step!r:.40}]" for step in place), value))
            self._classes.add(kind)
            self._write("?")
        elif self._found.project.has_class(kind) and id(value) not in self._open:
            self._open.add(id(value))
            counters = self._found.shared.counters
            self._add({n: v for n, v in own_attributes(value).items() if n not in counters}, place)
            if is_data(kind):
                self._add_composite(value, kind, place)
            self._open.discard(id(value))

    def _text(self, text: str) -> None:
        self.size += len(text) >> 10
        if len(text) < 2000:
            if "\\" in text and _WINDOWS_PATH.fullmatch(text):
                text = slashed(text)
            is_absolute = text[:1] == "/" or (text[1:3] == ":/" and os.path.isabs(text))
            if is_absolute and "/" in text[1:] and "\n" not in text and "\0" not in text:
                self._paths.append(text)
                text = "/"
            text = scrub(text, self._keys) if self._keys else text
            if (bare := harmless.without_place(text)) != text and self._may_pass_over(text):
                text = bare
        self._write(text)

    def _spend(self, items: int) -> None:
        self._items += items
        if self._items > MOST_ITEMS:
            raise NotFollowed(f"it has over {MOST_ITEMS:,} items")

    def _add_composite(self, value: Any, kind: type, place: tuple[Any, ...]) -> None:
        if issubclass(kind, MAPPINGS):
            self._spend(len(items := items_of(value)))
            self._write("{")
            for key, member in items:
                why = harmless.why_harmless(key, member) if type(key) is str else None
                if why == harmless.CREDENTIAL:
                    self._found.makeup.secrets += texts_in(member)
                elif not (why and self._may_pass_over(member)):
                    self._add(key, place)
                    self._add(
                        member, (*place, key if type(key) in (str, int) else len(self.others))
                    )
            self._write("}")
        elif base := next((b for b in (*SEQUENCES, set, frozenset) if issubclass(kind, b)), None):
            self._spend(base.__len__(value))
            items = list(base.__iter__(value))
            self._write("[")
            for number, item in enumerate(items if base in SEQUENCES else sorted(items, key=_rank)):
                self._add(item, (*place, number))
            self._write("]")
        elif issubclass(kind, bytes | bytearray):
            self.size += len(value) >> 10
            self._hash.update(value)
        elif is_from(kind, "numpy", "ndarray", "generic") and not issubclass(kind, float):
            self._add_array(value, place)
        elif is_from(kind, "pandas", "DataFrame", "Series", "Index"):
            self._add_frame(value, kind, place)
        else:
            self._add(_simpler(value, kind), place)

    def _add_array(self, array: Any, place: tuple[Any, ...]) -> None:
        self._write(str(array.shape))
        if array.dtype.hasobject or not array.shape:
            self._add(array.tolist(), place)
            return
        self.size += array.nbytes >> 10
        self._write(array.dtype.str)
        rows = max(1, _CHUNK // max(1, array[:1].nbytes))
        for start in range(0, len(array), rows):
            self._hash.update(array[start : start + rows].tobytes())

    def _add_frame(self, frame: Any, kind: type, place: tuple[Any, ...]) -> None:
        """By values alone, since dtypes and gaps are spelled otherwise in each pandas."""
        if is_from(kind, "pandas", "DataFrame"):
            self._add([frame.columns, frame.index], place)
            columns = [frame.iloc[:, number] for number in range(frame.shape[1])]
        else:
            columns = [frame, *([frame.index] if is_from(kind, "pandas", "Series") else [])]
        for column in columns:
            if getattr(column, "step", None):  # a RangeIndex
                self._add([column.start, column.stop, column.step], place)
            elif is_from(type(column.dtype), "numpy", "dtype") and column.dtype.kind in "biuf":
                self._add_array(column.to_numpy(), place)
            elif len(column) > MOST_ITEMS:
                self._spend(len(column))
            else:
                gaps = (
                    column.isna() if getattr(column, "nlevels", 1) == 1 else [False] * len(column)
                )
                cells = zip(column.tolist(), gaps, strict=True)
                self._add([None if is_gap else cell for cell, is_gap in cells], place)


def _rank(item: Any) -> str:
    """An order for a set's items that no hash seed changes."""
    kind = type(item)
    if kind in (tuple, frozenset):
        return str(sorted(map(_rank, item)) if kind is frozenset else list(map(_rank, item)))
    if kind in (str, bytes, int, float) or issubclass(kind, (PurePath, *BY_TEXT)):
        return ascii(item)
    return str(getattr(item, "__dict__", {}).get("_name_") or getattr(item, "__qualname__", ""))


def _simpler(value: Any, kind: type) -> Any:
    """A subclass, such as numpy's float64, counts by its value."""
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, int | float):
        return (int.__index__ if issubclass(kind, int) else float.__float__)(value)
    if issubclass(kind, string.Template):
        return value.template
    if kind is re.Pattern:
        return [value.pattern, value.flags]
    return slashed(str(value)) if issubclass(kind, Path) else str(value)
