"""`Match`: a scorer that compares the answer that an output states with a field of the example."""

import re
from collections.abc import Callable, Mapping
from string import ascii_uppercase
from typing import Any, NamedTuple

from evalckpt.analysis.plain import members, to_text
from evalckpt.datasets.cells import as_list, is_gap, items_in
from evalckpt.datasets.fields import field_of
from evalckpt.datasets.options import Option, options_in
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.errors import BadInput
from evalckpt.records.encoding import digest
from evalckpt.scorers import equality, formulas, letters, numbers, words
from evalckpt.scorers.reading import Answer, Reader, without_reasoning
from evalckpt.store.values import BadTarget, NoAnswer, ReadScore, Score
from evalckpt.text import brief, encodable

_RULES = 3  # Raise this when any verdict changes, so that runs are scored again.
_LONGEST_VOTE = 40
_MOST_COMPARED = 3  # other statements of an output, to see whether they differ from its answer


class _TargetIsRecord(BadInput):
    """The target names a whole record instead of its answer, which is a mistake in the settings."""


class MatchMethod(NamedTuple):
    """How one method of `Match` reads an output and a target, and compares them."""

    read: Reader
    read_target: Reader
    is_right: Callable[[Any, Any], bool | None]  # given the values of the target and the answer
    target_problem: str  # completes the error message for a target that cannot be read
    canonical: Callable[[Any], str] = str  # gives equal answers the same text, for a vote


def _verbatim(text: str) -> Answer | None:
    return Answer(text, text) if text else None


def _folded(text: str) -> Answer | None:
    return Answer(text, text.strip().casefold()) if text.strip() else None


def _equal(target: Any, answer: Any) -> bool:
    return bool(target == answer)


def _equal_as_math(target: str, answer: str) -> bool | None:
    is_same = target.split() == answer.split() or formulas.is_same_number(target, answer)
    return is_same or equality.are_equal(target, answer)


METHODS = {
    "exact": MatchMethod(_verbatim, lambda text: Answer(text, text.strip()), _equal, ""),
    "contains": MatchMethod(
        _folded,
        _folded,
        lambda target, text: target in text,
        "is empty, so every output contains it",
        lambda _: "",
    ),
    "number": MatchMethod(
        numbers.read, numbers.read_target, _equal, "is not a number. For formulas, use math"
    ),
    "choice": MatchMethod(
        letters.read,
        letters.read_target,
        _equal,
        "is neither a letter nor an option's index from 0. For words, use answer",
        lambda chosen: ", ".join(sorted(chosen)),
    ),
    "answer": MatchMethod(
        words.read,
        words.read_target,
        lambda a, b: bool(a & b),
        "has no words",
        lambda readings: min(sorted(readings), key=len),
    ),
    "math": MatchMethod(
        formulas.read, formulas.read_target, _equal_as_math, "is not a formula", formulas.canonical
    ),
}


def _options_of(example: Any, depth: int = 2) -> list[Option]:
    """Return the options in a field that is named for them, or [] if there is no such field."""
    for name, value in (members(example) or {}).items():
        is_named = re.search("choices|options", str(name), re.IGNORECASE)
        if is_named and (options := options_in(value)):
            return options
        if depth > 1 and not isinstance(value, str) and (options := _options_of(value, depth - 1)):
            return options
    return []


def _own_labels(options: list[Option]) -> list[str]:
    """Return the labels that options carry, as ARC's do, or [] if they have none."""
    labels = [option.label or "" for option in options]
    return labels if all(0 < len(label) < 4 for label in labels) else []


def _vote(answer: str) -> str:
    """Return an answer as it is stored for a majority vote: a long one as its hash."""
    is_plain = len(answer) <= _LONGEST_VOTE and answer == encodable(answer)
    return answer if is_plain else digest(ascii(answer))[:16]


class Match(Declared):
    """A scorer that checks an output's answer against the example's field `target`.

    The methods are `"exact"`, `"contains"`, `"number"`, `"choice"`, `"answer"` and `"math"`.
    `target` may be a path, such as `"answers.text"`. If the field is a list, any of its items is a
    right answer.
    """

    def __init__(self, method: str, target: str) -> None:
        if method not in METHODS:
            raise BadInput(f"There is no method {method!r:.60}. There are {', '.join(METHODS)}.")
        if method == "math":
            equality.require_library()
        self._method = method
        self._target = target

    def settings(self) -> dict[str, Any]:
        return {"method": self._method, "target": self._target, "rules": _RULES}

    def _check_not_a_dict(self, item: Any) -> None:
        """Refuse a dict as a target, except for `exact` if the dict has no list of answers."""
        if isinstance(item, Mapping):
            lists = [name for name, member in item.items() if as_list(member) is not None]
            if self._method != "exact" or {"text", "aliases", "answers"}.intersection(lists):
                inner = next(iter([n for n in ("text", "aliases") if n in item] or item), "text")
                raise _TargetIsRecord(
                    f"The target {self._target!r} is a record of {list(item)!r:.100}. Name the "
                    f"member with the answer, such as {self._target}.{inner}."
                )

    def _options(self, example: Any) -> list[Option]:
        return _options_of(example) if self._method == "choice" else []

    def _targets(self, example: Any) -> list[Answer]:
        target, method = field_of(example, self._target), METHODS[self._method]
        listed = items_in(target, numbers=self._method in ("number", "choice"))
        items = [target] if listed is None else listed
        items = [item for item in items if not is_gap(item)]
        for item in items:
            self._check_not_a_dict(item)
        texts = [to_text(item) for item in items]
        if listed and isinstance(target, str) and self._method in ("exact", "answer"):
            texts.append(target)  # The answer may be the list itself.
        options = self._options(example)
        letter_of = dict(zip(_own_labels(options), ascii_uppercase, strict=False))
        texts = [letter_of.get(text.strip(), text) for text in texts]
        if len(options) > 1 and str(len(options)) in texts:
            raise BadInput(
                f"The target {len(options)} is past the last option, since options are counted "
                "from 0. If the dataset counts from 1, subtract 1 from every target."
            )
        answers = filter(None, map(method.read_target, texts))
        if usable := [answer for answer in answers if answer.value is not None]:
            return usable
        why = method.target_problem if items else "lists no answer"
        raise BadInput(f"The target {brief(to_text(target), 80)!r} {why}.")

    def _check(self, example: Any) -> str:
        """Say what is wrong with an example's target, if anything. Raise if it is a record."""
        try:
            self._targets(example)
        except _TargetIsRecord:
            raise
        except BadInput as error:
            return str(error)
        return ""

    def _score(self, example: Any, output: Any) -> Score:
        try:
            targets, method = self._targets(example), METHODS[self._method]
        except BadInput as error:
            return BadTarget(None, str(error))
        output_text = "" if output is None else to_text(output).strip()
        if self._method == "exact" and any(target.value == output_text for target in targets):
            return ReadScore(True, f'Read "{brief(output_text)}".', answer=_vote(output_text))
        text = without_reasoning(output_text)
        labels = _own_labels(self._options(example))
        answer = method.read(letters.with_letters(text, labels) if labels else text)
        if answer is None:
            is_reasoning = output_text and not text
            return NoAnswer(
                False, "It has only reasoning." if is_reasoning else "It states no answer."
            )
        read = brief(answer.text if len(answer.text) < 99 else f"...{answer.text[-96:]}")
        if answer.is_hedge:
            return NoAnswer(False, f"It does not decide: {read}.")
        verdicts = []
        for target in targets if answer.value is not None else ():
            verdicts.append(method.is_right(target.value, answer.value))
            if verdicts[-1]:
                found = f'Found "{brief(target.text)}".' if self._method == "contains" else ""
                return self._read_score(True, found or f'Read "{read}".', answer, target)
        wanted = " or ".join(f'"{brief(target.text, 60)}"' for target in targets[:3])
        late = " They could not be compared in time." if None in verdicts else ""
        explanation = f'Read "{read}", and the target is {wanted}.{late}'
        return self._read_score(False, explanation, answer, targets[0])

    def _read_score(self, is_right: bool, why: str, answer: Answer, target: Answer) -> ReadScore:
        """Return a score that also has the answer's vote, and says how sure the reading is."""
        method, value = METHODS[self._method], answer.value
        right = method.canonical(target.value)
        vote = right if is_right else answer.text if value is None else method.canonical(value)
        if vote and vote == right and not is_right:  # `canonical` has hidden the difference.
            vote += "?"
        others = answer.other_values[-_MOST_COMPARED:] if value is not None else ()
        has_conflict = any(method.is_right(value, other) is False for other in others)
        why += " No statement marks that answer." * answer.is_fallback
        why += " The output also states a different answer." * has_conflict
        return ReadScore(
            is_right,
            why,
            answer=_vote(vote),
            is_fallback=answer.is_fallback,
            has_conflict=has_conflict,
        )

    def __call__(self, example: Any, output: Any) -> bool:
        if isinstance(score := self._score(example, output), BadTarget):
            raise BadInput(score.explanation)
        return bool(score.value)
