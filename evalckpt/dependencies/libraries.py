"""Fingerprints an object from an installed library, whose internals are not dependencies."""

import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

from evalckpt.dependencies import local_models, members
from evalckpt.dependencies.findings import Findings, Reference
from evalckpt.dependencies.members import is_data
from evalckpt.dependencies.uses import with_nested
from evalckpt.records.encoding import digest

_SCALARS = (str, int, float, bool, tuple, type(None))


def _is_from_project(value: Any, found: Findings) -> bool:
    if type(value) is FunctionType:
        return found.project.has_namespace(value.__globals__)
    return found.project.has_class(value if issubclass(type(value), type) else type(value))


def _read_template(ref: Reference, found: Findings) -> None:
    """Depend on a Jinja template's file or, as it keeps no source, on its compiled code."""
    template = ref.value
    if template.name and template.filename != "<template>":
        found.dependencies.files.append(template.filename)
        return
    functions = [template.root_render_func, *template.blocks.values()]
    codes = [code for function in functions for code in with_nested(function.__code__)]
    texts = {c for code in codes for c in code.co_consts if type(c) is str and "<locals>" not in c}
    found.add(f"{ref.key}:text", ref.label, digest(sorted(texts))[:16])
    # Bytecode is comparable only between the same versions of Python and Jinja.
    versions = sys.version_info[:2], found.dependencies.libraries.get("jinja2")
    plain = [
        [c.co_code, c.co_names, [k for k in c.co_consts if type(k) in _SCALARS]] for c in codes
    ]
    found.add(f"{ref.key}:{versions}", ref.label, digest(plain, lenient=True)[:16])


def look_into(ref: Reference, found: Findings) -> Iterator[Reference]:
    """Record the object's type, and yield the settings and project code that it holds."""
    value, kind = ref.value, type(ref.value)
    is_routine = kind.__module__ == "builtins" and callable(value)
    found.note_library(
        getattr(value, "__module__", None) or "builtins" if is_routine else kind.__module__
    )
    found.add(
        ref.key,
        ref.label or "code",
        digest(str(getattr(value if is_routine else kind, "__name__", "")))[:16],
    )
    if kind is BuiltinFunctionType and is_data(type(value.__self__)) and value.__self__ is not None:
        yield ref.member(value.__self__, ref.word, ".self")  # as in `"{}".format`
    held = members.closure_of(value) if kind is FunctionType else members.own_attributes(value)
    classes = {f"{base.__module__}.{base.__name__}" for base in members.bases_of(kind)}
    is_library_object = (
        not is_routine and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    )
    is_opaque = is_library_object and not local_models.is_known(kind)
    if is_library_object or kind is FunctionType:
        found.holders.append(ref)
    if "jinja2.environment.Template" in classes:
        is_opaque = False
        _read_template(ref, found)
        yield ref.member(value.environment, "", ".environment")
    elif "jinja2.environment.Environment" in classes:
        is_opaque = not ref.key.endswith(".environment")  # A template's own is covered with it.
        loaded = [template.filename for template in list((value.cache or {}).values())]
        found.dependencies.files += [name for name in loaded if name and name != "<template>"]
        yield ref.member(getattr(value.loader, "mapping", None), "", ".loader")
    elif fields := members.fields_of(kind):  # a record of settings, such as sampling parameters
        plain = [name for name in fields if type(held.get(name, ...)) in _SCALARS]
        yield from (ref.member(held[name], name, f".{name}") for name in plain if name[0] != "_")
        is_opaque = is_opaque and any(name not in plain or name[0] == "_" for name in held)
    elif is_opaque:
        found.note_unfollowed(ref.label, f"it is a library's {kind.__name__}")
    if is_opaque:
        found.note_opaque(ref.label, kind)
    for name, member in held.items():
        if type(member) in (list, tuple):
            group = dict(enumerate(member[:500]))
        else:
            group = member if type(member) is dict else {}
        for key, inner in [("", member), *(group.items() if len(group) <= 500 else ())]:
            if callable(inner) and _is_from_project(inner, found):
                yield ref.member(inner, name, f".{name}" if key == "" else f".{name}[{key!r:.40}]")
