"""A run on storage: reading what its records add up to (`read`), and adding records (`write`).

The log is the only truth, and reading never writes. The journal, the index and the log are private.
Other packages read through `RunReader`, `View` and `Rules`, and write through `Recorder`.
"""
