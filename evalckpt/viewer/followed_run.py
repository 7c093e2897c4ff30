"""A run that is read again when its files change, and that may at times fail to open."""

from abc import ABC, abstractmethod

from evalckpt.errors import EvalckptError
from evalckpt.fs import Storage
from evalckpt.text import printable
from evalckpt.viewer.changes import Change, RunWatcher


def problem_of(error: Exception) -> str:
    """Say why a run does not open. An error of ours explains itself, and others need their type."""
    return printable(
        str(error) if isinstance(error, EvalckptError) else f"{type(error).__name__}: {error}"
    )


class FollowedRun(ABC):
    """Has either the run's `state`, or the `problem` that keeps the run from opening."""

    def __init__(self, storage: Storage, watches_inbox: bool) -> None:
        self.storage = storage
        self.state = self.problem = ""
        self._watcher = RunWatcher(storage, watches_inbox)

    @property
    def is_live(self) -> bool:
        return self._watcher.expects_records(self.state)

    def check(self) -> Change:
        try:
            return self._watcher.check(self.state)
        except EvalckptError:
            return Change.REPLACED  # Opening the run will say what is wrong.

    def update(self, change: Change) -> bool:
        """Read what `check` has found, and return whether anything shown may have changed."""
        before, problem = self.problem, ""
        try:
            if change is Change.REPLACED:
                self._close()
            has_changed = self._read(change)
        except Exception as error:  # Whatever is wrong with one run, the viewer goes on.
            has_changed, self.state, problem = False, "", problem_of(error)
            self._close()  # The reader may have stopped in the middle of a file.
        self.problem = problem
        return has_changed or problem != before

    @abstractmethod
    def _read(self, change: Change) -> bool:
        """Open the run if it is closed, set `state`, and return whether the run has changed."""

    @abstractmethod
    def _close(self) -> None: ...
