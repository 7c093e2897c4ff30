"""Reading a run: the `Run` mapping, summaries, tables, exports, comparisons and reports.

Nothing here writes to a run or executes anything that one names. A mean is never shown
without the counts of what it leaves out.
"""
