"""A run on storage: what its records add up to, and how more are added.

The log is the only truth. `Index` recovers it, `Rules` says which records count under one
identity, `View` lays them out in dataset order, and `Recorder` appends. Reading never writes.
"""
