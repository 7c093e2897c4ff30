"""A cap on what a whole run or suite spends."""

import math
from collections.abc import Mapping

from evalckpt.errors import BadInput, RunStopped
from evalckpt.records.schema import MONEY, Usage
from evalckpt.store.examples import Shard
from evalckpt.store.values import add_usage
from evalckpt.text import amount, brief, keyword

_ROUNDING = 1e-9  # Ten calls of 0.1 have used up a budget of 1.


class Budget:
    """Each of n shards has an nth of it, so the whole is kept with no word between them."""

    def __init__(self, caps: Mapping[str, float], shard: Shard | None) -> None:
        self._shards = shard[1] if shard else 1
        self.caps = {name: cap / self._shards for name, cap in caps.items()}
        self.spent: Usage = {}
        self.promised: Usage = {}  # what submitted batches are expected to cost
        self._promises: dict[str, Usage] = {}  # by run, as a suite has several
        self._reported: set[str] = set()

    def admit(self, run: str, spent: Usage, promised: Usage) -> None:
        """Count what a run had spent before this start, unless that has been done."""
        if run not in self._promises:
            self.add(spent)
            self.promise(run, promised)

    def promise(self, run: str, usage: Usage) -> None:
        self._promises[run], total = usage, dict[str, float]()
        for promised in self._promises.values():
            add_usage(total, promised)
        self.promised = total

    def add(self, usage: Usage) -> None:
        add_usage(self.spent, usage)
        self._reported.update(usage)

    def left(self, name: str, ahead: float = 0) -> float:
        """0 if nothing is."""
        cap = self.caps[name]
        left = cap - self.spent.get(name, 0) - self.promised.get(name, 0) - ahead
        return left if left > cap * _ROUNDING else 0

    def room(self, each: Usage, ahead: Usage) -> float:
        """For how many more calls of this cost. The last may overshoot."""
        names = [name for name in self.caps if each.get(name, 0) > 0]
        calls = (self.left(name, ahead.get(name, 0)) / each[name] for name in names)
        return min((math.ceil(n * (1 - _ROUNDING)) for n in calls), default=math.inf)

    def used_up(self, name: str | None = None) -> RunStopped:
        name = name or min(self.caps, key=lambda name: self.left(name) / self.caps[name])
        whose = "The budget" if self._shards == 1 else "This shard's part of the budget"
        return RunStopped(
            f"{whose}, {amount(self.caps[name], name)}, is used up. What had finished is saved. "
            f"To go on, run again with a higher {keyword('budget').rstrip('=')}."
        )

    def unreported(self) -> BadInput | None:
        if not (names := [name for name in self.caps if name not in self._reported]):
            return None
        known = ", ".join(map(brief, sorted(self._reported)))
        mend = "Give Chat a price=, or report it" if names[0] == MONEY else "Report it"
        return BadInput(
            f"The budget is on {names[0]!r:.60}, but the first result came and nothing has "
            f"reported that{f', only {known}' if known else ''}. The result is saved. {mend} "
            "with current().add_usage(), or choose another name."
        )

    def unpriced(self, model: str, usage: Usage) -> BadInput | None:
        if MONEY not in self.caps or MONEY in usage or not model:
            return None
        return BadInput(
            f"The budget is on {MONEY!r}, but the cost of a request to {model!r:.80} is unknown. "
            f"What had finished is saved. Give the model's {keyword('price').rstrip('=')}, or "
            "install the price table with: pip install genai-prices"
        )
