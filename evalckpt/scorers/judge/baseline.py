"""The outputs of the run that a judge compares with, as they are at one moment."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from evalckpt.analysis.baseline import nothing_in_common
from evalckpt.analysis.exported import is_table
from evalckpt.analysis.run import Run, open_run, rows_of
from evalckpt.analysis.run_summary import opened
from evalckpt.errors import BadInput, Damaged, NotARun
from evalckpt.fs import PathLike, StorageOptions, options_for
from evalckpt.records.encoding import digest
from evalckpt.records.schema import Key, OutputEntry
from evalckpt.store.examples import ExampleId


class NoBaseline(Exception):
    """The baseline has no output to compare with. The message says why."""


def _open(against: Run | PathLike, options: StorageOptions) -> Run:
    if isinstance(against, Run):
        return opened(against)
    options = options_for(against, options)
    if is_table(against, options):
        raise BadInput(
            f"A judge's baseline must be a run, but {str(against)!r:.200} names an exported table. "
            "Give the run's folder."
        )
    try:
        return open_run(against, storage_options=options)
    except NotARun as error:
        raise BadInput(f"The judge's baseline cannot be read. {error} Run it first.") from None


class BaselineOutputs:
    """A run's finished outputs. `hash` changes whenever any of them does."""

    def __init__(self, against: Run | PathLike, options: StorageOptions = None) -> None:
        run = _open(against, options)
        view, rows = rows_of(run)
        self.label = run.path
        # Empty if the baseline is pinned to a revision or given as a `Run`.
        is_pinned = view.revision or isinstance(against, Run)
        self.unpinned_address = "" if is_pinned else view.storage.address
        self._repeats = 1 + max((entry.repeat for entry in rows), default=0)
        self._examples: dict[Key, ExampleId] = {}
        self._outputs: dict[tuple[Key, int], Any] = {}
        facts = []
        for entry in rows:
            example = ExampleId(entry.key, entry.hash, view.whole(entry))
            self._examples[entry.key] = example
            if type(entry) is OutputEntry and not entry.outage:
                with suppress(Damaged):
                    output = self._outputs[entry.key, entry.repeat] = view.result(entry).output
                    fact = [entry.key, entry.repeat, example.hash, example.whole, output]
                    facts.append(digest(fact, lenient=True))
        if not facts:
            raise BadInput(f"The judge's baseline {self.label} has no output yet. Run it first.")
        self.hash = digest([self._repeats, sorted(facts)])

    def _has(self, example: ExampleId) -> bool:
        """Whether the baseline has this example, or one that gave its task the same input.

        Only outputs are compared, so unlike for `until`, an edited reference does not matter.
        """
        own = self._examples.get(example.key)
        return own is not None and (own.hash == example.hash or own.whole in (example.whole, ""))

    def check_shares_any(self, examples: Iterable[ExampleId]) -> None:
        keys = []
        for example in examples:
            if self._has(example):
                return
            keys.append(example.key)
        if keys:
            has_keys = any(key in self._examples for key in keys)
            raise nothing_in_common(f"the judge's baseline {self.label}", "example", has_keys)

    def output_for(self, example: ExampleId, repeat: int) -> Any:
        """Return the output to compare with. A baseline with fewer repeats uses them in turn."""
        if example.key not in self._examples:
            raise NoBaseline("The baseline lacks this example.")
        if not self._has(example):
            raise NoBaseline("The baseline has other content for this example.")
        if (slot := (example.key, repeat % self._repeats)) not in self._outputs:
            raise NoBaseline("The baseline has failed on this example, or has not finished it.")
        return self._outputs[slot]
