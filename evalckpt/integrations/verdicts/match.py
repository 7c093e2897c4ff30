"""`Match`: a scorer that compares the answer that an output states with a field of the example."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from evalckpt.analysis.plain import to_text
from evalckpt.errors import BadInput
from evalckpt.inspection.makeup import Declared
from evalckpt.integrations.fields import as_list, field_of, is_gap
from evalckpt.integrations.verdicts import equality, letters, numbers, texts
from evalckpt.integrations.verdicts.statements import Stated, without_reasoning
from evalckpt.store.values import NoAnswer, Score
from evalckpt.text import brief

_RULES = 2  # Raise it when a method's verdicts change, so that runs are scored again.

Reader = Callable[[str], Stated | None]


class Comparer(NamedTuple):
    read: Reader
    read_target: Reader
    is_right: Callable[[Any, Any], bool | None]  # given the values of the target and the answer
    refusal: str  # what is wrong with a target that cannot be read


def _as_it_is(text: str) -> Stated | None:
    return Stated(text, text) if text else None


def _folded(text: str) -> Stated | None:
    return Stated(text, text.strip().casefold()) if text.strip() else None


def _equal(target: Any, answer: Any) -> bool:
    return bool(target == answer)


def _equal_as_math(target: str, answer: str) -> bool | None:
    return target.split() == answer.split() or equality.are_equal(target, answer)


METHODS = {
    "exact": Comparer(_as_it_is, lambda text: Stated(text, text.strip()), _equal, ""),
    "contains": Comparer(
        _folded, _folded, lambda target, text: target in text, "is empty, so any output has it"
    ),
    "number": Comparer(
        numbers.read, numbers.read_target, _equal, "is not a number. For formulas, there is math"
    ),
    "choice": Comparer(
        letters.read,
        letters.read_target,
        _equal,
        "is neither a letter nor an option's place from 0. For words, there is answer",
    ),
    "answer": Comparer(
        texts.read_words, texts.read_target_words, lambda a, b: bool(a & b), "has no words"
    ),
    "math": Comparer(texts.read_math, texts.read_target_math, _equal_as_math, "is no formula"),
}


class Match(Declared):
    """A scorer: whether the output's answer is the example's field `target`, or any item of it.

    The methods are `"exact"`, `"contains"`, `"number"`, `"choice"`, `"answer"` and `"math"`.
    `target` may be a path, such as `"answers.text"`.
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

    def _refuse_a_record(self, item: Any) -> None:
        """`exact` may compare a whole record with an output that is one."""
        if isinstance(item, Mapping):
            lists = [name for name, member in item.items() if as_list(member) is not None]
            if self._method != "exact" or {"text", "aliases", "answers"}.intersection(lists):
                inner = next(iter([n for n in ("text", "aliases") if n in item] or item), "text")
                raise BadInput(
                    f"The target {self._target!r} is a record of {list(item)!r:.100}. Name the "
                    f"member with the answer, such as {self._target}.{inner}."
                )

    def _targets(self, example: Any) -> list[Stated]:
        target, method = field_of(example, self._target), METHODS[self._method]
        items = [target] if (listed := as_list(target)) is None else listed
        items = [item for item in items if not is_gap(item)]
        for item in items:
            self._refuse_a_record(item)
        readings = filter(None, (method.read_target(to_text(item)) for item in items))
        if usable := [reading for reading in readings if reading.value is not None]:
            return usable
        why = method.refusal if items else "lists no answer"
        raise BadInput(f"The target {brief(to_text(target), 80)!r} {why}.")

    def _check(self, example: Any) -> None:
        self._targets(example)

    def _score(self, example: Any, output: Any) -> Score:
        targets, method = self._targets(example), METHODS[self._method]
        whole = "" if output is None else to_text(output).strip()
        if self._method == "exact" and any(target.value == whole for target in targets):
            return Score(True, f'Read "{brief(whole)}".')
        reading = method.read(text := without_reasoning(whole))
        if reading is None:
            is_reasoning = whole and not text
            return NoAnswer(
                False, "It has only reasoning." if is_reasoning else "It states no answer."
            )
        read = brief(reading.text if len(reading.text) < 99 else f"...{reading.text[-96:]}")
        if reading.is_hedge:
            return NoAnswer(False, f"It does not decide: {read}.")
        verdicts = []
        for target in targets if reading.value is not None else ():
            verdicts.append(method.is_right(target.value, reading.value))
            if verdicts[-1]:
                found = f'Found "{brief(target.text)}".' if self._method == "contains" else ""
                return Score(True, found or f'Read "{read}".')
        wanted = " or ".join(f'"{brief(target.text, 60)}"' for target in targets[:3])
        late = " They could not be compared in time." if None in verdicts else ""
        return Score(False, f'Read "{read}", and the target is {wanted}.{late}')

    def __call__(self, example: Any, output: Any) -> bool:
        return bool(self._score(example, output).value)
