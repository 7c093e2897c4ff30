"""Defines what a line of the log holds: the kinds of record, and how values are stored and hashed.

A value comes back equal to what went in, or is refused when it is stored. Reading never uses
pickle, and never imports a module that a file names. A value's hash does not depend on memory
addresses, the hash seed, file names or library versions.
"""
