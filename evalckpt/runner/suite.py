"""Runs a suite: many runs with one set of workers, one budget and one progress bar.

The caller's thread prepares each run, and calls `on_result`. A run that may overlap with others
works on a thread of its own, and any other run on the caller's. The next run begins once all jobs
of the earlier runs have been given a worker. With `Until(best=True)`, runs are opened again in
rounds, as `BestRunSearch` plans them.
"""

import contextvars
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from queue import Empty
from typing import NamedTuple

from evalckpt.analysis.run import Run
from evalckpt.analysis.run_summary import UnloadedRun
from evalckpt.errors import EvalckptError, RunStopped
from evalckpt.fs import Storage, open_storage
from evalckpt.limits.limiter import SharedLimits
from evalckpt.limits.reservations import open_batch_reservation
from evalckpt.limits.stop import LAST_SAVE_SECONDS, Stop
from evalckpt.runner.arguments import Arguments
from evalckpt.runner.best.search import BestRunSearch
from evalckpt.runner.evaluation import Evaluation, Start
from evalckpt.runner.progress import SuiteProgress
from evalckpt.runner.signals import Signals
from evalckpt.runner.suite_context import SuiteContext
from evalckpt.store.planned import update_plan
from evalckpt.store.read.run_reader import RunReader
from evalckpt.text import brief, count, tell

_MOST_OPEN = 100  # Runs that only wait for batches pile up, and each holds a few files open.
_TICK_SECONDS = 0.01
# How a suite names a run's folder: by the chosen values, or "run" if there are none to show.
_MEMBER_NAME = re.compile(r".*=.*|run(-[0-9a-f]{8})?")


class Member(NamedTuple):
    path: str
    prepare: Callable[[], Start]  # It is called each time that the run is opened.
    task: str = ""  # Runs of tasks with different names are never compared.
    is_slow_to_open: bool = False


class Suite:
    """`shared` has the keywords that apply to all runs. `hint` tells the user how to resume."""

    def __init__(self, shared: Arguments, members: Sequence[Member], hint: str) -> None:
        self.runs: dict[str, Run] = {}
        self.problems: dict[str, Exception] = {}  # the error that ended each run, by path
        self._shared = shared
        self._members = members
        self._hint = hint
        self._stop = Stop()
        self._active: dict[str, Evaluation] = {}
        progress = SuiteProgress(len(members), False if shared.dry_run else shared.progress)
        limits = SharedLimits(shared.budget, shared.rate, shared.shard, len(members))
        root = open_storage(shared.path, shared.storage_options).label
        self._suite = SuiteContext(self._stop, Signals(self._stop), limits, progress, root)
        self._search = BestRunSearch(self._suite, len(members))

    def run(self) -> None:
        stop, signals = self._stop, self._suite.signals
        with signals.handled():
            with closing(self._suite.progress):
                try:
                    with signals.breakable(patient=False):
                        self._update_plan()
                        self._count_earlier_spending()
                    self._run_all(self._members)
                    self._run_rounds()
                except BaseException as error:
                    self._end_all(error)
                self._wait(lambda: not self._active)
            if stop.interrupted:
                tell(f"Interrupted. Finished work is saved in {self._shared.path}. {self._hint}")
            if stop.cause is not None:
                raise stop.cause
        self._update_plan()

    def _run_all(self, members: Iterable[Member]) -> None:
        for member in members:
            self._wait(self._has_room)
            if self._stop.cause is None:
                self._begin(member)
        self._wait(lambda: not self._active or self._stop.cause is not None)

    def _run_rounds(self) -> None:
        members = {member.path: member for member in self._members}
        tasks_of_failed = {members[path].task for path in self.problems}
        rounds = self._search.rounds(tasks_of_failed, self.problems)
        while self._stop.cause is None and (paths := next(rounds, None)) is not None:
            self._run_all(map(members.__getitem__, paths))

    def _update_plan(self) -> None:
        """Let `status` know of the runs that have not begun."""
        if not self._shared.dry_run:
            root = open_storage(self._shared.path, self._shared.storage_options)
            update_plan(root, [member.path.rpartition("/")[2] for member in self._members])

    def raise_problems(self) -> None:
        """Raise the first error that ended a run, or one `RunStopped` for all stopped runs."""
        problems = self.problems
        if other := next((e for e in problems.values() if not isinstance(e, RunStopped)), None):
            raise other
        if problems:
            reasons = "\n".join(dict.fromkeys(map(str, problems.values())))
            raise RunStopped(
                f"{len(problems):,} of {count(len(self._members), 'run')} stopped early: "
                f"{brief(', '.join(problems), 300)}.\n{reasons}"
            )

    def _count_earlier_spending(self) -> None:
        """Count what every run has spent before any begins, so that none spends it again."""
        limits, shard = self._suite.limits, self._shared.shard
        if (budget := limits.budget) is None:
            return
        shards, members, former = shard[1] if shard else 1, [], []
        for member in self._members:
            with suppress(EvalckptError):  # Opening the run will say what is wrong.
                members.append(open_storage(member.path, self._shared.storage_options))
        addresses = {storage.address for storage in members}
        others = [one for one in self._folders_of_runs() if one.address not in addresses]
        for storage in (*members, *others):
            with suppress(EvalckptError):  # There is no run yet, or it cannot be read.
                reader = RunReader(storage)
                reader.headers()
                spent, batches = reader.spending(shard)
                sizes = {b.name: math.ceil(b.size / shards) for b in batches if not b.is_closed}
                limits.add_run(storage.address, spent)
                if storage.address in addresses:
                    limits.reserve_open_batches(storage.address, batches, sizes)
                    continue
                for batch in batches:  # These will be billed, but this start will not collect them.
                    size = sizes.get(batch.name, 0)
                    budget.add_spent(open_batch_reservation(batches, batch, size).estimate())
                former += [storage.label] if sizes or spent.keys() & budget.caps else []
        if former:
            budget.remark = (
                f"That counts {count(len(former), 'run')} that the suite no longer has: "
                f"{brief(', '.join(former), 200)}. "
            )

    def _folders_of_runs(self) -> list[Storage]:
        """Return the folders of the runs that the suite may have had at any time.

        The budget is the suite's, so a run still counts after its model has been taken out. A suite
        puts its runs directly under its root, and names them after their settings. A run that lies
        deeper, or that the user has named, belongs to something else.
        """
        root = open_storage(self._shared.path, self._shared.storage_options)
        names = sorted(root.list().folders)
        return [root.child(name) for name in names if _MEMBER_NAME.fullmatch(name)]

    def _has_room(self) -> bool:
        active = self._active.values()
        is_busy = self._suite.workers.has_queue or not all(one.has_submitted_all for one in active)
        return (
            self._stop.cause is not None or not active or not (is_busy or len(active) >= _MOST_OPEN)
        )

    def _wait(self, is_over: Callable[[], bool]) -> None:
        """Wait, and meanwhile call the callbacks that the runs' threads have queued."""
        callbacks, overdue_since = self._suite.callbacks, 0.0
        while not (is_over() and callbacks.empty()):
            try:
                with self._suite.signals.breakable():
                    callbacks.get(timeout=_TICK_SECONDS)()
            except Empty:
                pass
            except BaseException as error:
                self._end_all(error)
            if self._stop.is_overdue:  # A run may be stuck in users' code, such as its dataset's.
                overdue_since = overdue_since or time.monotonic()
                if time.monotonic() - overdue_since > 2 * LAST_SAVE_SECONDS:
                    return

    def _end_all(self, error: BaseException) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self._stop.request(error)
        elif not self._stop.interrupted:
            self._stop.interrupt(error)

    def _begin(self, member: Member) -> None:
        try:
            with self._suite.signals.breakable(patient=False):
                for other in self._active.values():
                    other.learn_state_so_far()
                start = member.prepare()
                evaluation = self._search.evaluation(
                    member.path, member.task, member.is_slow_to_open, start
                )
        except Exception as error:
            self._ended(member, error)
            return
        if not evaluation.is_on_own_thread:
            self._wait(lambda: not self._active)
        self._active[member.path] = evaluation
        self._stop.add_follower(evaluation.stop)
        if evaluation.is_on_own_thread:
            work = contextvars.copy_context().run, self._work, member, evaluation
            threading.Thread(
                target=work[0], args=work[1:], name="evalckpt-run", daemon=True
            ).start()
        else:
            self._work(member, evaluation)

    def _work(self, member: Member, evaluation: Evaluation) -> None:
        outcome: Run | BaseException
        try:
            outcome = evaluation.run_with(None)
            outcome = outcome if self._shared.dry_run else UnloadedRun(outcome)
        except BaseException as error:
            outcome = error
        self._suite.callbacks.put(lambda: self._ended(member, outcome))

    def _ended(self, member: Member, outcome: Run | BaseException) -> None:
        if evaluation := self._active.pop(member.path, None):
            self._stop.remove_follower(evaluation.stop)
        if not (isinstance(outcome, Run) and self._search.has_more_openings(member.path)):
            self._suite.progress.end_run()
        self.runs.pop(member.path, None)
        if isinstance(outcome, Run):
            self.runs[member.path] = outcome
        elif not isinstance(outcome, Exception):
            self._end_all(outcome)
        elif outcome is not self._stop.cause:
            if str(outcome) not in map(str, self.problems.values()):
                kind = "" if isinstance(outcome, EvalckptError) else f"{type(outcome).__name__}: "
                self._suite.progress.say(f"{member.path} has stopped. {kind}{outcome}")
            self.problems[member.path] = outcome
