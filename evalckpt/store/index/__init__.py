"""What the log contains, in a form that is quick to look things up in.

`index` holds every intact record: `slots` has the entries of single examples, `totals` their sums,
and `directory` their positions in the log. `snapshot` saves all of that with the result `table`.
The order in which the writers' files are read never changes anything here.
"""
