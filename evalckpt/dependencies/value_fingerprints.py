"""Fingerprints a whole value: hashes plain data, and queues the members of other objects."""

import argparse
import ast
import datetime as dt
import enum
import re
import sys
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from evalckpt.dependencies import calls, classes, libraries, members, outline, search
from evalckpt.dependencies.data import DataHash, NotFollowed
from evalckpt.dependencies.findings import Findings, Reading, Reference
from evalckpt.dependencies.fingerprints import CODE, SETTINGS, Declared
from evalckpt.dependencies.members import MAPPINGS, is_data, items_of
from evalckpt.dependencies.origins import looks_volatile
from evalckpt.dependencies.project import namespace_of
from evalckpt.records.encoding import Encoder, digest, digest_tree

# Up to this size, each entry of a dict is a separate dependency that a message can name.
_MAX_NAMED_ENTRIES = 100
_MAX_LOOKED_UP_ENTRIES = 2000  # the same limit, for a dict that is only read by key
_MAX_DEPTH = 12
_LARGE = 20_000  # Data of this size is hashed once, and not again in each pass.
_MAY_BE_VOLATILE = (str, int, float, PurePath, UUID, dt.date)
_VOLATILE = "it differs at each start"
_INTROSPECTION = ("__doc__", "getdoc", "signature", "__annotations__", "get_type_hints")


def read(found: Findings, reading: Reading) -> None:
    """Fingerprint a queued value according to its type."""
    ref, is_looked_up, is_described, is_callee = reading
    value, kind = ref.value, type(ref.value)
    is_described = is_described or (
        not is_callee and any(map(found.may_be_accessed, _INTROSPECTION))
    )
    if found.is_excluded(ref):
        return
    if len(ref.holders) > _MAX_DEPTH:
        found.note_unfollowed(ref.label, "it is nested too deeply")
    elif value is members.ABSENT:
        found.add(ref.key, ref.label, "absent")
    elif issubclass(kind, enum.Enum):
        own = members.own_attributes(value)
        _hash(found, ref._replace(value=[own["_name_"], own["_value_"]]), False)
        classes.read_members(found, ref, kind)
    elif is_data(kind):
        classes.read_members(found, ref, kind)
        is_read = _read_entries(found, ref, is_looked_up, is_described)
        if not is_read and not _read_volatile(found, ref):
            _hash(found, ref, is_described)
    elif issubclass(kind, ModuleType):
        _read_module(found, ref)
    elif issubclass(kind, type):
        classes.read_class(found, ref, is_described)
    elif issubclass(kind, Declared):
        encoder = Encoder(canonical=True, lenient=True, secrets=found.dependencies.secrets)
        fingerprint = digest_tree(encoder.encode(value.settings(), "the settings"))
        found.add(SETTINGS if ref.key == CODE else ref.key, ref.label or SETTINGS, fingerprint)
        found.dependencies.declared.append(value)
        classes.read_members(found, ref, kind)
        for name, function in value._functions().items():
            found.read(ref.member(function, name, f".{name}"))
    elif calls.is_function(value) and not is_callee:
        calls.call(found, ref, [])
        if is_described:
            classes.describe(found, ref)
    elif issubclass(kind, argparse.Namespace | SimpleNamespace) or found.project.has_class(kind):
        _read_instance(found, ref, is_described)
    else:
        for member in libraries.look_into(ref, found):
            found.read(member, is_described=is_described or callable(member.value))


def _read_entries(found: Findings, ref: Reference, is_looked_up: bool, is_described: bool) -> bool:
    """Fingerprint a small mapping entry by entry. Returns False for any other value."""
    value, limit = ref.value, _MAX_LOOKED_UP_ENTRIES if is_looked_up else _MAX_NAMED_ENTRIES
    if not issubclass(type(value), MAPPINGS) or len(ref.holders) > 3:
        return False
    items = items_of(value)
    if len(items) > limit or any(type(key) not in (str, int) for key, _ in items):
        return False
    if any(members.is_exception(member) for _, member in items):
        return False
    entries = {k: ref.item(v, k) for k, v in items if (id(value), k) not in found.shared.places}
    entries = {key: entry for key, entry in entries.items() if not found.is_excluded(entry)}
    if not is_looked_up or type(value) is not dict:
        found.add(ref.key, ref.label, digest(list(entries)))
    for entry in entries.values():
        found.read(entry, is_described=is_described)
    return True


def _read_volatile(found: Findings, ref: Reference) -> bool:
    """Fingerprint a value that differs at each start by the expression that created it.

    Returns False for any other value.
    """
    value = ref.value
    is_from_an_attempt = found.shared.is_for_steps and not found.shared.may_exclude(value)
    if is_from_an_attempt or not issubclass(type(value), _MAY_BE_VOLATILE):
        return False
    origin = found.shared.origins.volatile_expression(
        ref.homes, ref.kind, ref.word, value, ref.line
    )
    if not ((origin or looks_volatile(value)) and found.shared.may_exclude(value)):
        return False
    if origin:
        # The stable parts of the value still count, such as the words around a date.
        is_prose = type(value) is str and value.count(" ") > 8
        words = re.sub(r"\S*\d\S*|\b[A-Z][a-z]+\b", "", value) if is_prose else ""
        found.add(ref.key, ref.label, digest([outline.hash_of(origin[0]), words]))
        if type(value) is str and "argv" in ast.dump(origin[0]):  # The walk does not follow it.
            undated = found.shared.variation.undated(value)
            found.add(f"{ref.key} undated", ref.label, digest(undated)[:16])
        found.expressions.append((*origin, ref))
    found.exclude(ref.label, _VOLATILE)
    return True


def _hash(found: Findings, ref: Reference, is_described: bool) -> None:
    value, shared = ref.value, found.shared
    if not found.hashes_large_values and sys.getsizeof(value) > _LARGE:
        return
    hashed: Any = shared.hashes.get(id(value), [None])[0]
    try:
        hashed = hashed or DataHash(value, found)
    except NotFollowed as error:
        hashed = error
    if isinstance(hashed, NotFollowed) or hashed.size > _LARGE:
        shared.hashes[id(value)] = hashed, value  # Keeping the value stops its id being reused.
    if isinstance(hashed, NotFollowed):
        found.note_unfollowed(ref.label, str(hashed), is_loud=hashed.is_loud)
        return
    found.add(ref.key, ref.label, hashed.fingerprint())
    for place, other in hashed.others:
        found.read(ref.member(other, "", place), is_described=is_described)


def _read_module(found: Findings, ref: Reference) -> None:
    namespace = namespace_of(ref.value)
    if not found.project.has_namespace(namespace):
        found.note_library(namespace.get("__name__"))
        return
    for name, value in sorted(namespace.items()):
        is_public = not name.startswith("_") and not issubclass(type(value), ModuleType)
        if is_public and (variable := found.in_module(ref, name)):
            found.read(variable)


def _read_instance(found: Findings, ref: Reference, is_described: bool) -> None:
    kind = type(ref.value)
    attributes = list(members.own_attributes(ref.value))
    if search.has_library_base(kind, found.project):
        found.holders.append(ref)
        if found.is_inside:  # The library's own attributes may change as it works.
            named = classes.names_used_by(kind, found.project)
            attributes = [name for name in attributes if name in named]
    taken = (calls.attribute(found, ref, name) for name in attributes)
    held = [member for member in taken if member and not found.is_excluded(member)]
    # The set of names counts only for a record, whose fields are all passed on. Any other object
    # may gain attributes as it works.
    is_record = not found.project.has_class(kind) or members.fields_of(kind)
    names = sorted(member.word for member in held) if is_record else []
    found.add(ref.key, ref.label or CODE, digest(names))
    for member in held:
        found.read(member, is_described=is_described)
    classes.read_members(found, ref, kind, is_described)
