"""What a reader needs to go through a run of any size, with only a few records in memory."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

from evalckpt.records.schema import ResultEntry
from evalckpt.store.examples import key_of
from evalckpt.store.read.steps import of_result
from evalckpt.store.read.view import View

_MOST_LOADED = 1000


def has_steps(view: View) -> bool:
    return view.rules.index.totals.has_steps or bool(view.rules.unlogged)


def places_with_records(view: View, places: Iterable[int]) -> list[int]:
    """Return the places whose examples have any record, in the log or in the inbox."""
    newest, keys = view.rules.index.directory.newest, view.result_table.cursor.table.keys
    unlogged = {view.place_of(key_of(slot)) for slot in view.rules.unlogged}
    return [place for place in places if newest[keys[place]] or place in unlogged]


def has_steps_so_far(view: View, entry: ResultEntry) -> bool:
    """Return whether a result is pending, and has steps that the next attempt would replay."""
    return not entry.position and bool(of_result(view.rules, entry))


def lines_of(view: View, places: Sequence[int]) -> list[bytes]:
    """Return the lines of the log that concern each of these examples, without decoding any."""
    index, keys = view.rules.index, view.result_table.cursor.table.keys
    positions = [index.directory.positions(keys[place]) for place in places]
    lines = iter(index.files.lines(list(chain.from_iterable(positions))))
    return [b"".join(islice(lines, len(some))) for some in positions]


def unload_records(view: View) -> None:
    """Drop the records in memory if there are many. No other thread may be using the reader."""
    if view.can_look_up:
        view.rules.index.unload_all(_MOST_LOADED)
