"""Writes to a run. `Recorder` builds the records, and `Journal` appends them to files."""
