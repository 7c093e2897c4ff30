"""What a run has spent: by the writer that paid, and by what it was spent on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from evalckpt.records.schema import MONEY, Usage
from evalckpt.store.values import add_usage


class Share(NamedTuple):
    scorer: str = ""  # by name; empty for the task
    model: str = ""  # where a `Chat` spent it
    is_unpriced: bool = False  # whether that model's price was unknown


TASK = Share()


def share_of(scorer: str, model: str, spent: Usage) -> Share:
    return Share(scorer, model, bool(model) and MONEY not in spent)


class Spending:
    """Payers are writers' ids, so that a merge can tell copies from other work."""

    def __init__(self) -> None:
        self.by_payer: dict[str, dict[Share, Usage]] = defaultdict(lambda: defaultdict(dict))

    def add(self, payer: str, share: Share, usage: Usage | None) -> None:
        if usage:
            add_usage(self.by_payer[payer][share], usage)

    def shares(self, payers: Iterable[str] | None = None) -> Iterator[tuple[Share, Usage]]:
        """Copies, since other threads may be adding to them."""
        for payer in sorted(self.by_payer.copy() if payers is None else payers):
            for share, usage in self.by_payer.get(payer, {}).copy().items():
                yield share, usage.copy()

    def total(self, payers: Iterable[str] | None = None) -> Usage:
        total: Usage = {}
        for _, usage in self.shares(payers):
            add_usage(total, usage)
        return total

    def split(self) -> dict[str, Any]:
        found: dict[str, Any] = {"task": {}, "scorer": {}, "model": {}}
        sums: dict[Share, Usage] = defaultdict(dict)
        for share, usage in self.shares():
            add_usage(sums[share], usage)
        for share, usage in sums.items():
            by = found["scorer"].setdefault(share.scorer, {}) if share.scorer else found["task"]
            add_usage(by, usage)
            if share.model:
                add_usage(found["model"].setdefault(share.model, {}), usage)
        return found

    def unpriced_models(self) -> list[str]:
        return sorted({share.model for share, _ in self.shares() if share.is_unpriced})
