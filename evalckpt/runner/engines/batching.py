"""The engine for a task that takes a list: one inner engine makes the calls, and another scores."""

import threading

from evalckpt.runner.engines.base import Engine
from evalckpt.runner.job.caller import Caller
from evalckpt.runner.job.job_runner import RunJob
from evalckpt.runner.job.lists import Group, group_of
from evalckpt.runner.plan.planner import Job

_MOST_UNSCORED = 100_000  # Each unscored job holds its example and its output in memory.


def handing_back(run: RunJob) -> RunJob:
    """Wrap `run`, so that every job of a group is handed back once, however the call ends."""

    async def run_and_hand_back(group: Group, caller: Caller) -> None:
        take_back, left = group.on_done, {id(job): job for job in group.members}
        group.on_done = lambda job: take_back(left.pop(id(job)))
        try:
            await run(group, caller)
        finally:
            for job in left.values():
                take_back(job)

    return run_and_hand_back


class Batching(Engine):
    takes_lists = True

    def __init__(self, calls: Engine, scoring: Engine, size: int) -> None:
        self.finished = scoring.finished
        self.workers = calls.workers
        self._calls = calls
        self._scoring = scoring
        self._size = size
        self._gathered: list[Job] = []
        self._calling = 0  # how many jobs are in lists that have been submitted
        self._lock = threading.Lock()

    @property
    def capacity(self) -> int:
        return _MOST_UNSCORED + self._size * self._calls.capacity

    def _count(self, change: int) -> None:
        self._calling += change
        self.is_full = self._calling >= self._size * self._calls.capacity

    def submit(self, job: Job) -> None:
        if job.entry is not None:
            with self._lock:
                self._scoring.submit(job)
            return
        self._gathered.append(job)
        if len(self._gathered) == self._size:
            self.flush()

    def flush(self) -> None:
        while not self._calls.finished.empty():
            self._calls.finished.get()
        if jobs := self._gathered:
            self._gathered, group = [], group_of(jobs)
            group.on_done = self._take_back
            with self._lock:
                self._count(len(jobs))
            self._calls.submit(group)

    def _take_back(self, job: Job) -> None:
        with self._lock:
            self._count(-1)
            if job.entry is None:
                self.finished.put((job, None))
            else:
                self._scoring.submit(job)

    def close(self) -> None:
        self._calls.close()
        self._scoring.close()
