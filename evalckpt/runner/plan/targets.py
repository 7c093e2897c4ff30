"""Finding malformed targets before any call is paid for.

A few malformed targets leave their examples unscored. If most are malformed, the scorer or its
field is probably the wrong one, and the run is refused.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from evalckpt.analysis.run_notes import bad_target_note
from evalckpt.errors import BadInput
from evalckpt.records.schema import Key
from evalckpt.store.examples import ExampleId

_KEYS_KEPT = 20


class TargetCounts:
    """Counts, for each ready scorer, the examples whose target it cannot use.

    A scorer's `_check` says what is wrong with one target, or raises to refuse the whole run.
    """

    def __init__(self, scorers: Mapping[str, Any], is_survey: bool = False) -> None:
        """With `is_survey`, no single example raises, since it may never be run."""
        self.size = 0
        self.bad: Counter[str] = Counter()
        self._scorers = scorers
        self._is_survey = is_survey
        self._first: dict[str, tuple[list[Key], str]] = {}  # some keys, and the first one's problem

    def add(self, example: ExampleId, row: Any) -> None:
        self.size += 1
        for name, scorer in self._scorers.items():
            try:
                problem = scorer._check(row)
            except BadInput as error:
                if not self._is_survey:
                    raise BadInput(
                        f"The scorer {name!r} could never accept an output for the example "
                        f"{example.key!r:.60}. {error}"
                    ) from None
                problem = str(error)
            if problem:
                self.bad[name] += 1
                if self.bad[name] <= _KEYS_KEPT:
                    self._first.setdefault(name, ([], problem))[0].append(example.key)

    def add_all(self, rows: Iterable[tuple[ExampleId, Any]]) -> "TargetCounts":
        for example, row in rows:
            self.add(example, row)
        return self

    def mostly_bad(self) -> list[str]:
        """Return the scorers that cannot use more than half of the targets."""
        return [name for name, bad in self.bad.items() if 2 * bad > self.size]

    def refusal(self, name: str) -> BadInput:
        keys, problem = self._first[name]
        return BadInput(
            f"The scorer {name!r} cannot use {self.bad[name]:,} of the {self.size:,} targets that "
            f"were checked, such as that of the example {keys[0]!r:.60}. {problem} Mend the "
            "targets, or choose another field or scorer."
        )

    def notes(self) -> list[str]:
        return [bad_target_note(name, bad, *self._first[name]) for name, bad in self.bad.items()]
