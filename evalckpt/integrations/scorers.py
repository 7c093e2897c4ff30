"""Ready scorers, which compare an output with one field of the example."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from evalckpt.analysis.plain import to_text
from evalckpt.errors import BadInput
from evalckpt.inspection.makeup import Declared
from evalckpt.integrations.fields import field_of

_RULES = 1  # Raise it when a method's verdicts change, so that runs are scored again.
_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])[-\u2212][$€£]?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?P<power>[eE][-+]?\d{1,4}\b)?"
)
_CHOICES = [
    re.compile(r"\A[\W_]{0,9}([A-Za-z])[\W_]{0,9}\Z"),
    re.compile(r"\\boxed\{(?:\\text\w*\{)?\(?([A-Z])\b"),
    re.compile(
        r"(?i:answer)(?:\s+(?i:is|would be|should be))?[\s:*=]{0,9}(?i:option |choice )?"
        r"[(\[]?(?!I[ '\u2019][a-z])([A-Z]|(?<=\()[a-z](?=\)))\b"
    ),
    re.compile(r"\A[\s*]{0,9}\(?([A-Z])[).:]"),
    # "A" and "I" are words too.
    re.compile(r"\b(?![AI] (?!is\b)[a-z]|I['\u2019])([A-J])\b"),
]


def _last_number(text: str) -> Decimal | None:
    matches = list(_NUMBER.finditer(text.replace("{,}", ",")))
    if not matches:
        return None
    minus, digits, power = matches[-1].groups("")
    return Decimal(("-" if minus else "") + digits.replace(",", "") + power)


def _letter(text: str) -> str | None:
    for pattern in _CHOICES:
        if found := pattern.findall(text.strip()):
            return str(found[-1]).upper()
    return None


def _exact(target: str, output: str) -> bool:
    return output.strip() == target.strip()


def _contains(target: str, output: str) -> bool:
    if not target.strip():
        raise BadInput("The target is empty, so every output would contain it.")
    return target.strip().casefold() in output.casefold()


def _number(target: str, output: str) -> bool:
    if (wanted := _last_number(target)) is None:
        raise BadInput(f"The target {target!r:.60} holds no number.")
    return _last_number(output) == wanted


def _choice(target: str, output: str) -> bool:
    if (wanted := _letter(target)) is None:
        raise BadInput(f"The target {target!r:.60} is not a letter.")
    return _letter(output) == wanted


METHODS: dict[str, Callable[[str, str], bool]] = {
    "exact": _exact,
    "contains": _contains,
    "number": _number,
    "choice": _choice,
}


class Match(Declared):
    """A scorer: whether the output matches the example's field `target`, or any item of it.

    The methods are `"exact"` (but for surrounding space), `"contains"` (in any case),
    `"number"` (the last number of each) and `"choice"` (a letter).
    """

    def __init__(self, method: str, target: str) -> None:
        if method not in METHODS:
            raise BadInput(f"There is no method {method!r:.60}. There are {', '.join(METHODS)}.")
        self._method = method
        self._target = target

    def settings(self) -> dict[str, Any]:
        return {"method": self._method, "target": self._target, "rules": _RULES}

    def __call__(self, example: Any, output: Any) -> bool:
        target = field_of(example, self._target)
        text = "" if output is None else to_text(output)
        accepted = target if isinstance(target, list | tuple) else [target]
        return any(METHODS[self._method](to_text(item), text) for item in accepted)
