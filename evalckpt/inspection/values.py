"""Reading a value whole: data is hashed, and objects are opened."""

import argparse
import datetime as dt
import enum
import re
import sys
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any
from uuid import UUID

from evalckpt.inspection import calls, classes, libraries, members, outline
from evalckpt.inspection.data import DataHash, NotFollowed
from evalckpt.inspection.findings import Findings, Reading, Spot
from evalckpt.inspection.makeup import CODE, SETTINGS, Declared
from evalckpt.inspection.members import MAPPINGS, is_data, items_of
from evalckpt.inspection.origins import looks_fresh
from evalckpt.inspection.project import namespace_of
from evalckpt.records.encoding import Encoder, digest, digest_tree

_NAMED_ENTRIES = 100  # A dict up to this size has a part for each entry, so a message can name it.
_LOOKED_UP_ENTRIES = 2000
_DEEPEST = 12
_LARGE = 20_000  # Data of this size is hashed once, and not again in each pass.
_MAY_BE_FRESH = (str, int, float, PurePath, UUID, dt.date)
_FRESH = "it differs at each start"
_INTROSPECTION = ("__doc__", "getdoc", "signature", "__annotations__", "get_type_hints")


def read(found: Findings, reading: Reading) -> None:
    spot, is_looked_up, is_described, is_callee = reading
    value, kind = spot.value, type(spot.value)
    is_described = is_described or (not is_callee and any(map(found.may_be_taken, _INTROSPECTION)))
    if found.is_passed_over(spot):
        return
    if len(spot.holders) > _DEEPEST:
        found.cannot_see(spot.label, "it lies too deep")
    elif value is members.ABSENT:
        found.add(spot.key, spot.label, "absent")
    elif issubclass(kind, enum.Enum):
        own = members.own_attributes(value)
        _hash(found, spot._replace(value=[own["_name_"], own["_value_"]]), False)
        classes.read_members(found, spot, kind)
    elif is_data(kind):
        classes.read_members(found, spot, kind)
        if not _read_entries(found, spot, is_looked_up, is_described) and not _is_fresh(
            found, spot
        ):
            _hash(found, spot, is_described)
    elif issubclass(kind, ModuleType):
        _read_module(found, spot)
    elif issubclass(kind, type):
        classes.read_class(found, spot, is_described)
    elif issubclass(kind, Declared):
        encoder = Encoder(canonical=True, lenient=True, secrets=found.makeup.secrets)
        fingerprint = digest_tree(encoder.encode(value.settings(), "the settings"))
        found.add(SETTINGS if spot.key == CODE else spot.key, spot.label or SETTINGS, fingerprint)
        classes.read_members(found, spot, kind)
        for name, function in value._functions().items():
            found.read(spot.member(function, name, f".{name}"))
    elif calls.is_function(value) and not is_callee:
        calls.call(found, spot, [])
        if is_described:
            classes.describe(found, spot)
    elif issubclass(kind, argparse.Namespace | SimpleNamespace) or found.project.has_class(kind):
        _read_instance(found, spot, is_described)
    else:
        for member in libraries.look_into(spot, found):
            found.read(member, is_described=is_described or callable(member.value))


def _read_entries(found: Findings, spot: Spot, is_looked_up: bool, is_described: bool) -> bool:
    """Reads a small mapping entry by entry. Returns whether it was one."""
    value, most = spot.value, _LOOKED_UP_ENTRIES if is_looked_up else _NAMED_ENTRIES
    if not issubclass(type(value), MAPPINGS) or len(spot.holders) > 3:
        return False
    items = items_of(value)
    if len(items) > most or any(type(key) not in (str, int) for key, _ in items):
        return False
    if any(members.is_exception(member) for _, member in items):
        return False
    entries = {k: spot.item(v, k) for k, v in items if (id(value), k) not in found.shared.places}
    entries = {key: entry for key, entry in entries.items() if not found.is_passed_over(entry)}
    if not is_looked_up or type(value) is not dict:
        found.add(spot.key, spot.label, digest(list(entries)))
    for entry in entries.values():
        found.read(entry, is_described=is_described)
    return True


def _is_fresh(found: Findings, spot: Spot) -> bool:
    value = spot.value
    is_made_by_a_try = found.shared.is_for_steps and not found.shared.may_pass_over(value)
    if is_made_by_a_try or not issubclass(type(value), _MAY_BE_FRESH):
        return False
    formula = found.shared.origins.formula(spot.homes, spot.kind, spot.word, value, spot.line)
    if not ((formula or looks_fresh(value)) and found.shared.may_pass_over(value)):
        return False
    if formula:
        # What else goes into it still counts, such as the words around a date.
        is_prose = type(value) is str and value.count(" ") > 8
        words = re.sub(r"\S*\d\S*|\b[A-Z][a-z]+\b", "", value) if is_prose else ""
        found.add(spot.key, spot.label, digest([outline.hash_of(formula[0]), words]))
        found.formulas.append((*formula, spot))
    found.pass_over(spot.label, _FRESH)
    return True


def _hash(found: Findings, spot: Spot, is_described: bool) -> None:
    value, shared = spot.value, found.shared
    if not found.wants_values and sys.getsizeof(value) > _LARGE:
        return
    hashed: Any = shared.hashes.get(id(value), [None])[0]
    try:
        hashed = hashed or DataHash(value, found)
    except NotFollowed as error:
        hashed = error
    if isinstance(hashed, NotFollowed) or hashed.size > _LARGE:
        shared.hashes[id(value)] = hashed, value  # The value is held, so no other takes its id.
    if isinstance(hashed, NotFollowed):
        found.cannot_see(spot.label, str(hashed), is_loud=hashed.is_loud)
        return
    found.add(spot.key, spot.label, hashed.fingerprint())
    for place, other in hashed.others:
        found.read(spot.member(other, "", place), is_described=is_described)


def _read_module(found: Findings, spot: Spot) -> None:
    namespace = namespace_of(spot.value)
    if not found.project.has_namespace(namespace):
        found.library(namespace.get("__name__"))
        return
    for name, value in sorted(namespace.items()):
        is_public = not name.startswith("_") and not issubclass(type(value), ModuleType)
        if is_public and (variable := found.in_module(spot, name)):
            found.read(variable)


def _read_instance(found: Findings, spot: Spot, is_described: bool) -> None:
    kind = type(spot.value)
    taken = (calls.attribute(found, spot, name) for name in members.own_attributes(spot.value))
    held = [member for member in taken if member and not found.is_passed_over(member)]
    # Another object may gain attributes as it works, but a record's are all sent on.
    is_record = not found.project.has_class(kind) or members.fields_of(kind)
    names = sorted(member.word for member in held) if is_record else []
    found.add(spot.key, spot.label or CODE, digest(names))
    for member in held:
        found.read(member, is_described=is_described)
    classes.read_members(found, spot, kind, is_described)
