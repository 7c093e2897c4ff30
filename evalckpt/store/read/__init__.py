"""From records to results. Nothing here writes.

`Index` holds what recovery found, `Rules` says which of it counts under one set of settings,
and `View` lays that out in dataset order. The order in which writers' files are read changes
nothing.
"""
