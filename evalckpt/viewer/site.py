"""What the viewer serves from its path: one run, or a front page and the runs under a folder."""

import difflib
import gc
import threading
from contextlib import suppress
from typing import Any

from evalckpt.errors import EvalckptError, NotARun
from evalckpt.fs import PathLike, StorageOptions, open_parent
from evalckpt.store.folder import is_run
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.viewer.confinement import ConfinedStorage, is_plain_name
from evalckpt.viewer.served_folder import ServedFolder, message_html
from evalckpt.viewer.served_run import ServedRun

_MOST_OPEN_RUNS = 6


def _similar_folder(path: str, options: StorageOptions) -> str:
    """A sentence that suggests a folder whose name is nearly the one that was typed, or ""."""
    with suppress(EvalckptError):
        parent, name = open_parent(path.rstrip("/"), options)
        others = set(parent.list().folders)
        for similar in () if name in others else difflib.get_close_matches(name, others, 1):
            return f" Did you mean {parent.child(similar).label}?"
    return ""


class Site:
    """Answers the page by the name of a run. The name "" stands for the path itself."""

    def __init__(self, path: PathLike, options: StorageOptions) -> None:
        """Raises an error if the path cannot be listed, or names a revision that is not there."""
        folder, self._revision = locate(path, options)
        self._root = ConfinedStorage(folder)
        self.label = folder.label + (f"@{self._revision}" if self._revision else "")
        waiting = f"There is no run at {self.label} yet. If one starts there, it will be shown."
        # The hint is only for the terminal, since it names a folder outside the path.
        self.warning = "" if any(folder.list()) else waiting + _similar_folder(str(path), options)
        self._folder = None if is_run(self._root) else ServedFolder(self._root, waiting)
        if self._folder is None:
            reader = RunReader(self._root, self._revision)
            if self._revision:
                reader.headers()
        self._runs: dict[str, ServedRun] = {}  # the most recently used last
        self._lock = threading.Lock()
        if folder.has_slow_requests:
            # An unused client of s3fs prints a traceback if it is freed on the server's event loop.
            gc.collect()
        # Reading begins now, while the browser is still starting.
        threading.Thread(target=self.version, args=[""], daemon=True).start()

    def _front(self, name: str) -> ServedFolder | None:
        is_front = not name and self._folder and not self._folder.has_become_a_run
        return self._folder if is_front else None

    def run(self, name: str) -> ServedRun:
        """The run of this name, which is not opened until it is used."""
        if name and not (self._front("") and is_plain_name(name)):
            raise NotARun(f"{self.label} has no run named {name!r:.200}.")
        with self._lock:
            if (run := self._runs.pop(name, None)) is None:
                run = ServedRun(
                    self._root.child(name) if name else self._root, self._revision, name
                )
            self._runs[name] = run
            if len(self._runs) > _MOST_OPEN_RUNS:
                oldest = self._runs.pop(next(iter(self._runs)))
                threading.Thread(target=oldest.close, daemon=True).start()  # It may be in use.
        return run

    def version(self, name: str) -> str:
        """A text that changes whenever the page for this name should be drawn again."""
        try:
            return (self._front(name) or self.run(name)).version()
        except NotARun:
            return ""

    def heading(self, name: str) -> str:
        """The HTML of the front page, or of a run's heading, or of why the run does not open."""
        if front := self._front(name):
            return front.heading()
        try:
            return self.run(name).heading()
        except NotARun as error:
            return message_html(name or self.label, str(error))

    def describe(self, name: str) -> dict[str, Any] | None:
        """What `RunQueries.describe` gives, or `None` if there is no list of examples to show."""
        if self._front(name):
            return None
        with suppress(NotARun), self.run(name).reading() as queries:
            return queries.describe()
        return None
