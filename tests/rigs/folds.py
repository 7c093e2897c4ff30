"""A run's records, read in another order than the usual one."""

from random import Random

from evalckpt import Run
from evalckpt.fs import open_storage
from evalckpt.log.reader import LogReader
from evalckpt.store.examples import slot_of
from evalckpt.store.index.index import Index
from evalckpt.store.read.headers import current_header
from evalckpt.store.read.replays import Replays, Work
from evalckpt.store.read.rules import Rules
from evalckpt.store.read.view import View


def fold(path, seed=None):
    """All that counts. With a seed, writers' lines are interleaved, each writer's in its order."""
    index = Index(open_storage(path))
    lines = [
        (writer, line)
        for folder in ("copies", "log")
        for writer, some in LogReader(index.files, folder).read()
        for line in some
    ]
    queues = {writer: iter([line for w, line in lines if w == writer]) for writer, _ in lines}
    turns = [writer for writer, _ in lines]
    if seed == 0:
        turns.sort(reverse=True)
    elif seed:
        Random(seed).shuffle(turns)
    for writer in turns:
        index.add(writer, [next(queues[writer])])
    rules = Rules(index, current_header(index))
    view = View(rules)
    slots = [(slot_of(entry.key, entry.repeat), entry.hash) for entry in view.rows]
    return [
        [(result, result.metadata, result.explanations) for result in Run(view).results()],
        [
            [[s.position for s in some] for some in Replays(rules).usable(Work(*slot))]
            for slot in slots
        ],
        [len(rules.crashes(*slot)) for slot in slots],
        view.spending.split(),
    ]
