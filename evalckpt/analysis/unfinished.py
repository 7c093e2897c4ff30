"""The mark and the notes on figures that cover only part of a run's examples."""

from collections.abc import Iterable

from evalckpt.store.read.view import Counts

PARTIAL_MARK = "~"
PEEKING = (
    "Intervals and tests hold for a part whose size was fixed beforehand. If you peek, and stop "
    "when the figures look good, they overstate the difference. Resume to go on: an early stop is "
    "sound only once `until` has decided."
)
STOPPING_BIAS = "Such a mean tends to be too good for a winner, and too poor for a loser."


def is_partial(counts: Counts, is_stopped: bool) -> bool:
    """Return whether a run has some results, but not yet all.

    After an edit to a scorer, `until` may stop a run that has all its outputs but not all scores.
    """
    has_begun = bool(counts.done + counts.failed)
    return has_begun and (is_stopped or counts.pending > 0 or counts.total is None)


def marked(figure: str, is_partial: bool) -> str:
    """Return a formatted mean, with the mark if it covers only part of the examples."""
    return f"{figure} {PARTIAL_MARK}" if is_partial and figure != "-" else figure


def partial_notes(runs: Iterable[tuple[str, Counts, bool]]) -> list[str]:
    """Explain the mark, given each run's name, its counts, and whether `until` stopped it."""
    partial = [
        (name, is_stopped) for name, counts, is_stopped in runs if is_partial(counts, is_stopped)
    ]
    notes = []
    if stopped := [name for name, is_stopped in partial if is_stopped]:
        notes.append(f"{PARTIAL_MARK} {_listed(stopped)} stopped early. {STOPPING_BIAS}")
    if others := [name for name, is_stopped in partial if not is_stopped]:
        verb = "are" if others[1:] else "is"
        notes.append(f"{PARTIAL_MARK} {_listed(others)} {verb} unfinished. {PEEKING}")
    return notes


def withdrawn_notes(names: list[str]) -> list[str]:
    """The note on the runs that `until` stopped, and whose decision no longer holds."""
    if not names:
        return []
    return [
        f"{_listed(names)} no longer {'have' if names[1:] else 'has'} a decision: results or "
        "labels, here or in the run compared with, have changed since `until` decided. Run again "
        "with `until` to decide anew, or without it to finish. Saved outputs are reused."
    ]


def _listed(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1:,} more"
