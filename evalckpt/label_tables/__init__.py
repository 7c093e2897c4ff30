"""Reads labels from a table, as people save one from a spreadsheet.

Nothing here writes to a run. A row gives no label to an output other than the one that it shows,
and what an export wrote is never taken for a new label.
"""
