"""The results that a corrected estimate is of, and whether they may be a selective choice."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from evalckpt import text
from evalckpt.analysis.plain import to_text
from evalckpt.analysis.table import Columns, Reader
from evalckpt.records.schema import Key
from evalckpt.store.index.table import Rows
from evalckpt.store.read.view import View, count_rows
from evalckpt.store.sampling import sample_rank


class Population(NamedTuple):
    """The results of a run, or of a selection of it. An example's rows are adjacent."""

    view: View
    table: Rows
    slots: Callable[[], Iterator[tuple[Key, int]]]  # yields each row's key and repeat
    read: Reader
    whole: "Population | None" = None  # the run's own population, if this is a selection

    @property
    def name(self) -> str:
        counts = count_rows(self.table, len(self.table) if self.whole else self.view.total)
        given_up = self.table.count("gave_up")
        if not counts.pending and counts.failed == given_up:
            return "this selection" if self.whole else "the whole run"
        done = text.count(counts.done + given_up, "finished result")
        return f"the {done}" + (" of this selection" if self.whole else "")

    def why_selective(self) -> str | None:
        """Say why these results may have been chosen by their scores, or return `None`."""
        if self.view.total != len(self.view.result_table):
            return (
                "The run has not read its dataset to the end, so the rest may differ. Finish the "
                "run first. In a loop of your own, take the examples from `pending`."
            )
        if not _has_finished_a_random_sample(self.whole or self):
            return (
                "The run is unfinished, and its finished examples are not the start of the sample "
                "order, so they may differ from the rest. Finish the run first."
            )
        if self.whole and not _is_group_of_an_input_field(self, self.whole):
            return (
                "This selection may depend on labels or scores. Call `agreement` on the unfiltered "
                "run, or on all the results that have one value in a field of the input."
            )
        return None


def _has_finished_a_random_sample(run: Population) -> bool:
    """Whether no example without a result comes before one with a result, in the sample order."""
    is_pending = bytearray(len(run.table))
    for row in run.table.with_status("pending"):
        is_pending[row] = True
    if True not in is_pending:
        return True
    finished = {key for row, (key, _) in enumerate(run.slots()) if not is_pending[row]}
    last = max(map(sample_rank, finished), default=b"")
    return all(key in finished or sample_rank(key) > last for key, _ in run.slots())


def _is_group_of_an_input_field(selection: Population, whole: Population) -> bool:
    """Whether a selection is exactly the results that have one value in a field of the input."""
    shared: dict[str, str] | None = None
    for one in Columns(["status", "input"]).slices(selection.read):
        found = {name: set(map(to_text, values)) for name, values in one.columns.items()}
        same = {name: values.pop() for name, values in found.items() if len(values) == 1}
        shared = same if shared is None else dict(shared.items() & same.items())
    if not (shared := {name: v for name, v in (shared or {}).items() if name != "status"}):
        return False
    sizes = Counter[str]()
    for one in Columns(["status", *shared]).slices(whole.read):
        for name, value in shared.items():
            sizes[name] += sum(to_text(other) == value for other in one.column(name))
    return len(selection.table) in sizes.values()
