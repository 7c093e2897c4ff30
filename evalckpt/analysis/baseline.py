"""The run that `Until(against=...)` compares with, and whether a decision still holds for it."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256

import msgspec

from evalckpt.errors import BadInput, EvalckptError
from evalckpt.fs import Storage, read_file
from evalckpt.records.schema import Key, StoredDecision
from evalckpt.store.examples import ExampleId
from evalckpt.store.folder import is_run
from evalckpt.store.read.decisions import (
    PENDING,
    SlotResult,
    rows_up_to,
    slot_result,
    stored_decision,
)
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.view import View


class Baseline:
    """The finished results of a run, by key."""

    def __init__(self, view: View, keys: set[Key] | None = None) -> None:
        self.results: dict[Key, list[SlotResult]] = defaultdict(list)
        self._wholes: dict[Key, str] = {}
        for entry in view.rows:
            if keys is None or entry.key in keys:
                whole = self._wholes[entry.key] = view.whole(entry)
                if (result := slot_result(view.rules, entry, whole)) is not PENDING:
                    self.results[entry.key].append(result)

    def has(self, example: ExampleId) -> bool:
        """Whether the baseline has a result for this example, with the same content."""
        return example.key in self.results and self._wholes[example.key] in (example.whole, "")

    def hash_for(self, view: View, decision: StoredDecision) -> str:
        """Return a hash of the baseline's scores up to the example at which `view` was decided."""
        found = sha256()
        for entry in rows_up_to(view, decision):
            if not entry.repeat and self.has(ExampleId(entry.key, entry.hash, view.whole(entry))):
                scores = [(r.status, r.scores.get(decision.score)) for r in self.results[entry.key]]
                found.update(msgspec.json.encode([str(entry.key), scores]))
        return found.hexdigest()[:24]


def baseline_hash(baseline: View, view: View, decision: StoredDecision) -> str:
    """Return `Baseline.hash_for`, reading only the results that the decision used."""
    keys = {entry.key for entry in rows_up_to(view, decision)}
    return Baseline(baseline, keys).hash_for(view, decision)


def nothing_in_common(baseline: str, what: str, shares_keys: bool) -> BadInput:
    why = "the examples with the same keys differ" if shares_keys else "no key is in both"
    return BadInput(
        f"This run and {baseline} have no {what} in common: {why}. Give both the same examples and "
        "the same key."
    )


def scoring_hash(view: View) -> str:
    """Name a revision and its scorers in a way that a merge or a move does not change."""
    scoring = [view.header.identity, sorted(view.header.scorers.items())]
    return sha256(msgspec.json.encode(scoring)).hexdigest()[:24]


def table_hash(path: str) -> str:
    """Return a hash of an exported table's file, which a checkout's line ends do not change."""
    return sha256(read_file(path, None)[1].replace(b"\r\n", b"\n")).hexdigest()[:24]


def path_from_run(folder: Storage, path: str) -> str:
    """Return a baseline's path relative to a run's folder, or "" if they are not on one disk."""
    if path and "://" not in path and "://" not in folder.address:
        with suppress(ValueError):  # On Windows, they may be on different drives.
            return os.path.relpath(path, folder.address).replace(os.sep, "/")
    return ""


def baseline_path(folder: Storage, decision: StoredDecision) -> str:
    """Return where a decision's baseline is now. A run that was copied with it follows the copy."""
    if decision.baseline_from_run and "://" not in folder.address:
        beside = os.path.normpath(os.path.join(folder.address, decision.baseline_from_run))
        if beside != decision.baseline_path and folder.may_follow(beside):
            if decision.baseline_is_table:
                return beside if os.path.isfile(beside) else decision.baseline_path
            with suppress(EvalckptError):
                if is_run(locate(beside, None, folder.confine)[0]):
                    return beside
    return decision.baseline_path


def _baseline_views(view: View, decision: StoredDecision) -> Iterable[View]:
    if decision.baseline_scoring:
        earlier = map(view.at, view.scorings())
        return (one for one in earlier if scoring_hash(one) == decision.baseline_scoring)
    if not (path := baseline_path(view.storage, decision)):
        return []
    return [RunReader(*locate(path, None, view.storage.confine)).view()]


def is_out_of_reach(view: View, decision: StoredDecision) -> bool:
    """Whether the decision's baseline lies where this reader must not look, as in the viewer."""
    is_elsewhere = bool(decision.baseline_path) and not decision.baseline_scoring
    return is_elsewhere and not view.storage.may_follow(baseline_path(view.storage, decision))


def valid_decision(view: View) -> StoredDecision | None:
    """Return the stored decision, unless the run's results or its baseline's have changed."""
    if (decision := stored_decision(view)) is None:
        return None
    if is_out_of_reach(view, decision):
        return decision
    try:
        if decision.baseline_is_table:
            is_same = table_hash(baseline_path(view.storage, decision)) == decision.baseline_hash
            return decision if is_same else None
        for other in _baseline_views(view, decision):
            if baseline_hash(other, view, decision) != decision.baseline_hash:
                return None
    except EvalckptError:  # A baseline that was moved or removed has not changed.
        pass
    return decision
