"""`Match`: a scorer that compares the answer that an output states with a field of the example."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evalckpt.analysis.plain import to_text
from evalckpt.datasets.fields import as_list, field_of, is_gap
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.errors import BadInput
from evalckpt.scorers import equality, letters, numbers, texts
from evalckpt.scorers.statements import Answer, without_reasoning
from evalckpt.store.values import NoAnswer, Score
from evalckpt.text import brief

_RULES = 2  # Raise this when any verdict changes, so that runs are scored again.

Reader = Callable[[str], Answer | None]


class MatchMethod(NamedTuple):
    """How one method of `Match` reads an output and a target, and compares them."""

    read: Reader
    read_target: Reader
    is_right: Callable[[Any, Any], bool | None]  # given the values of the target and the answer
    target_problem: str  # completes the error message for a target that cannot be read


def _verbatim(text: str) -> Answer | None:
    return Answer(text, text) if text else None


def _folded(text: str) -> Answer | None:
    return Answer(text, text.strip().casefold()) if text.strip() else None


def _equal(target: Any, answer: Any) -> bool:
    return bool(target == answer)


def _equal_as_math(target: str, answer: str) -> bool | None:
    return target.split() == answer.split() or equality.are_equal(target, answer)


METHODS = {
    "exact": MatchMethod(_verbatim, lambda text: Answer(text, text.strip()), _equal, ""),
    "contains": MatchMethod(
        _folded,
        _folded,
        lambda target, text: target in text,
        "is empty, so every output contains it",
    ),
    "number": MatchMethod(
        numbers.read, numbers.read_target, _equal, "is not a number. For formulas, use math"
    ),
    "choice": MatchMethod(
        letters.read,
        letters.read_target,
        _equal,
        "is neither a letter nor an option's index from 0. For words, use answer",
    ),
    "answer": MatchMethod(
        texts.read_words, texts.read_target_words, lambda a, b: bool(a & b), "has no words"
    ),
    "math": MatchMethod(
        texts.read_math, texts.read_target_math, _equal_as_math, "is not a formula"
    ),
}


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
                raise BadInput(
                    f"The target {self._target!r} is a record of {list(item)!r:.100}. Name the "
                    f"member with the answer, such as {self._target}.{inner}."
                )

    def _targets(self, example: Any) -> list[Answer]:
        target, method = field_of(example, self._target), METHODS[self._method]
        items = [target] if (listed := as_list(target)) is None else listed
        items = [item for item in items if not is_gap(item)]
        for item in items:
            self._check_not_a_dict(item)
        answers = filter(None, (method.read_target(to_text(item)) for item in items))
        if usable := [answer for answer in answers if answer.value is not None]:
            return usable
        why = method.target_problem if items else "lists no answer"
        raise BadInput(f"The target {brief(to_text(target), 80)!r} {why}.")

    def _check(self, example: Any) -> None:
        self._targets(example)

    def _score(self, example: Any, output: Any) -> Score:
        targets, method = self._targets(example), METHODS[self._method]
        output_text = "" if output is None else to_text(output).strip()
        if self._method == "exact" and any(target.value == output_text for target in targets):
            return Score(True, f'Read "{brief(output_text)}".')
        answer = method.read(text := without_reasoning(output_text))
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
                return Score(True, found or f'Read "{read}".')
        wanted = " or ".join(f'"{brief(target.text, 60)}"' for target in targets[:3])
        late = " They could not be compared in time." if None in verdicts else ""
        return Score(False, f'Read "{read}", and the target is {wanted}.{late}')

    def __call__(self, example: Any, output: Any) -> bool:
        return bool(self._score(example, output).value)
