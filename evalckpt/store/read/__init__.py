"""Turning a run's records into results. Nothing here writes.

Read the modules in this order, in which each builds on earlier ones. `index` holds every intact
record: `slots` has the entries of single examples, `totals` their sums, and `directory` their
positions in the log. `rules` decides which records count under one set of settings, and `replays`
which saved steps may be reused. `resolver` applies the rules to fill the result `table`, which
`snapshot` saves together with the directory. `view` presents the rows in the order of the recorded
`dataset`, and `result` reads one row's values from the log.

The order in which the writers' files are read never changes a result.
"""
