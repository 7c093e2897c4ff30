"""From users' rows to examples: keys, hashes, copies and shards."""

import copy
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from hashlib import sha256
from typing import Any

from evalckpt.errors import BadInput, Unstorable
from evalckpt.records.encoding import digest
from evalckpt.records.objects import family_of
from evalckpt.records.schema import Key
from evalckpt.records.tags import form_of
from evalckpt.text import encodable

KeyOption = str | Callable[[Any], Key] | None
Shard = tuple[int, int]
Entry = tuple[Key, str, str]  # key, the hash of the inputs, that of the whole or "" if the same

_ATOMS = frozenset({str, int, float, bool, bytes, type(None)})
_LONGEST_KEY = 16_000


class _FrameRows:
    """A pandas DataFrame, row by row. Iterating the frame itself gives its column names."""

    def __init__(self, frame: Any) -> None:
        if not frame.columns.is_unique:
            raise BadInput("The DataFrame has two columns of one name. Rename one.")
        # A named index, such as set_index("id") makes, holds data.
        named = any(n is not None and n not in frame.columns for n in frame.index.names)
        self._frame = frame.reset_index() if named else frame

    def __len__(self) -> int:
        return len(self._frame)

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        pandas = sys.modules["pandas"]
        for start in range(0, len(self), 1024):
            for row in self._frame.iloc[start : start + 1024].to_dict("records"):
                yield {k: None if v is pandas.NA or v is pandas.NaT else v for k, v in row.items()}


def as_rows(examples: Any) -> Iterable[Any]:
    if isinstance(examples, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _FrameRows(examples)
    if isinstance(examples, str | bytes) or hasattr(examples, "__fspath__"):
        raise BadInput("examples is a string or a path. For a file, pass read_dataset(path).")
    if isinstance(examples, Mapping):
        raise BadInput("examples is a mapping. Pass its values(), its items(), or one split of it.")
    if not isinstance(examples, Iterable) and not hasattr(examples, "__getitem__"):
        kind = type(examples).__name__
        raise BadInput(f"examples must be iterable, not of the type {kind}. Put them in a list.")
    return examples  # type: ignore[no-any-return]


def is_sequence(rows: Iterable[Any]) -> bool:
    """Whether the rows can be gone through once to check them, and again to run them."""
    if not isinstance(rows, Sized) or isinstance(rows, Iterator):
        return False
    # A wrapper such as a progress bar has a length, but may hold a generator.
    return (
        isinstance(rows, _FrameRows | set | frozenset)
        or hasattr(rows, "__getitem__")
        or (type(rows).__name__.startswith("dict_"))
    )


def as_key(key: Any, where: str = "The key") -> Key:
    if isinstance(key, str):
        text = str.__str__(key)
        if len(text) <= _LONGEST_KEY and encodable(text) == text:
            return text
        raise BadInput(f"{where} is over {_LONGEST_KEY:,} characters, or not valid Unicode.")
    if not isinstance(key, bool) and hasattr(key, "__index__"):
        if abs(number := operator.index(key)) < 1 << 256:
            return number
        raise BadInput(f"{where} is too large an integer. Use a str.")
    raise BadInput(f"{where} is {key!r:.60}, but a key must be a str or an int.")


def as_shard(shard: Any) -> Shard | None:
    if shard is None:
        return None
    if isinstance(shard, Sequence) and [type(n) for n in shard] == [int, int]:
        index, count = shard
        if 0 <= index < count:
            return index, count
    raise BadInput(f"shard must be (index, count) with 0 <= index < count, not {shard!r:.60}.")


def in_shard(key: Key, shard: Shard | None) -> bool:
    if shard is None:
        return True
    spelled = f"s{key}" if isinstance(key, str) else f"i{key}"
    return int.from_bytes(sha256(spelled.encode()).digest()[:8], "big") % shard[1] == shard[0]


def clone(value: Any) -> Any:
    """A copy that user code may change freely. What cannot be copied is shared."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is dict and {*map(type, value.values())} <= _ATOMS:
        return value.copy()
    try:
        return _clone(value, {})
    except RecursionError:
        return value


def _clone(value: Any, made: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in _ATOMS or id(value) in made:
        return made.get(id(value), value)
    if kind is dict:
        fields = made[id(value)] = {}
        fields.update((name, _clone(member, made)) for name, member in value.items())
    elif kind is list:
        items = made[id(value)] = []
        items.extend(_clone(item, made) for item in value)
    elif form_of(kind) or family_of(kind):
        try:
            made[id(value)] = copy.deepcopy(value)
        except Exception:  # A class's own copying may refuse in any way.
            return value
    return made.get(id(value), value)


def _field(example: Any, name: str, option: str, row: int) -> Any:
    try:
        is_mapping = type(example) is dict or isinstance(example, Mapping)
        return example[name] if is_mapping else getattr(example, name)
    except (KeyError, AttributeError):
        has = list(example)[:20] if isinstance(example, Mapping) else type(example).__name__
        raise BadInput(
            f"examples[{row}] has no field {name!r}, which {option}= names. "
            f"It {'has' if isinstance(has, list) else 'is a'} {has}."
        ) from None


def given(example: Any, inputs: Sequence[str], row: int = 0) -> dict[str, Any]:
    """What a task with `inputs` is given."""
    return {name: _field(example, name, "inputs", row) for name in inputs}


class Identifier:
    """Gives each row of one pass over a dataset its key and hashes."""

    def __init__(self, key: KeyOption, inputs: Sequence[str] | None = None) -> None:
        if not (key is None or isinstance(key, str) or callable(key)):
            raise BadInput(f"key must be a field name or a function, not {key!r:.60}.")
        self._key = str(key) if isinstance(key, str) else key
        self._inputs = inputs
        self._rows: dict[Key, int] = {}  # With no key, how often each hash has occurred.
        self._row = -1

    def hashes(self, example: Any) -> tuple[str, str]:
        """That of the task's inputs, and that of the whole example or "" if it is the same."""
        try:
            if self._inputs is None:
                return digest(example, ""), ""
            content = digest(given(example, self._inputs, self._row), "")
        except Unstorable as error:
            raise Unstorable(
                f"examples[{self._row}]{error} Or name the fields that the task needs with "
                "inputs=[...]: the others may then be anything."
            ) from None
        whole = digest(example, "", True)
        return content, "" if whole == content else whole

    def identify(self, example: Any) -> Entry:
        self._row += 1
        content, whole = self.hashes(example)
        if self._key is None:
            occurrence = self._rows[content] = self._rows.get(content, 0) + 1
            key = content if occurrence == 1 else f"{content}-{occurrence}"
        else:
            key = self._own_key(example)
        return key, content, whole

    def _own_key(self, example: Any) -> Any:
        option: Any = self._key
        if type(option) is not str:
            key = option(example)
        elif type(example) is not dict or (key := example.get(option)) is None:
            key = _field(example, option, "key", self._row)
        if not (type(key) is str and key.isascii() and len(key) <= _LONGEST_KEY):
            key = as_key(key, f"The key of examples[{self._row}]")
        if (first := self._rows.setdefault(key, self._row)) != self._row:
            raise BadInput(
                f"examples[{first}] and examples[{self._row}] have the same key {key!r:.80}. "
                "Make the keys unique, or leave key= out."
            )
        return key


def changed_row(number: int) -> BadInput:
    return BadInput(
        f"examples[{number}] was different when it was read again. Pass list(examples)."
    )


def second_pass(
    rows: Iterable[Any], entries: list[Entry], identifier: Identifier
) -> Iterator[tuple[Entry, Any]]:
    """Each row of a sequence with the entry that the first pass gave it."""
    if type(rows) in (list, tuple):
        yield from zip(entries, rows, strict=False)
        return
    # A lazy sequence makes its rows anew, and might make them differently.
    for number, (entry, row) in enumerate(zip(entries, rows, strict=False)):
        if identifier.identify(row) != entry:
            raise changed_row(number)
        yield entry, row
