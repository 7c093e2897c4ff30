"""Turns stored JSON back into values."""

from base64 import b64decode
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from evalckpt.errors import Damaged, EvalckptError, UnsupportedFormat
from evalckpt.records import objects
from evalckpt.records.encoding import MAX_BYTES, MAX_DEPTH, TAG, Packed
from evalckpt.records.tags import REBUILDERS, REGISTERED
from evalckpt.text import warn

ReadBlob = Callable[[str], bytes]

_parse = msgspec.json.Decoder().decode
_MAX_JSON_DEPTH = 3 * MAX_DEPTH + 8  # One level of a value takes up to three levels of JSON.


def _no_blobs(name: str) -> bytes:
    raise Damaged("A value names a blob where none can be.")


def unpack(
    json: bytes | msgspec.Raw,
    read_blob: ReadBlob = _no_blobs,
    fields: Collection[str] | None = None,
) -> Any:
    """Return a stored value. With `fields`, only those members of a dict are decoded."""
    data = bytes(json)
    tree = parsed(data)
    if fields is not None and type(tree) is dict and TAG not in tree:
        tree = {name: member for name, member in tree.items() if name in fields}
    return decode(tree, read_blob) if b'"$"' in data else tree


def restore(json: bytes | msgspec.Raw, read_blob: ReadBlob, name: str) -> Any:
    """Return a stored value for a task or a scorer, which expects the classes that were stored.

    If an instance comes back as plain data, a warning names it as a member of `name`.
    """
    data = bytes(json)
    if b'"$"' not in data:
        return parsed(data)
    decoder = _Decoder(read_blob)
    value = decoder.decode(parsed(data))
    if decoder.not_rebuilt:
        fields, why = decoder.not_rebuilt[-1]
        warn(f"{name}{_path_to(fields, value) or ''} comes back as plain data: {why}")
    return value


def reopen(packed: Packed, name: str = "The output") -> Any:
    """Return a packed value as it will be when it is read from the run."""
    if packed.is_flat:
        return _parse(packed.json)
    return restore(packed.json, packed.blobs.__getitem__, name)


def decode(tree: Any, read_blob: ReadBlob = _no_blobs) -> Any:
    """Return the value for JSON that has been parsed already."""
    return _Decoder(read_blob).decode(tree)


def parsed(data: bytes) -> Any:
    try:
        return _parse(data)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Damaged(f"A stored value is not valid JSON, or too deep: {error}") from error


def _path_to(wanted: Any, value: Any) -> str | None:
    """Return the subscripts that lead from `value` to the object `wanted`, if any do."""
    if value is wanted:
        return ""
    if (family := objects.family_of(type(value))) and family != "enum":
        value = objects.fields_of(value, family)
    if isinstance(value, dict | list | tuple):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            if (path := _path_to(wanted, member)) is not None:
                return f"[{key!r:.60}]{path}"
    return None


class _Decoder:
    def __init__(self, read_blob: ReadBlob) -> None:
        self._read_blob = read_blob
        self._bytes = 0
        # The fields of each instance that stayed plain data, and why. Outer instances come last.
        self.not_rebuilt: list[tuple[Any, str]] = []

    def decode(self, tree: Any) -> Any:
        try:
            return self.value(tree, 0)
        except EvalckptError:
            raise
        except Exception as error:  # A tag's members reach constructors that raise what they like.
            message = f"A stored value cannot be read: {type(error).__name__}: {error}"
            raise Damaged(message) from error

    def value(self, tree: Any, depth: int) -> Any:
        kind = type(tree)
        if kind is not list and kind is not dict:
            return tree
        if depth > _MAX_JSON_DEPTH:
            raise Damaged(f"A stored value is nested beyond the limit of {MAX_DEPTH} levels.")
        if kind is list:
            return [self.value(item, depth + 1) for item in tree]
        if TAG not in tree:
            return {name: self.value(member, depth + 1) for name, member in tree.items()}
        return self._tagged(tree[TAG], tree, depth + 1)

    def _blob(self, name: str) -> bytes:
        data = self._read_blob(name)
        self._bytes += len(data)
        if self._bytes > 2 * MAX_BYTES:
            raise Damaged("A stored value is beyond the limit of 1 GiB.")
        return data

    def _tagged(self, tag: str, tree: dict[str, Any], depth: int) -> Any:
        if tag == "json":
            if depth > 1:
                raise Damaged("A whole value's blob is named inside another value.")
            return self.value(_parse(self._blob(tree["blob"])), depth)
        if tag in ("text", "bytes"):
            data = self._blob(tree["blob"]) if "blob" in tree else b64decode(tree["v"])
            return data if tag == "bytes" else data.decode("utf-8", "surrogatepass")
        content = self.value(tree["v"], depth)
        if tag in REBUILDERS:
            return REBUILDERS[tag](content)
        if tag in _PLAIN:
            return _PLAIN[tag](content)
        if tag in objects.FAMILIES:
            state = self.value(tree.get("state"), depth)
            try:
                return objects.rebuild(tag, tree["class"], content, state)
            except objects.CannotRebuild as error:  # The data matters more than its class.
                self.not_rebuilt.append((content, str(error)))
                return content
        if tag.startswith(REGISTERED):
            return content
        raise UnsupportedFormat(
            f"A stored value has the unknown tag {tag!r:.60}. Upgrade evalckpt."
        )


_PLAIN: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "int": lambda text: int(text, 16),
    "float": float.fromhex,
    "unstored": lambda name: f"<{name}, not stored>",
}
