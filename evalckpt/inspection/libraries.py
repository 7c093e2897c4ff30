"""The little that is read from a library's object. Its insides are no part of a task."""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

from evalckpt.inspection import members
from evalckpt.inspection.findings import Findings, Spot
from evalckpt.inspection.members import is_data
from evalckpt.inspection.uses import with_nested
from evalckpt.records.encoding import digest

_SCALARS = (str, int, float, bool, tuple, type(None))


def _is_own(value: Any, found: Findings) -> bool:
    if type(value) is FunctionType:
        return found.project.has_namespace(value.__globals__)
    return found.project.has_class(value if issubclass(type(value), type) else type(value))


def _template(spot: Spot, found: Findings) -> None:
    """A Jinja template keeps no source, only the code that it was compiled to."""
    template = spot.value
    if template.name and template.filename != "<template>":
        found.makeup.files.append(template.filename)
        return
    functions = [template.root_render_func, *template.blocks.values()]
    codes = [code for function in functions for code in with_nested(function.__code__)]
    texts = {c for code in codes for c in code.co_consts if type(c) is str and "<locals>" not in c}
    found.add(f"{spot.key}:text", spot.label, digest(sorted(texts))[:16])
    # Its logic can be compared only with what the same versions compiled.
    versions = sys.version_info[:2], found.makeup.libraries.get("jinja2")
    plain = [
        [c.co_code, c.co_names, [k for k in c.co_consts if type(k) in _SCALARS]] for c in codes
    ]
    found.add(f"{spot.key}:{versions}", spot.label, digest(plain, lenient=True)[:16])


def look_into(spot: Spot, found: Findings) -> Iterator[Spot]:
    """Notes what kind of thing it is, and gives what the project has put into it."""
    value, kind = spot.value, type(spot.value)
    is_routine = kind.__module__ == "builtins" and callable(value)
    found.library(
        getattr(value, "__module__", None) or "builtins" if is_routine else kind.__module__
    )
    found.add(
        spot.key,
        spot.label or "code",
        digest(str(getattr(value if is_routine else kind, "__name__", "")))[:16],
    )
    if kind is BuiltinFunctionType and is_data(type(value.__self__)) and value.__self__ is not None:
        yield spot.member(value.__self__, spot.word, ".self")  # as in `"{}".format`
    held = members.closure_of(value) if kind is FunctionType else members.own_attributes(value)
    classes = {f"{base.__module__}.{base.__name__}" for base in members.bases_of(kind)}
    if "jinja2.environment.Template" in classes:
        _template(spot, found)
        yield spot.member(value.environment, "", ".environment")
    elif "jinja2.environment.Environment" in classes:
        loaded = [template.filename for template in list((value.cache or {}).values())]
        found.makeup.files += [name for name in loaded if name and name != "<template>"]
        yield spot.member(getattr(value.loader, "mapping", None), "", ".loader")
    elif fields := members.fields_of(kind):  # a record of settings, such as sampling parameters
        plain = [name for name in fields if type(held.get(name, ...)) in _SCALARS]
        yield from (spot.member(held[name], name, f".{name}") for name in plain if name[0] != "_")
    elif not is_routine and kind.__module__.partition(".")[0] not in sys.stdlib_module_names:
        found.cannot_see(spot.label, f"it is a library's {kind.__name__}")
    for name, member in held.items():
        group = (
            member
            if type(member) is dict
            else dict(enumerate(member[:500]))
            if type(member) in (list, tuple)
            else {}
        )
        for key, inner in [("", member), *(group.items() if len(group) <= 500 else ())]:
            if callable(inner) and _is_own(inner, found):
                yield spot.member(inner, name, f".{name}" if key == "" else f".{name}[{key!r:.40}]")
