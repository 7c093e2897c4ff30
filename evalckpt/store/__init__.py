"""A run on storage: reading what its records add up to (`read`), and adding records (`write`).

`index` finds the records, `settings` checks a new writer against the run, and `merge` joins runs.
The log and the labels are the only truth, and reading never writes. Other packages never touch the
`Index` or the `Journal`. They read through `read`, and write through `PerExampleCheckpointer` and
its `Recorder`, or through `labels`.
"""
