"""Reading a value whole: data is hashed, objects are opened, and functions await a visit."""

import argparse
import dataclasses
import enum
import sys
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from evalckpt.inspection import harmless, libraries, members, outline
from evalckpt.inspection.data import MAPPINGS, DataHash, NotFollowed, is_data, items_of
from evalckpt.inspection.findings import WRITTEN, Findings, Spot, Visit
from evalckpt.inspection.makeup import CODE, SETTINGS, Declared
from evalckpt.inspection.members import ABSENT, bases_of, class_members, inherited
from evalckpt.inspection.origins import GLOBAL, MEMBER, looks_fresh
from evalckpt.inspection.project import namespace_of
from evalckpt.records.encoding import Encoder, digest, digest_tree
from evalckpt.records.secrets import is_secret_value

Given = list[tuple[int | str | None, Spot]]  # arguments, by position or keyword where known

_NAMED_ENTRIES = 100  # A dict up to this size has a part for each entry, so a message can name it.
_LOOKED_UP_ENTRIES = 2000
_DEEPEST = 12
_LARGE = 20_000  # Data of this size is hashed once, and not again in each pass.
_BUILDERS = frozenset({"__init__", "__new__", "__post_init__", "model_post_init"})
_NOT_BEHAVIOUR = frozenset({"__del__", "__repr__", "__annotate__", "__annotate_func__", "__hash__"})
_INTROSPECTION = frozenset({"__doc__", "getdoc", "signature", "__annotations__", "get_type_hints"})


class Values:
    def __init__(self, findings: Findings) -> None:
        self._found = findings
        self._shared = findings.shared
        self._project = findings.project
        self._read: set[tuple[str, bool]] = set()

    def is_passed_over(self, spot: Spot) -> bool:
        value, kind = spot.value, type(spot.value)
        why = harmless.why_harmless(spot.word, value)
        if is_secret_value(value):
            why = harmless.CREDENTIAL
        elif id(value) in self._shared.containers:
            why = WRITTEN
        elif not is_data(kind) and not callable(value) and kind is not ModuleType:
            is_pacer = harmless.is_pacer(spot.word) or harmless.is_pacer(kind.__name__)
            why = "it paces or reports the work" if is_pacer else why
        if why and spot.key:
            self._found.pass_over(spot.label, why, value)
        return bool(why)

    def attribute(
        self, spot: Spot, name: str, bases: tuple[type, ...] | None = None
    ) -> Spot | None:
        """What `spot.name` gives. None if it is state, or a property, which is then visited."""
        owner, places = spot.value, self._shared.places
        is_class = issubclass(type(owner), type)
        own = members.own_attributes(owner) if bases is None and not is_class else {}
        bases = bases or bases_of(owner if is_class else type(owner))
        found = spot.member(own[name] if name in own else inherited(bases, name), name, f".{name}")
        if name == "__class__":
            return found._replace(value=type(owner))
        is_counter = name in self._shared.counters and type(found.value) in (int, float)
        if is_counter or any((id(o), name) in places for o in (owner, *bases)):
            self._found.pass_over(found.label, WRITTEN)
            return None
        home = namespace_of(sys.modules.get(class_members(bases[0]).get("__module__")))
        found = found._replace(homes=(*spot.homes, home))
        return found if name in own else self._bound(spot, found, is_class)

    def _bound(self, owner: Spot, found: Spot, is_class: bool) -> Spot | None:
        member, kind = found.value, type(found.value)
        if issubclass(kind, property | cached_property):
            getter = member.func if issubclass(kind, cached_property) else member.fget
            self.call(found._replace(value=getter), [] if is_class else [(0, owner)])
            return None
        if kind is staticmethod:
            return found._replace(value=member.__func__)
        if kind is classmethod:
            cls = owner if is_class else owner._replace(value=type(owner.value))
            return found._replace(value=Method(member.__func__, cls))
        is_method = kind in (FunctionType, partialmethod) or _wrapped(member) is not None
        return found._replace(value=Method(member, owner)) if is_method and not is_class else found

    def read(self, spot: Spot, *, is_looked_up: bool = False, is_described: bool = False) -> None:
        """`is_described` says that docstrings and annotations reach the model, as a tool's do."""
        value, kind = spot.value, type(spot.value)
        if not spot.key or (spot.key, is_looked_up) in self._read or id(value) in spot.holders:
            return
        self._read.add((spot.key, is_looked_up))
        is_described = is_described or not _INTROSPECTION.isdisjoint(self._found.attributes)
        if self.is_passed_over(spot):
            return
        if len(spot.holders) > _DEEPEST:
            self._found.cannot_see(spot.label, "it lies too deep")
        elif value is ABSENT:
            self._found.add(spot.key, spot.label, "absent")
        elif issubclass(kind, enum.Enum):
            own = members.own_attributes(value)
            self._data(spot._replace(value=[own["_name_"], own["_value_"]]), False)
            self._methods(spot, kind, is_described)
        elif is_data(kind):
            self._container(spot, is_looked_up, is_described)
        elif issubclass(kind, ModuleType):
            self._module(spot)
        elif issubclass(kind, type):
            self._class(spot, is_described)
        elif self.is_function(value):
            self.call(spot, [])
            self._describe(spot, is_described)
        else:
            self._instance(spot, is_described)

    # Data

    def _container(self, spot: Spot, is_looked_up: bool, is_described: bool) -> None:
        value, kind = spot.value, type(spot.value)
        if self._project.has_class(kind):
            self._methods(spot, kind, is_described)
        most = _LOOKED_UP_ENTRIES if is_looked_up else _NAMED_ENTRIES
        is_small = issubclass(kind, MAPPINGS) and len(items := items_of(value)) <= most  # type: ignore[arg-type]
        if (
            not is_small
            or len(spot.holders) > 3
            or any(type(k) not in (str, int) for k, _ in items)
        ):
            self._data(spot, is_described)
            return
        if any(issubclass(type(member), BaseException) for _, member in items):
            self._found.cannot_see(spot.label, "it holds an exception")
            return
        entries = [
            (k, spot.item(v, k)) for k, v in items if (id(value), k) not in self._shared.places
        ]
        entries = [(key, entry) for key, entry in entries if not self.is_passed_over(entry)]
        if not is_looked_up or kind is not dict:
            self._found.add(spot.key, spot.label, digest([key for key, _ in entries])[:16])
        for _, entry in entries:
            self.read(entry, is_described=is_described)

    def _data(self, spot: Spot, is_described: bool) -> None:
        value, shared = spot.value, self._shared
        if not issubclass(type(value), (list, tuple, set, frozenset, *MAPPINGS)):
            if formula := shared.origins.formula(spot.homes, spot.kind, spot.word, value):
                # What else goes into it still counts, such as the words around a date.
                self._found.pass_over(spot.label, "it differs at each start")
                self._found.add(spot.key, spot.label, outline.hash_of(formula[0])[:16])
                self._found.formulas.append((*formula, spot))
                return
            if looks_fresh(value):
                self._found.pass_over(spot.label, "it differs at each start")
                return
        if not self._found.wants_values and sys.getsizeof(value) > _LARGE:
            return
        hashed = shared.hashes.get(id(value), [None])[0]
        try:
            if hashed is None:
                secrets = self._found.makeup.secrets
                hashed = DataHash(
                    self._project.folder, shared.keys, self._is_more_than_data, secrets, value
                )
        except NotFollowed as error:
            hashed = error
        if isinstance(hashed, NotFollowed) or hashed.size > _LARGE:
            shared.hashes[id(value)] = hashed, value
        if isinstance(hashed, NotFollowed):
            self._found.cannot_see(spot.label, str(hashed))
            return
        self._found.add(spot.key, spot.label, hashed.fingerprint())
        if len(hashed.others) > _LOOKED_UP_ENTRIES:
            self._found.cannot_see(
                spot.label, f"only its first {_LOOKED_UP_ENTRIES:,} objects count"
            )
        for place, other in hashed.others[:_LOOKED_UP_ENTRIES]:
            self.read(spot.member(other, "", place), is_described=is_described)

    def _is_more_than_data(self, value: Any) -> bool:
        shared, kind = self._shared, type(value)
        if id(value) in shared.containers or (kind is dict and id(value) in self._written_dicts()):
            return True
        return kind not in (list, dict, tuple) and self._project.has_class(kind)

    def _written_dicts(self) -> set[int]:
        return {owner for owner, _ in self._shared.places} if self._shared.places else set()

    # Objects

    def _module(self, spot: Spot) -> None:
        namespace = namespace_of(spot.value)
        if not self._project.has_namespace(namespace):
            self._found.library(namespace.get("__name__"))
            return
        for name, value in sorted(namespace.items()):
            is_public = not name.startswith("_") and not issubclass(type(value), ModuleType)
            if is_public and (id(namespace), name) not in self._shared.places:
                self.read(self.variable(spot, namespace, name))

    def variable(self, module: Spot, namespace: dict[str, Any], name: str) -> Spot:
        found = module.member(namespace.get(name, ABSENT), name, f".{name}")
        where = self._project.name_of(path) if (path := namespace.get("__file__")) else ""
        return found._replace(where=where, kind=GLOBAL, homes=(namespace,), holders=())

    def _instance(self, spot: Spot, is_described: bool) -> None:
        kind = type(spot.value)
        is_namespace = issubclass(kind, argparse.Namespace | SimpleNamespace)
        if not is_namespace and not self._project.has_class(kind):
            for member in libraries.look_into(spot, self._found):
                self.read(member, is_described=is_described or callable(member.value))
            return
        names = members.own_attributes(spot.value)
        held = list(filter(None, (self.attribute(spot, name) for name in names)))
        held = [member for member in held if not self.is_passed_over(member)]
        is_record = is_namespace or members.fields_of(kind)
        self._found.add(
            spot.key, spot.label, digest(sorted(m.word for m in held) if is_record else "")[:16]
        )
        for member in held:
            self.read(member, is_described=is_described)
        self._methods(spot, kind, is_described)

    def _methods(self, spot: Spot, cls: type, is_described: bool) -> None:
        """Those of an object's or a class's members that some code may use."""
        is_class = spot.value is cls
        is_open = members.is_framework_class(cls, self._project)
        bases, implicit, seen = bases_of(cls), [], set()
        for number, base in enumerate(bases):
            own = class_members(base) if self._project.has_class(base) else {}
            for name, member in list(own.items()):
                is_code = self.is_function(member) or type(member) in (classmethod, staticmethod)
                if (
                    name in _NOT_BEHAVIOUR
                    or (name in _BUILDERS and not is_class)
                    or _is_generated(member)
                ):
                    continue
                if name.startswith("__") or name in _BUILDERS or _is_validator(base, name):
                    is_used = is_code
                else:
                    is_used = is_open and (is_code or is_class) and not name.startswith("_")
                implicit += [name] * is_used
                if is_used or (name in self._found.attributes and not name.startswith("__")):
                    # The first of a name is found as Python would. `super()` may reach the others.
                    holder = spot._replace(key=f"{spot.key}^{number}") if name in seen else spot
                    if found := self.attribute(
                        holder, name, bases[number:] if name in seen else None
                    ):
                        self.read(found, is_described=is_described)
                seen.add(name)
        if self._project.has_class(cls):
            self._found.add(f"{spot.key}()", spot.label or CODE, digest(sorted(implicit))[:16])

    def _class(self, spot: Spot, is_described: bool) -> None:
        cls = spot.value
        if not self._project.has_class(cls):
            self._found.library(class_members(cls).get("__module__", "builtins"))
            self._found.add(spot.key, spot.label, digest(cls.__name__)[:16])
            return
        if self._found.first_key(spot) != spot.key:
            return
        facts: dict[str, Any] = {}
        for name, field in members.fields_of(cls).items():
            described = [
                getattr(field, part, None) for part in ("default", "default_factory", "metadata")
            ]
            described = [part for part in described if _is_given(part)]
            if not isinstance(field, dataclasses.Field | None):  # A pydantic schema is a prompt.
                described += [members.outline_of_type(field.annotation, self._project)]
                described += [
                    field.description,
                    field.alias,
                    field.examples,
                    field.json_schema_extra,
                ]
                is_described = True
            facts[name] = described[0] if len(described) == 1 else described
        if issubclass(cls, enum.Enum):
            facts = {
                name: member.value for name, member in class_members(cls)["_member_map_"].items()
            }
        self._container(
            spot._replace(value=facts, holders=(*spot.holders[-2:], id(cls))), False, is_described
        )
        self._describe(
            spot,
            is_described or members.is_framework_class(cls, self._project) or issubclass(cls, dict),
        )
        self._methods(spot, cls, False)

    def _describe(self, spot: Spot, is_described: bool) -> None:
        value = spot.value.function if type(spot.value) is Method else spot.value
        if is_described and (type(value) is FunctionType or isinstance(value, type)):
            text = class_members(value).get("__doc__") if isinstance(value, type) else value.__doc__
            is_made_up = str(text).startswith(f"{value.__name__}(")  # by `dataclass`
            types = members.annotations_of(value).items()
            outlines = [
                [name, members.outline_of_type(kind, self._project)] for name, kind in types
            ]
            # Python 3.13 takes the indentation out of docstrings.
            words = [value.__name__, "" if is_made_up else str(text).split(), outlines]
            self._data(spot.member(words, "", ".__doc__"), True)

    # Calls

    def is_function(self, value: Any) -> bool:
        kinds = (Method, FunctionType, MethodType, partial, partialmethod, Declared)
        return issubclass(type(value), kinds) or _wrapped(value) is not None

    def call(self, spot: Spot, given: Given) -> None:
        """Follow a call of whatever the value is, with the arguments that are known."""
        value, kind = spot.value, type(spot.value)
        if len(spot.holders) > 2 * _DEEPEST:
            return
        inner = spot._replace(holders=(*spot.holders, 0))
        if kind is Method or kind is MethodType:
            function, owner = (
                (value.function, value.owner)
                if kind is Method
                else (value.__func__, spot.member(value.__self__, "", ".self"))
            )
            owner = owner if kind is Method or spot.name else owner._replace(name="self")
            self.call(inner._replace(value=function), _after([owner], given))
        elif issubclass(kind, partial | partialmethod):
            bound = [(n, self._argument(spot, str(n + 1), v)) for n, v in enumerate(value.args)]
            named: Given = [
                (n, self._argument(spot, n, v)) for n, v in sorted(value.keywords.items())
            ]
            own = given[:1] if kind is partialmethod else []
            given = _after([s for _, s in own + bound], given[len(own) :])
            self.call(inner._replace(value=value.func), named + given)
        elif kind is FunctionType and self._project.has_namespace(value.__globals__):
            self._visit(spot, given)
        elif issubclass(kind, Declared):
            encoder = Encoder(canonical=True, lenient=True, secrets=self._found.makeup.secrets)
            fingerprint = digest_tree(encoder.encode(value.settings(), "the settings"))
            self._found.add(
                SETTINGS if spot.key == CODE else spot.key, spot.label or SETTINGS, fingerprint
            )
            self._methods(spot, kind, False)
            self._spill(given)
        elif (wrapped := _wrapped(value)) is not None:  # a library's decorator
            self.call(inner._replace(value=wrapped), given)
        elif self._project.has_class(kind) and (method := self.attribute(spot, "__call__")):
            self._call_object(spot, method, given)
        else:
            self._call_library(spot, given)

    def _call_object(self, spot: Spot, method: Spot, given: Given) -> None:
        function = getattr(method.value, "function", None)
        if type(function) is FunctionType and self._project.has_namespace(function.__globals__):
            owner = spot._replace(key=f"{spot.key}.self", name=spot.name or "self")
            self.call(spot._replace(value=Method(function, owner)), given)
        else:
            self._instance(spot, False)
            self._spill(given)

    def _call_library(self, spot: Spot, given: Given) -> None:
        if issubclass(type(spot.value), type):
            self._class(spot, False)
        else:
            for member in libraries.look_into(spot, self._found):
                self.read(member)
        self._spill(given)

    def _spill(self, given: Given) -> None:
        """Arguments that go where they cannot be followed count whole."""
        for name, argument in given:
            self.read(argument, is_described=name in ("tools", "functions", "response_format"))

    def _argument(self, spot: Spot, name: str, value: Any) -> Spot:
        return Spot(
            value, f"{spot.key}({name})", f"argument {name}", spot.where, name, homes=spot.homes
        )

    def _visit(self, spot: Spot, given: Given) -> None:
        function = spot.value
        code = function.__code__
        inside = _decorated(function)
        if inside is not None:
            self.call(spot._replace(value=inside, holders=(*spot.holders, 0)), given)
            name = f"the decorator of {spot.name or 'the task'}"
            spot = spot._replace(key=f"{spot.key}@{len(spot.holders)}", name=name, kind=MEMBER)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        bound = {}
        for place, argument in given:
            name = names[place] if isinstance(place, int) and place < code.co_argcount else place  # type: ignore[assignment]
            if name in names:
                bound[name] = argument._replace(word=name) if argument.word.isdigit() else argument
            elif inside is None:
                self._spill([(place, argument)])
        self._found.visits.append(Visit(function, spot, bound, inside))


@dataclasses.dataclass(eq=False)
class Method:
    """A function with the object that it was taken from."""

    function: Any
    owner: Spot


def _after(first: list[Spot], given: Given) -> Given:
    moved: Given = [(n + len(first) if isinstance(n, int) else n, spot) for n, spot in given]
    return [*enumerate(first), *moved]


def _wrapped(value: Any) -> Any:
    """What a decorator says it wraps. A proxy's `__getattr__` might do anything."""
    if not callable(value) or issubclass(type(value), type):
        return None
    try:
        return object.__getattribute__(value, "__dict__").get("__wrapped__")
    except AttributeError:
        return None


def _decorated(function: FunctionType) -> Any:
    """What a wrapper wraps, also if it does not say so but passes `*args` on."""
    if (wrapped := _wrapped(function)) is not None or not function.__code__.co_flags & 0x04:
        return wrapped
    held = [
        value for value in libraries.closure_of(function).values() if type(value) is FunctionType
    ]
    return held[0] if len(held) == 1 and held[0] is not function else None


def _is_generated(member: Any) -> bool:
    """Whether a dataclass, a named tuple or a library made this method."""
    function = (
        getattr(member, "__func__", member)
        if type(member) in (classmethod, staticmethod)
        else member
    )
    if type(function) is not FunctionType:
        return False
    code = (
        (_wrapped(function) or function).__code__
        if type(_wrapped(function) or function) is FunctionType
        else None
    )
    return (
        code is not None
        and function.__name__.startswith("__")
        and (
            code.co_filename.startswith(("<string", "<attrs"))
            or libraries.is_installed(code.co_filename)
        )
    )


def _is_validator(cls: type, name: str) -> bool:
    marked = class_members(cls).get("__pydantic_decorators__")
    groups = [getattr(marked, field.name) for field in dataclasses.fields(marked)] if marked else []
    return any(name in group for group in groups if type(group) is dict)


def _is_given(part: Any) -> bool:
    is_unset = type(part).__name__ in ("_MISSING_TYPE", "PydanticUndefinedType", "mappingproxy")
    return part is not None and not is_unset
