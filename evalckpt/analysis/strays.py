"""Finds the runs of a folder that have no place in its table of models by tasks.

A row has a mean only if it has every column, so one stray column would leave no row with a mean.
"""

from collections import Counter
from collections.abc import Sequence

NO_VALUE = "-"  # the row or the column of a run whose config lacks the field

Position = tuple[str, str]  # a run's row and column


def _without_column(positions: Sequence[Position]) -> set[Position]:
    """The positions with no column, unless every row has one, as when a setting has a default."""
    lacking = {position for position in positions if position[1] == NO_VALUE}
    rows = {row for row, column in positions if column != NO_VALUE}
    is_shared = len(rows) > 1 and all((row, NO_VALUE) in lacking for row in rows)
    return {position for position in lacking if not (is_shared and position[0] in rows)}


def _isolated(positions: set[Position]) -> set[Position]:
    """The positions that share no row or column, if the others fill a table of several rows."""
    rows, columns = (Counter(position[axis] for position in positions) for axis in (0, 1))
    alone = {(row, column) for row, column in positions if rows[row] == columns[column] == 1}
    height, width = len(rows) - len(alone), len(columns) - len(alone)
    return alone if height > 1 and len(positions) - len(alone) == height * width else set()


def stray_positions(positions: Sequence[Position]) -> set[Position]:
    """Return the positions whose runs the table should leave out. Some position always remains."""
    strays = _without_column(positions)
    rest = set(positions) - strays
    return strays | _isolated(rest) if rest else set()
