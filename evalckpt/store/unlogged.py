"""The steps that an executor's workers have left in the inbox, for a reader of a run at work."""

from collections import ChainMap, defaultdict
from contextlib import suppress

from evalckpt.fs import Storage
from evalckpt.records.schema import Key
from evalckpt.store.examples import slot_of
from evalckpt.store.read.view import View
from evalckpt.store.write.inbox import Inbox, PendingStep


class UnloggedSteps:
    """Follows a run's inbox. Each file is read once, and forgotten when the driver has taken it."""

    def __init__(self, storage: Storage) -> None:
        self._inbox = Inbox(storage)
        self._steps: dict[str, PendingStep] = {}

    def refresh(self) -> set[Key]:
        """Read the inbox, and return the keys whose steps in it have changed."""
        before, now = self._steps, {}
        for name in self._inbox.names():
            with suppress(FileNotFoundError):
                if step := before.get(name) or self._inbox.read(name):
                    now[name] = step
        self._steps, both = now, before | now
        return {both[name].record.key for name in before.keys() ^ now.keys()}

    def attach_to(self, view: View) -> None:
        """Add the steps to those of a view's pending results."""
        rules, by_slot = view.rules, defaultdict(list)
        for step in self._steps.values():
            by_slot[slot_of(step.record.key, step.record.repeat)].append(step.record)
        blobs = dict(ChainMap(*(step.blobs for step in self._steps.values())))
        rules.unlogged, stored = dict(by_slot), rules.index.blobs.read
        rules.read_blob = lambda name: blobs[name] if name in blobs else stored(name)
