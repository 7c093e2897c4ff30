"""Encodes values as JSON, either in the stored form or in the canonical form that is hashed."""

import math
from base64 import b64encode
from hashlib import sha256
from itertools import chain
from json import dumps
from typing import Any

import msgspec

from evalckpt.errors import Unstorable
from evalckpt.records import objects
from evalckpt.records.example_credentials import ExampleCredentials
from evalckpt.records.secrets import (
    HIDDEN,
    URL_PASSWORD,
    is_secret_name,
    is_secret_value,
    texts_in,
    without_url_password,
)
from evalckpt.records.tags import Form, form_of

TAG = "$"
BLOB_BYTES = 16 << 10  # A string or bytes of at least this size is stored as a blob.
INLINE_BYTES = 64 << 10  # A whole value becomes a blob if its JSON is still this large.
MAX_BYTES = 1 << 30
MAX_DEPTH = 100
MAX_ITEMS = 10_000_000
HASH_DIGITS = 24

# An object with a "#" member could be mistaken for the start of a line.
_RESERVED = frozenset({TAG, "#"})
_LARGEST_INT = (1 << 63) - 1
_JSON_LEVELS = 50  # well within the depth that can be stored
_MANY_ITEMS = 1000
_MANY_BYTES = 16 << 20
_stored_json = msgspec.json.Encoder().encode
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class Packed(msgspec.Struct, frozen=True, gc=False):
    """A value in stored form: its JSON, and the blobs that the JSON names."""

    json: bytes
    blobs: dict[str, bytes]  # by content hash
    is_flat: bool = False  # whether it is a string, or a dict of scalars, with no tag
    text: str | None = None  # the value itself, where it is a string


NOTHING = Packed(b"null", {})


class _Refusal(Exception):
    """Says that a value cannot be stored. Each enclosing container adds its key to `path`."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.path: list[object] = []


def _is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


class Encoder:
    """Turns one value into a tree of JSON types.

    With `canonical`, the tree is the form that is hashed. With `blobs`, large strings and bytes are
    moved into that dict. With `lenient`, a placeholder stands in for what cannot be stored. With
    `secrets`, credentials are left out of the tree and appended to that list. With `credentials`,
    the value is an example, whose credentials are replaced by `HIDDEN`.
    """

    def __init__(
        self,
        *,
        canonical: bool = False,
        blobs: dict[str, bytes] | None = None,
        lenient: bool = False,
        secrets: list[str] | None = None,
        credentials: ExampleCredentials | None = None,
    ) -> None:
        self._canonical = canonical
        self._blobs = blobs
        self._lenient = lenient
        self._secrets = secrets
        self._credentials = credentials
        self._ancestors: set[int] = set()
        self._items = 0
        self._bytes = 0
        self._cycles = 0
        # A large container that occurs again is counted but not walked again. A value that repeats
        # one container exponentially often therefore reaches a limit quickly.
        self._walked: dict[tuple[int, int], tuple[Any, Any, int, int]] = {}

    def encode(self, value: Any, name: str) -> Any:
        try:
            return self._member(None, value, 0)
        except _Refusal as refusal:
            steps = [f"[{step!r:.60}]" for step in reversed(refusal.path) if step is not None]
            path = "".join(steps[:8]) + ("..." if len(steps) > 8 else "")
            raise Unstorable(f"{name}{path} cannot be stored: {refusal.reason}") from None

    def _member(self, step: object, value: Any, depth: int) -> Any:
        kind = type(value)
        try:
            if kind is str:
                return self._text(value)
            if value is None or kind is bool:
                return value
            if kind is int:
                if abs(value) <= _LARGEST_INT:
                    return value
                return {TAG: "int", "v": self._counted(hex(value))}
            if kind is float:
                if math.isfinite(value) and not self._canonical:
                    return value
                return {TAG: "float", "v": value.hex()}
            if kind is bytes:
                return self._binary("bytes", value)
            return self._container(value, depth)
        except _Refusal as refusal:
            if self._lenient and (step is None or self._items <= MAX_ITEMS):
                return {TAG: "unstored", "v": kind.__qualname__}
            refusal.path.append(step)
            raise

    def _text(self, text: str) -> Any:
        if self._secrets is not None and "://" in text:
            text = self._without_passwords(text, self._secrets)
        if (self._blobs is None or len(text) < BLOB_BYTES) and _is_utf8(text):
            return self._counted(text)
        return self._binary("text", text.encode("utf-8", "surrogatepass"))

    def _without_passwords(self, text: str, secrets: list[str]) -> str:
        secrets.extend(password for _, password in URL_PASSWORD.findall(text))
        return without_url_password(text)

    def _counted(self, text: str) -> str:
        # Escapes can make a text six times as long, which matters only near the limit.
        self._count_size(0, len(text if self._bytes < _MANY_BYTES else _stored_json(text)))
        return text

    def _binary(self, tag: str, data: bytes) -> Any:
        self._count_size(0, len(data))
        if self._canonical:
            return {TAG: tag, "v": sha256(data).hexdigest()}
        if self._blobs is not None and len(data) >= BLOB_BYTES:
            return _blob(tag, data, self._blobs)
        return {TAG: tag, "v": b64encode(data).decode()}

    def _count_size(self, items: int, size: int) -> None:
        self._items += items
        self._bytes += size
        if self._items > MAX_ITEMS:
            raise _Refusal(f"it has over {MAX_ITEMS:,} items. Use an array, or store less.")
        if self._bytes > MAX_BYTES:
            raise _Refusal("it is over 1 GiB. Save it to a file and store the path.")

    def _container(self, value: Any, depth: int) -> Any:
        if id(value) in self._ancestors:
            self._cycles += 1
            raise _Refusal("it contains itself. Break the cycle.")
        if depth >= MAX_DEPTH:
            raise _Refusal(f"it is nested over {MAX_DEPTH} levels deep. Flatten it.")
        if self._walked and (walked := self._walked.get((id(value), depth))):
            self._count_size(*walked[2:])
            return walked[1]
        items, size, cycles = self._items, self._bytes, self._cycles
        self._ancestors.add(id(value))
        try:
            if type(value) is list:
                self._count_size(len(value), 0)
                tree = [self._member(i, item, depth + 1) for i, item in enumerate(value)]
            elif type(value) is dict:
                tree = self._dict(value, depth + 1)
            else:
                tree = self._tagged(value, depth)
        finally:
            self._ancestors.discard(id(value))
        if self._items - items > _MANY_ITEMS and self._cycles == cycles:
            # The value is kept alive, so that its id is not reused.
            self._walked[id(value), depth] = value, tree, self._items - items, self._bytes - size
        return tree

    def _dict(self, value: dict[Any, Any], depth: int) -> Any:
        self._count_size(len(value), 0)
        value = self._without_secrets(value)
        if all(type(k) is str and k not in _RESERVED and _is_utf8(k) for k in value):
            return {self._counted(k): self._member(k, v, depth) for k, v in value.items()}
        pairs = [[self._member(k, k, depth), self._member(k, v, depth)] for k, v in value.items()]
        return {TAG: "dict", "v": sorted(pairs, key=_sorted_json) if self._canonical else pairs}

    def _without_secrets(self, value: Any) -> Any:
        if self._secrets is None:
            return self._credentials.hide(value) if self._credentials else value
        hidden = [k for k, v in value.items() if is_secret_name(k) or is_secret_value(v)]
        self._secrets += [text for k in hidden for text in texts_in(value[k])]
        return {k: v for k, v in value.items() if k not in hidden}

    def _form_of(self, kind: type) -> Form | None:
        return form_of(kind)

    def _fields_of(self, value: Any, family: str) -> Any:
        return objects.fields_of(value, family)

    def _tagged(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if self._secrets is not None and is_secret_value(value):
            self._secrets += texts_in(value)
            return HIDDEN
        if form := self._form_of(kind):
            if form.tag == "ordereddict":
                value = self._without_secrets(value)
            try:
                reduced = form.reduce(value)
            except Exception as error:
                raise _Refusal(f"encoding it raised {type(error).__name__}: {error}") from error
            if form.tag == "image" and self._canonical:
                reduced.pop()  # The image file's metadata is not hashed.
            tree = self._member(None, reduced, depth + (type(reduced) not in (list, dict)))
            if kind in (set, frozenset) and type(tree) is list:
                tree.sort(key=_sorted_json)
            return {TAG: form.tag, "v": tree}
        family = objects.family_of(kind)
        if family is None and self._credentials and is_secret_value(value):
            self._credentials.note(value)
            return HIDDEN
        if family is None:
            raise _Refusal(
                f"a {kind.__qualname__} has no stable form. Convert it to plain data, or "
                "call evalckpt.register_type for its class."
            )
        fields = self._fields_of(value, family)
        tree = {TAG: family, "v": self._member(None, fields, depth + (family == "enum"))}
        if self._canonical:
            # The module's name is left out, since it is `__main__` when the file is run directly.
            return {**tree, "class": kind.__name__}
        if state := objects.state_of(value, family):
            # Private attributes often hold a client or a cache, so they are stored leniently.
            encoder = Encoder(lenient=True, secrets=self._secrets, credentials=self._credentials)
            tree["state"] = encoder._member(None, state, depth)
        return {**tree, "class": objects.class_name(kind)}


def _blob(tag: str, data: bytes, blobs: dict[str, bytes]) -> dict[str, Any]:
    name = sha256(data).hexdigest()
    blobs[name] = data
    return {TAG: tag, "blob": name}


def is_flat(value: Any) -> bool:
    """Whether the value is a small dict of plain scalars, which neither form needs to convert."""
    if type(value) is not dict or len(value) > _MANY_ITEMS or TAG in value or "#" in value:
        return False
    for name, member in value.items():
        if type(name) is not str:
            return False
        if type(member) is str:
            if len(member) >= INLINE_BYTES:
                return False
        elif type(member) is int:
            if not -_LARGEST_INT <= member <= _LARGEST_INT:
                return False
        elif member is not None and type(member) is not bool:
            return False
    return True


def pack(
    value: Any, name: str, lenient: bool = False, credentials: ExampleCredentials | None = None
) -> Packed:
    """Return a value's stored form. `name` is what an error message calls the value."""
    text = value if type(value) is str else None
    if is_flat(value) if text is None else len(text) < BLOB_BYTES:
        try:
            json = _stored_json(credentials.hide(value) if credentials and text is None else value)
            if len(json) < BLOB_BYTES:
                return Packed(json, {}, True, text)
        except UnicodeEncodeError:
            pass
    blobs: dict[str, bytes] = {}
    encoder = Encoder(blobs=blobs, lenient=lenient, credentials=credentials)
    json = _stored_json(encoder.encode(value, name))
    if len(json) > MAX_BYTES:
        raise Unstorable(f"{name} cannot be stored: it is over 1 GiB. Store less.")
    if len(json) >= INLINE_BYTES:
        json = _stored_json(_blob("json", json, blobs))
    return Packed(json, blobs, False, text)


def pack_json(value: Any, name: str) -> Packed:
    """Quickly return the stored form of a value that was parsed from JSON.

    What is nested too deeply to store becomes text, so this refuses nothing but sheer size.
    """
    try:
        json = _stored_json(value)
        is_small = len(json) < BLOB_BYTES and json.count(b"[") + json.count(b"{") < _JSON_LEVELS
        if is_small and b'"$"' not in json and b'"#"' not in json:
            return Packed(json, {}, True, None)
    except (ValueError, OverflowError, RecursionError):
        pass  # The general way below deals with each of these.
    return pack(_shallow(value, _JSON_LEVELS), name, lenient=True)


def _shallow(value: Any, levels: int) -> Any:
    if not isinstance(value, dict | list):
        return value
    if not levels:
        return dumps(value)
    if isinstance(value, list):
        return [_shallow(item, levels - 1) for item in value]
    return {name: _shallow(member, levels - 1) for name, member in value.items()}


def digest(
    value: Any,
    name: str = "the value",
    lenient: bool = False,
    credentials: ExampleCredentials | None = None,
) -> str:
    """Hash a value's canonical form. Equal values of the same types have the same hash."""
    if type(value) is str or is_flat(value):
        try:
            flat = credentials.hide(value) if credentials and type(value) is dict else value
            return sha256(_sorted_json(flat)).hexdigest()[:HASH_DIGITS]
        except UnicodeEncodeError:
            pass
    encoder = Encoder(canonical=True, lenient=lenient, credentials=credentials)
    return digest_tree(encoder.encode(value, name))


def flat_digests(
    values: list[Any], credentials: ExampleCredentials | None = None
) -> list[str] | None:
    """Return each value's `digest` quickly if all are dicts of plain scalars, or else None."""
    if set(map(type, values)) != {dict} or max(map(len, values)) > _MANY_ITEMS:
        return None
    names, members = set().union(*values), list(chain.from_iterable(map(dict.values, values)))
    kinds = set(map(type, members))
    if set(map(type, chain.from_iterable(values))) != {str} or names & _RESERVED:
        return None
    if not kinds <= {str, int, bool, type(None)} or (
        int in kinds and any(type(m) is int and abs(m) > _LARGEST_INT for m in members)
    ):
        return None
    values = credentials.hide_in_all(values, names) if credentials else values
    try:
        return [sha256(json).hexdigest()[:HASH_DIGITS] for json in map(_sorted_json, values)]
    except UnicodeEncodeError:
        return None


def digest_tree(tree: Any) -> str:
    return sha256(_sorted_json(tree)).hexdigest()[:HASH_DIGITS]
