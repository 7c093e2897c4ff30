"""Opens the runs that `reuse` names, and reports what has been taken from each."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from evalckpt.errors import BadInput, EvalckptError
from evalckpt.fs import Storage, StorageOptions, open_storage
from evalckpt.records.schema import Header
from evalckpt.store.folder import MARKERS, candidates, is_inside
from evalckpt.store.read.headers import config_changes
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.read.saved_steps import RunSteps
from evalckpt.text import brief, count, keyword


def open_runs(
    paths: Sequence[str], options: StorageOptions, own: Storage, say: Callable[[str], None]
) -> list[RunSteps]:
    """Open the runs at or under the paths for reading, except the run `own`."""
    runs, seen = [], {own.real_address()}
    for path in paths:
        root = open_storage(path, options)
        folders = list(candidates(root, MARKERS))
        if not folders and not is_inside(own, root):
            raise BadInput(
                f"There is no run at or under {root.label} to reuse. Check the path, or take it "
                f"out of {keyword('reuse')}."
            )
        for folder in folders:
            if (address := folder.real_address()) in seen:
                continue
            seen.add(address)
            try:
                runs.append(run := RunSteps(RunReader(folder).view().rules))
            except EvalckptError as error:
                if address == root.real_address():
                    raise BadInput(f"{folder.label} cannot be reused: {error}") from error
                say(f"{folder.label} cannot be reused, and is left out: {error}")
                continue
            if all(header.format == 1 for header in run.headers.values()):
                say(f"{run.label} is from the first release, whose calls cannot be reused.")
            if run.has_damage():
                say(f"{run.label} is damaged in places. Only its intact calls can be reused.")
    return runs


class Reuse:
    """The other runs whose calls may be replayed, and a count of the calls taken from them."""

    def __init__(self, runs: list[RunSteps], header: Header) -> None:
        self.runs = runs
        self._header = header
        self._origins: dict[str, tuple[str, Header, str]] = {}
        self._taken: Counter[str] = Counter()
        self._lock = threading.Lock()

    def origin(self, run: RunSteps, identity: str, other_scorer: str) -> str:
        """Return a name for the settings of another run, to pass to `count`.

        `other_scorer` names the scorer that reuses the call, if that scorer had another config
        in the other run. Otherwise it is empty.
        """
        name = f"{run.label} {identity} {other_scorer}"
        self._origins[name] = run.label, run.headers[identity], other_scorer
        return name

    def count(self, origin: str) -> None:
        if origin in self._origins:
            with self._lock:
                self._taken[origin] += 1

    def describe(self) -> Iterator[str]:
        totals, differences = Counter[str](), dict[str, dict[str, None]]()
        for origin, taken in self._taken.items():
            label, old, scorer = self._origins[origin]
            lines = config_changes(old.config, self._header.config)
            lines += [f"the config of the scorer {scorer!r}"] * bool(scorer)
            totals[label] += taken
            differences.setdefault(label, {}).update(dict.fromkeys(lines))
        for label, taken in totals.most_common():
            how = brief("; ".join(differences[label]), 500)
            how = f", whose config differs ({how})" if how else ""
            yield f"Reused {count(taken, 'call')} from {label}{how}."
        if self.runs and not totals:
            where = self.runs[0].label if len(self.runs) == 1 else count(len(self.runs), "run")
            yield f"Reused no call from {where}."
