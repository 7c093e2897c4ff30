"""The examples of a report, within a size that a browser takes easily."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from evalckpt.analysis.plain import members, to_plain, to_text
from evalckpt.errors import Damaged
from evalckpt.records.schema import Key
from evalckpt.store.read.result import Result
from evalckpt.text import count, printable

MOST_ROWS = 20_000
MOST_CHARACTERS = 60_000_000

Sides = Sequence[Result | None]  # one result, or one from each run
Parts = list[tuple[str, str]]  # label, text


class PageRows:
    def __init__(self, rows: list[Sides], changes: dict[str, set[Key]]) -> None:
        self.changes = list(changes)
        self.omissions = []
        self._changed = list(changes.values())
        self._cut = 0
        if len(rows) > MOST_ROWS:
            by_interest = sorted(range(len(rows)), key=lambda n: not self._stands_out(rows[n]))
            self.omissions.append(
                f"This table has {MOST_ROWS:,} of {len(rows):,} rows: failed and changed ones "
                "first, then the earliest. The summary and the charts cover all."
            )
            rows = [rows[number] for number in sorted(by_interest[:MOST_ROWS])]
        # An input and each output get an equal share.
        self._room = MOST_CHARACTERS // (sum(len(sides) + 1 for sides in rows) or 1)
        self.shown = [self._row(sides) for sides in rows]
        if self._cut:
            self.omissions.append(
                f"{count(self._cut, 'long text')} had to be cut short, each marked where it ends. "
                "An export to JSON Lines has them whole."
            )

    def _stands_out(self, sides: Sides) -> bool:
        return any(
            result.status == "failed" or any(result.key in keys for keys in self._changed)
            for result in filter(None, sides)
        )

    def _parts(self, name: str, read: Callable[[], Any]) -> Parts:
        try:
            value = read()
        except Damaged as error:
            return [(f"{name} (damaged)", str(error))]
        fields = members(value)
        if fields is None:
            fields = (
                {} if value is None or (type(value) is dict and name != "output") else {"": value}
            )
        texts = {}
        for field, member in fields.items():
            plain = to_plain(member)
            text = plain if type(plain) is str else json.dumps(plain, indent=1, ensure_ascii=False)
            texts[f"{name}.{field}" if field else name] = text.replace("\r\n", "\n")
        room = self._room
        for left, label in enumerate(sorted(texts, key=lambda n: len(texts[n])), -len(texts)):
            text, share = texts[label], max(room // -left, 100)
            room -= min(len(text), share)
            if len(text) > share:
                self._cut += 1
                texts[label] = f"{text[:share]}\n[{len(text) - share:,} more characters left out]"
        return [(printable(label), printable(text)) for label, text in texts.items()]

    def _side(self, result: Result) -> dict[str, Any]:
        errors = {"": result.error} if result.error else result.score_errors
        details = [
            *self._parts("error", lambda: {n: e.traceback or str(e) for n, e in errors.items()}),
            *self._parts("explanation", lambda: result.explanations),
            *self._parts("metadata", lambda: result.metadata),
            *self._parts("usage", lambda: result.usage),
        ]
        return {
            "status": result.status,
            "output": self._parts("output", lambda: result.output),
            "error": printable(str(result.error or "")[:300]),
            "scores": [[printable(name), value] for name, value in result.scores.items()],
            "seconds": result.seconds,
            "details": details,
        }

    def _row(self, sides: Sides) -> dict[str, Any]:
        first = min(filter(None, sides), key=lambda result: result.status == "pending")
        key = first.key
        return {
            "key": printable(to_text(key)),
            "repeat": first.repeat,
            "input": self._parts("input", lambda: first.input),
            "changes": [number for number, keys in enumerate(self._changed) if key in keys],
            "sides": [result and self._side(result) for result in sides],
        }
