"""Reads runs: the `Run` mapping, summaries, tables, exports, comparisons and leaderboards.

Nothing here writes to a run, or executes code that a run names. A mean is never shown without the
counts of the examples that it leaves out.
"""
