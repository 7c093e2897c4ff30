"""Turns a run's records into results. Nothing here writes.

`rules` decides which records count under one set of settings, and `replays` which saved steps may
be reused. `resolver` applies the rules to fill the result table. `view` presents the rows in the
order of the recorded `dataset`, and `result` reads one row's values from the log. `run_reader`
opens a run, and gives its views.
"""
