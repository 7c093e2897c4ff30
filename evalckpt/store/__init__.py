"""A run on storage: what its records add up to (`read`), and how more are added (`write`).

The log is the only truth, and reading never writes. The journal, the index and the log are
private: other packages use `RunReader`, `View` and `Rules` to read, and `Recorder` to write.
"""
