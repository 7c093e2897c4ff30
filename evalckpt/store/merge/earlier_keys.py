"""Finds the keys that an example had before it was edited, in a run without `key`.

Such a key is a hash of the example. Two keys are taken for one example if the task made the same
request for both, and no two examples of one dataset are known to share that request.
"""

from collections import defaultdict
from collections.abc import Collection

from evalckpt.store.read.saved_steps import content_of
from evalckpt.store.read.view import View


class EarlierKeys:
    """The keys of one run that were made from an example's content, and have left the dataset."""

    def __init__(self, view: View) -> None:
        index = view.rules.index
        self.present = set(map(str, view.keys()))
        hashes: dict[str, str] = {}
        self._chunks: dict[str, set[str]] = defaultdict(set)
        for name in index.chunks.places:
            for example in index.chunks.ids(name):
                hashes[str(example.key)] = example.hash
                self._chunks[str(example.key)].add(name)
        for slot in index.all.results:
            hashes |= {str(entry.key): entry.hash for entry in index.all.chain(slot)}
        askers: dict[str, set[str]] = defaultdict(set)
        for table in (index.all.steps.values(), index.all.requests.values()):
            for step in (step for steps in table for step in steps):
                hashes.setdefault(str(step.key), step.hash)
                if (step.model or step.content) and not step.scorer:
                    askers[content_of(step)].add(str(step.key))
        made = {key for key, content in hashes.items() if key.partition("-")[0] == content}
        self.all = made - self.present
        self._links: dict[str, set[str]] = defaultdict(set)
        for keys in askers.values():
            if keys & self.all and not self._has_several_examples(keys):
                for key in keys:
                    self._links[key] |= keys

    def _has_several_examples(self, keys: set[str]) -> bool:
        chunks = [name for key in keys for name in self._chunks[key]]
        return len(keys & self.present) > 1 or len(set(chunks)) < len(chunks)

    def linked_to(self, keys: Collection[str]) -> set[str]:
        """Return the other keys, earlier or present, that these examples have had."""
        found, new = set[str](), set(keys)
        while new:
            found |= new
            new = {other for key in new for other in self._links.get(key, ())} - found
        return found - set(keys)
