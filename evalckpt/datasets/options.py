"""Reads the options of a multiple-choice question, in the shapes in which datasets hold them."""

from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple

from evalckpt.analysis.plain import members, to_text
from evalckpt.datasets.cells import as_list, is_gap, parse_cell


class Option(NamedTuple):
    label: str | None  # the dataset's own label, which need not be the letter that a prompt shows
    text: Any


def _option(label: Any, text: Any) -> Option:
    return Option(None if is_gap(label) else to_text(label), text)


def _from_item(item: Any) -> Option:
    fields = members(item) or {}
    return _option(fields.get("label"), fields["text"]) if "text" in fields else Option(None, item)


def _from_mapping(fields: Mapping[Any, Any]) -> list[Option] | None:
    if "text" not in fields:
        return [_option(label, text) for label, text in fields.items()]
    if (texts := as_list(fields["text"])) is None:
        return None
    labels = as_list(fields.get("label")) or []
    if len(labels) != len(texts):
        return list(map(_from_item, texts))
    return list(map(_option, labels, texts))


def _in_order(options: list[Option]) -> list[Option]:
    """Sort options that are labelled A, B, C and so on, so that each keeps its letter."""
    by_label = sorted(options, key=lambda option: option.label or "")
    is_lettered = [option.label for option in by_label] == list(ascii_uppercase[: len(options)])
    return by_label if is_lettered else options


def options_in(value: Any) -> list[Option] | None:
    """Return the options in a value, null ones included, or None if the value is not options.

    The value may be a list of texts, a list of `{label, text}` records, `{text: [...], label:
    [...]}`, a mapping from label to text, or a table's cell that spells out any of these.
    """
    value = parse_cell(value)
    if (items := as_list(value)) is not None:
        return _in_order(list(map(_from_item, items)))
    fields = value if isinstance(value, Mapping) else members(value)
    options = _from_mapping(fields) if fields else None
    return options and _in_order(options)
