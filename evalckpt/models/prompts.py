"""Fills a prompt from an example. A prompt has fields in braces, or is a Jinja template."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from evalckpt.analysis.plain import members
from evalckpt.compat.v1_prompts import with_fields_marked
from evalckpt.datasets.cells import is_gap
from evalckpt.datasets.fields import field_of, has_root, resolve, root_of
from evalckpt.errors import BadInput
from evalckpt.extras import require
from evalckpt.models.images import BadImage, is_image_name, with_named_images
from evalckpt.models.prompt_values import PromptValues

_FORMS = ("letters", "image", "as_text")  # the methods of `PromptValues` that a prompt may ask for
_NAME = r"\w(?:[\w .-]*\w)?"
_TOKEN = re.compile(
    rf"\{{\{{|\{{(?P<path>{_NAME}(?:\[[^\[\]{{}}\n]{{1,80}}\](?:\.{_NAME})?)*)"
    rf"(?::(?P<form>{'|'.join(_FORMS)}))?\}}|[{{}}]"
)
_AFTER_COMMAND = re.compile(r"\\[A-Za-z]{2,}\*?(?:\[\w*\])?\Z")


class Field(NamedTuple):
    path: str
    form: str = ""
    otherwise: str = ""  # the literal text to use if the example has no such field


def _no_image(name: str) -> BadImage:
    return BadImage(
        f"The field {name!r} has no image. If only some examples have one, write the prompt in "
        f"Jinja, with {{% if {name} %}}."
    )


def _field(token: re.Match[str], is_latex: bool) -> Field | str:
    path, before = token["path"], token.string[token.start() - 1 : token.start()]
    if is_latex and not token["form"]:
        return token[0]
    may_be_text = "[" in path or path.isdigit() or before in ("^", "_")
    return Field(path, token["form"] or "", token[0] if may_be_text else "")


def _pieces(template: str) -> Iterator[Field | str]:
    """Split a template into text and fields. `{{` and its closing `}}` each give one brace."""
    position, latex_end, has_doubles = 0, -1, "{{" in template
    opened: list[str] = []  # "{{", "{", or "\\" for the argument of a LaTeX command
    while token := _TOKEN.search(template, position):
        start, text = token.start(), token[0]
        yield template[position:start]
        position = token.end()
        is_latex = start == latex_end or bool(
            _AFTER_COMMAND.search(template, max(start - 40, 0), start)
        )
        if token["path"]:
            yield _field(token, is_latex)
            latex_end = position if is_latex else latex_end
            continue
        yield text[0]
        if text != "}":
            opened.append("\\" if is_latex and text == "{" else text)
        elif opened[-1:] in (["{"], ["\\"]):
            latex_end = position if opened.pop() == "\\" else latex_end
        elif has_doubles and template.startswith("}", position):
            position, opened = position + 1, opened[:-1]
    yield template[position:]


class Prompt:
    """A template with fields in braces, such as `{question}` or `{choices:letters}`."""

    def __init__(self, template: str) -> None:
        self._template = template
        self._pieces = list(_pieces(template))
        self._fields = [piece for piece in self._pieces if isinstance(piece, Field)]

    @property
    def was_filled_otherwise(self) -> bool:
        """Whether version 1, which knew only plain names, filled this template differently."""
        now = (
            f"\0{p.path}{'!' * bool(p.form)}\0" if isinstance(p, Field) else p for p in self._pieces
        )
        return with_fields_marked(self._template) != "".join(now)

    def fields(self, known: Iterable[str] | None = None) -> list[str]:
        """Return the fields that the template uses. Without `known`, dotted names stay whole."""
        if known is None:
            named = (f.path.partition("[")[0] for f in self._fields if not f.path.isdigit())
            return list(named)
        known = list(known)
        return [root_of(f.path, known) for f in self._fields if self._is_field(f, known)]

    def _is_field(self, field: Field, known: list[str]) -> bool:
        if not field.otherwise or has_root(field.path, known):
            return True
        # `{x[0]}` may be a piece of code, but `{choises[0]}` is a typing mistake.
        return "[" in field.path and bool(
            get_close_matches(root_of(field.path, known), known, 1, 0.8)
        )

    def _filled(self, field: Field, example: Any, values: PromptValues) -> str:
        if field.otherwise and not self._is_field(field, list(members(example) or ())):
            return field.otherwise
        try:
            value = field_of(example, field.path)
        except BadInput as error:
            if has_root(field.path, members(example) or ()):
                if field.form == "image" or (not field.form and is_image_name(field.path)):
                    raise _no_image(field.path) from None
                raise
            raise BadInput(f"{error} {as_text_advice(field.path)}") from None
        if field.form in ("", "letters"):
            value = with_named_images(value, field.path)
        return str(getattr(values, field.form or "text")(value))

    def fill(self, example: Any, values: PromptValues, is_lenient: bool = False) -> str:
        """With `is_lenient`, leave out the fields that the example lacks."""
        known = list(members(example) or ()) if is_lenient else None
        return "".join(
            piece if isinstance(piece, str) else self._filled(piece, example, values)
            for piece in self._pieces
            if known is None or isinstance(piece, str) or has_root(piece.path, known)
        )


def as_text_advice(name: str) -> str:
    return f"For {{{name}}} as text, double its braces: {{{{{name}}}}}."


_VALUES: ContextVar[PromptValues] = ContextVar("evalckpt_prompt_values")


def _filter(form: str) -> Callable[[Any], Any]:
    return lambda value: getattr(_VALUES.get(), form)(value)


def _shown(value: Any, name: str = "") -> Any:
    """Return what a template prints for a value. `name` is the variable's name, if any."""
    if is_image_name(name) and is_gap(value):
        raise _no_image(name)
    return _VALUES.get().with_placeholders(value)


@lru_cache(64)
def _compiled(template: str) -> tuple[Any, list[str]]:
    jinja = require("jinja2", "A Jinja template")
    from jinja2.meta import find_undeclared_variables

    from evalckpt.models.jinja_sandbox import Sandbox

    sandbox = Sandbox({form: _filter(form) for form in _FORMS}, _shown)
    try:
        names = find_undeclared_variables(sandbox.parse(template))
        return sandbox.limited_template(template), sorted(names)
    except RecursionError:
        raise BadInput("The template is nested too deep. Simplify it.") from None
    except jinja.TemplateSyntaxError as error:
        raise BadInput(f"Line {error.lineno} of the template is not valid Jinja: {error}") from None


class JinjaPrompt:
    """A Jinja template, which is rendered in a sandbox."""

    was_filled_otherwise = False

    def __init__(self, template: str) -> None:
        self._template = template
        _compiled(template)

    def fields(self, known: Iterable[str] | None = None) -> list[str]:
        names, known = _compiled(self._template)[1], None if known is None else list(known)
        return [name for name in names if known is None or has_root(name, known)]

    def fill(self, example: Any, values: PromptValues, is_lenient: bool = False) -> str:
        from evalckpt.models.jinja_sandbox import TooMuchWork, render

        fields = members(example) or {}
        variables: dict[str, Any] = dict.fromkeys(self.fields() if is_lenient else (), "")
        for name in self.fields(fields):
            variables[name] = with_named_images(fields[resolve(name, fields)], name)
        token = _VALUES.set(values)
        try:
            return render(_compiled(self._template)[0], variables)
        except BadImage:
            raise
        except TooMuchWork as error:
            raise BadInput(
                f"The template was stopped, since {error}. Mend it, or build the prompt in Python."
            ) from None
        except Exception as error:  # A template can raise whatever its expressions do.
            known = list(fields)[:30]
            raise BadInput(f"The template failed: {error}. The fields are {known}.") from None
        finally:
            _VALUES.reset(token)
