"""Shuffles the options of multiple-choice questions, in an order that is fixed per example."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from hashlib import sha256
from string import ascii_uppercase
from typing import Any

from evalckpt.analysis.plain import to_plain, to_text
from evalckpt.datasets.cells import is_gap, items_in
from evalckpt.datasets.fields import field_of, has_root, resolve, root_of
from evalckpt.datasets.options import Option, options_in
from evalckpt.errors import BadInput

Row = dict[str, Any]


def _replaced(row: Any, path: str, value: Any) -> Row:
    """Return a copy of a row with another value at a path such as `question.choices`."""
    root = root_of(path, row) if isinstance(row, Mapping) else path
    if not isinstance(row, Mapping) or path[len(root) :][:1] not in ("", "."):
        raise BadInput(f"{path!r} leads into a list or an object. Name a field or a dict's member.")
    name, rest = resolve(root, row), path[len(root) + 1 :]
    return {**row, name: _replaced(row[name], rest, value) if rest else value}


def _positions(target: Any, options: list[Option]) -> list[int]:
    """Return the options that a target names by label, by letter, by index from 0 or by text."""
    text, letters = to_text(target).strip(), ascii_uppercase[: len(options)]
    for names in ([one.label for one in options], list(letters), [*map(str, range(len(options)))]):
        if found := [n for n, name in enumerate(names) if name == text.strip("()").upper()]:
            return found[:1]
    for names in ([one.label for one in options], [to_text(one.text).strip() for one in options]):
        if text in names:
            return [names.index(text)]
    if text and len(set(text)) == len(text) and set(text) <= set(letters):
        return list(map(letters.index, text))
    raise BadInput(f"The target {text!r:.60} names none of the {len(options)} options.")


def _order(row: Row, options: list[Option], target: str, seed: int) -> list[int]:
    """Return the positions of the options that are not empty, in shuffled order.

    The order comes from a hash, since Python does not promise that `random.shuffle` stays the same.
    If the row has a question, its other fields are not hashed, so a new column changes nothing.
    """
    if has_root("question", row):
        question = row[resolve("question", row)]
    else:
        question = {n: v for n, v in row.items() if n not in (root_of(target, row), "file")}
    basis = json.dumps(to_plain([seed, question, [one.text for one in options]]), sort_keys=True)
    shown = [n for n, one in enumerate(options) if not is_gap(one.text) and one.text != ""]
    return sorted(shown, key=lambda number: sha256(f"{basis}{number}".encode()).digest())


def _options(row: Row, fields: list[str]) -> list[Option]:
    if len(fields) > 1:
        cells = (row[resolve(name, row)] for name in fields)
        return [Option(None, cell.strip() if isinstance(cell, str) else cell) for cell in cells]
    if (options := options_in(field_of(row, fields[0]))) is None:
        raise BadInput(f"{fields[0]!r} holds no list of options. Name such a list, or each column.")
    return options


def _shuffled(example: Any, fields: list[str], target: str, seed: int) -> Row:
    """Return one example with its options shuffled and its target as a letter."""
    if not isinstance(example, Mapping):
        raise BadInput(f"Only a dict's options can be shuffled, not those of {example!r:.60}.")
    options, answer = _options(row := dict(example), fields), field_of(row, target)
    if len(options) > len(ascii_uppercase):
        raise BadInput(f"There are {len(options)} options, and only 26 letters.")
    order = _order(row, options, target, seed)
    columns = [resolve(name, row) for name in fields] if len(fields) > 1 else []
    target_field, answers = resolve(root_of(target, row), row), items_in(answer, numbers=True)

    def letters(positions: list[int]) -> str:
        if not set(positions) <= set(order):
            raise BadInput(f"The target {target!r} names an option that is empty.")
        return "".join(sorted(ascii_uppercase[order.index(number)] for number in positions))

    if target_field in columns:
        row = _replaced(row, target, letters([columns.index(target_field)]))
    elif answers is None:
        row = _replaced(row, target, letters(_positions(answer, options)))
    else:
        row = _replaced(row, target, [letters(_positions(one, options)) for one in answers])
    texts = [options[number].text for number in order]
    if not columns:
        return _replaced(row, fields[0], texts)
    row = {
        name: value for name, value in row.items() if name not in columns or name == target_field
    }
    if "options" in row:
        raise BadInput(
            "The shuffled columns become the field 'options', which is taken. Rename it."
        )
    return row | {"options": texts}


def _as_fields(options: str | Sequence[str]) -> list[str]:
    fields = [name.strip() for name in options.split(",")] if isinstance(options, str) else options
    if not fields or not all(fields) or len(set(fields)) < len(fields):
        raise BadInput(f"The options to shuffle must be different fields, not {options!r:.80}.")
    return list(fields)


def shuffle_all(
    examples: Iterable[Any],
    options: str | Sequence[str],
    target: str,
    seed: int,
    place: Callable[[int], str],
) -> list[Row]:
    """Shuffle each example's options. `place` names an example, given its index, in an error."""
    fields, rows = _as_fields(options), []
    for number, example in enumerate(examples):
        try:
            rows.append(_shuffled(example, fields, target, seed))
        except BadInput as error:
            raise BadInput(f"{place(number)} cannot be shuffled. {error}") from None
    return rows


def shuffle_options(
    examples: Iterable[Mapping[str, Any]],
    options: str | Sequence[str],
    target: str,
    *,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Return copies of the examples, with their options shuffled and `target` as the new letter.

    `options` is a field that holds a list of options, or several columns, which become the field
    `options`. `target` is the field that says which option is right, or the column that holds it.
    An example's order depends only on the seed and on that example.
    """
    return shuffle_all(examples, options, target, seed, "The example at index {}".format)
