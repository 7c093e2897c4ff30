"""Shuffles the options of multiple-choice questions, in an order that is fixed per example."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import starmap
from string import ascii_uppercase
from typing import Any

from evalckpt.analysis.plain import to_plain, to_text
from evalckpt.datasets.cells import is_gap, items_in
from evalckpt.datasets.fields import field_of, has_root, resolve, root_of
from evalckpt.datasets.options import Option, options_in
from evalckpt.errors import BadInput
from evalckpt.text import count, warn

Row = dict[str, Any]


class _NamesNoOption(BadInput):
    """One example's target is malformed."""


def _replaced(row: Any, path: str, value: Any) -> Row:
    """Return a copy of a row with another value at a path such as `question.choices`."""
    root = root_of(path, row) if isinstance(row, Mapping) else path
    if not isinstance(row, Mapping) or path[len(root) :][:1] not in ("", "."):
        raise BadInput(f"{path!r} leads into a list or an object. Name a field or a dict's member.")
    name, rest = resolve(root, row), path[len(root) + 1 :]
    return {**row, name: _replaced(row[name], rest, value) if rest else value}


def _by_name(target: Any, options: list[Option]) -> list[int]:
    """Return the option that a target names by its label, its letter or its index from 0."""
    text, numbers = to_text(target).strip().strip("()").removesuffix(".0"), range(len(options))
    labels = [(one.label or "").upper() for one in options]
    for names in labels, list(ascii_uppercase[: len(options)]), list(map(str, numbers)):
        if text and text.upper() in names:
            return [names.index(text.upper())]
    return []


def _by_text(target: Any, options: list[Option]) -> list[int]:
    text = to_text(target).strip()
    return [n for n, one in enumerate(options) if to_text(one.text).strip() == text][:1]


def _are_targets_texts(examples: list[Any], fields: list[str], target: str) -> bool:
    """Whether the dataset's targets are options' texts, though some may also look like names."""
    with suppress(BadInput, TypeError):
        pairs = [(field_of(one, target), _options(one, fields)) for one in examples]
        return all(starmap(_by_text, pairs)) and not all(starmap(_by_name, pairs))
    return False


def _positions(target: Any, options: list[Option], is_text: bool) -> list[int]:
    """Return the options that a target names."""
    text, letters = to_text(target).strip(), ascii_uppercase[: len(options)]
    if found := (not is_text and _by_name(target, options)) or _by_text(target, options):
        return found
    if text and len(set(text)) == len(text) and set(text) <= set(letters):
        return list(map(letters.index, text))
    raise _NamesNoOption(f"The target {text!r:.60} names none of the {len(options)} options.")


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


def _shuffled(
    example: Any, fields: list[str], target: str, seed: int, is_text: bool
) -> tuple[Row, str]:
    """Return one example with its options shuffled and its target as a letter.

    If the target names no option, it becomes None, and the second value says why.
    """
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
            raise _NamesNoOption(f"The target {target!r} names an option that is empty.")
        return "".join(sorted(ascii_uppercase[order.index(number)] for number in positions))

    def new_target() -> str | list[str]:
        if target_field in columns:
            return letters([columns.index(target_field)])
        if answers is None or (isinstance(answer, str) and _by_text(answer, options)):
            return letters(_positions(answer, options, is_text))
        return [letters(_positions(one, options, is_text)) for one in answers]

    try:
        row, problem = _replaced(row, target, new_target()), ""
    except _NamesNoOption as error:
        row, problem = _replaced(row, target, None), str(error)
    texts = [options[number].text for number in order]
    if not columns:
        return _replaced(row, fields[0], texts), problem
    row = {
        name: value for name, value in row.items() if name not in columns or name == target_field
    }
    if "options" in row:
        raise BadInput(
            "The shuffled columns become the field 'options', which is taken. Rename it."
        )
    return row | {"options": texts}, problem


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
    fields, given, rows = _as_fields(options), list(examples), []
    problems: list[str] = []
    is_text = _are_targets_texts(given, fields, target)
    for number, example in enumerate(given):
        try:
            row, problem = _shuffled(example, fields, target, seed, is_text)
        except BadInput as error:
            raise BadInput(f"{place(number)} cannot be shuffled. {error}") from None
        rows.append(row)
        problems += [f"{place(number)} cannot be shuffled. {problem}"] * bool(problem)
    if 2 * len(problems) > len(rows):
        raise BadInput(problems[0])
    if problems:
        warn(f"{count(len(problems), 'example')} will have no target. {problems[0]}")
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
