"""The search for the best run, on rows of scores and with no run."""

from evalckpt.analysis.elimination import Elimination


def eliminate(names, rows):
    """Return the finished elimination, and the calls that it needed."""
    elimination, calls = Elimination(names), 0
    for row in rows:
        calls += len(elimination.remaining)
        elimination.add(row)
        if elimination.best:
            break
    return elimination, calls
