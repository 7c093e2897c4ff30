"""Hashes plain data in one pass: numbers, strings, containers, arrays and data frames."""

import os
import re
import string
from hashlib import sha256
from pathlib import Path, PurePath
from typing import Any

from evalckpt.dependencies import operational
from evalckpt.dependencies.findings import Findings
from evalckpt.dependencies.members import (
    HASHED_AS_TEXT,
    MAPPINGS,
    SEQUENCES,
    is_data,
    is_exception,
    is_from,
    items_of,
    own_attributes,
)
from evalckpt.fs.system import relative_path, slashed
from evalckpt.records.secrets import scrub, texts_in

_MAX_ITEMS = 2_000_000
_MAX_SEARCHED_TEXTS = 2000  # texts searched for today's date. A long text counts as several.
_CHUNK = 1 << 22
# A path that starts with a drive or ends in a file name. Any other text with backslashes may be
# LaTeX or a regular expression.
_WINDOWS_PATH = re.compile(r"[A-Za-z]:\\[^\n]*|[\w.-]+([\\/][\w .-]+)+\.\w{1,8}")
_MAX_FOLLOWED_OBJECTS = 50  # Further objects in the same container are hashed as data.


class NotFollowed(Exception):
    """A value cannot be hashed, for the reason in the message.

    If `is_loud`, the user is told at each start, and otherwise only in a dry run.
    """

    def __init__(self, why: str, is_loud: bool = True) -> None:
        super().__init__(why)
        self.is_loud = is_loud


class DataHash:
    """The hash of a value. Objects in it that are not plain data are listed in `others`.

    Each of those comes with its place in the value, so that the caller can follow it. If
    `is_undated`, the hash leaves out the dates and ids that the program has put into texts.
    """

    def __init__(self, value: Any, found: Findings, is_undated: bool = False) -> None:
        self.others: list[tuple[str, Any]] = []
        self.size = 0  # the number of items plus the number of kilobytes
        self._items = 0
        self._value, self._found = value, found
        self._is_undated = is_undated
        self._has_dates = False
        self._texts_to_search = 0 if found.shared.is_for_steps else _MAX_SEARCHED_TEXTS
        self._keys = found.shared.keys
        self._may_exclude = found.shared.may_exclude
        self._written = found.shared.containers | {holder for holder, _ in found.shared.places}
        self._classes: set[type] = set()
        self._hash = sha256()
        self._paths: list[str] = []
        self._ancestors: set[int] = set()  # the ids of the containers being hashed, to stop cycles
        try:
            self._add(value, (), is_top=True)
        except RecursionError:
            raise NotFollowed("it is nested too deeply") from None

    def fingerprint(self) -> str:
        """The hash in each of its spellings, of which only one has to match.

        A value that holds today's date also has spellings without it, which match on a later day.
        """
        spellings = self._spellings()
        if self._has_dates:
            undated = DataHash(self._value, self._found, is_undated=True)._spellings()
            spellings = [*[*spellings, ""][:2], *undated]
        return "/".join(spellings)

    def _spellings(self) -> list[str]:
        """The hash, in two spellings if the value holds absolute paths.

        One spelling has the paths relative to the project's folder, and the other has them in full.
        Moving the project then changes only one of the two.
        """
        data = self._hash.hexdigest()
        if not self._paths:
            return [data[:16]]
        spellings = (
            [relative_path(path, self._found.project.folder) for path in self._paths],
            self._paths,
        )
        return [sha256(ascii([data, s]).encode()).hexdigest()[:16] for s in spellings]

    def _write(self, text: str) -> None:
        self._hash.update(b"%d:" % len(text))
        for start in range(0, len(text), _CHUNK):
            self._hash.update(text[start : start + _CHUNK].encode("utf-8", "surrogatepass"))

    def _add(self, value: Any, place: tuple[Any, ...], is_top: bool = False) -> None:
        kind = type(value)
        self.size += 1
        if kind is str:
            self._add_text(value)
        elif value is None or kind is bool or kind is float:
            self._write(f"{value!r} ")
        elif kind is int:
            self._write(f"{value:#x} ")
        elif not is_top and self._is_other(value, kind):
            self._add_other(value, kind, place)
        elif id(value) not in self._ancestors:
            self._ancestors.add(id(value))
            self._add_composite(value, kind, place)
            self._ancestors.discard(id(value))

    def _is_other(self, value: Any, kind: type) -> bool:
        """Whether a nested value is state or an object, and so is not hashed as plain data."""
        is_from_project = kind not in (list, dict, tuple) and self._found.project.has_class(kind)
        return is_from_project or id(value) in self._written or not is_data(kind)

    def _add_other(self, value: Any, kind: type, place: tuple[Any, ...]) -> None:
        if is_exception(value):
            raise NotFollowed("it holds an exception", is_loud=False)
        is_one_of_many = len(self.others) >= _MAX_FOLLOWED_OBJECTS and kind in self._classes
        if not is_one_of_many or callable(value) or id(value) in self._written:
            self.others.append(("".join(f"[{index!r:.40}]" for index in place), value))
            self._classes.add(kind)
            self._write("?")
        elif self._found.project.has_class(kind) and id(value) not in self._ancestors:
            self._ancestors.add(id(value))
            counters = self._found.shared.counters
            self._add({n: v for n, v in own_attributes(value).items() if n not in counters}, place)
            if is_data(kind):
                self._add_composite(value, kind, place)
            self._ancestors.discard(id(value))

    def _add_text(self, text: str) -> None:
        """Hash a string, without credentials or a server's address. Paths are hashed separately."""
        self.size += len(text) >> 10
        if self._texts_to_search > 0:
            self._texts_to_search -= 1 + (len(text) >> 8)
            if (variation := self._found.shared.variation).is_dated(text):
                self._has_dates = True
                text = variation.undated(text) if self._is_undated else text
        if len(text) < 2000:
            if "\\" in text and _WINDOWS_PATH.fullmatch(text):
                text = slashed(text)
            is_absolute = text[:1] == "/" or (text[1:3] == ":/" and os.path.isabs(text))
            if is_absolute and "/" in text[1:] and "\n" not in text and "\0" not in text:
                self._paths.append(text)
                text = "/"
            text = scrub(text, self._keys) if self._keys else text
            if (bare := operational.without_location(text)) != text and self._may_exclude(text):
                text = bare
        self._write(text)

    def _count_items(self, items: int) -> None:
        self._items += items
        if self._items > _MAX_ITEMS:
            raise NotFollowed(f"it has over {_MAX_ITEMS:,} items")

    def _add_composite(self, value: Any, kind: type, place: tuple[Any, ...]) -> None:
        if issubclass(kind, MAPPINGS):
            self._count_items(len(items := items_of(value)))
            self._write("{")
            for key, member in items:
                why = operational.why_operational(key, member) if type(key) is str else None
                if why == operational.CREDENTIAL:
                    self._found.dependencies.secrets += texts_in(member)
                elif not (why and self._may_exclude(member)):
                    self._add(key, place)
                    self._add(
                        member, (*place, key if type(key) in (str, int) else len(self.others))
                    )
            self._write("}")
        elif base := next((b for b in (*SEQUENCES, set, frozenset) if issubclass(kind, b)), None):
            self._count_items(base.__len__(value))
            items = list(base.__iter__(value))
            self._write("[")
            for number, item in enumerate(
                items if base in SEQUENCES else sorted(items, key=_sort_key)
            ):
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
            self._add(_as_builtin(value, kind), place)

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
        """Hash only the values, since dtypes and missing values differ between pandas versions."""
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
            elif len(column) > _MAX_ITEMS:
                self._count_items(len(column))
            else:
                missing = (
                    column.isna() if getattr(column, "nlevels", 1) == 1 else [False] * len(column)
                )
                cells = zip(column.tolist(), missing, strict=True)
                self._add([None if is_missing else cell for cell, is_missing in cells], place)


def _sort_key(item: Any) -> str:
    """Orders a set's items independently of the hash seed."""
    kind = type(item)
    if kind in (tuple, frozenset):
        return str(
            sorted(map(_sort_key, item)) if kind is frozenset else list(map(_sort_key, item))
        )
    if kind in (str, bytes, int, float) or issubclass(kind, (PurePath, *HASHED_AS_TEXT)):
        return ascii(item)
    return str(getattr(item, "__dict__", {}).get("_name_") or getattr(item, "__qualname__", ""))


def _as_builtin(value: Any, kind: type) -> Any:
    """Convert a value, such as numpy's float64 or a `Path`, to the builtin that it stands for."""
    if issubclass(kind, str):
        return str.__str__(value)
    if issubclass(kind, int | float):
        return (int.__index__ if issubclass(kind, int) else float.__float__)(value)
    if issubclass(kind, string.Template):
        return value.template
    if kind is re.Pattern:
        return [value.pattern, value.flags]
    return slashed(str(value)) if issubclass(kind, Path) else str(value)
