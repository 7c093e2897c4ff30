"""Finds what a task or a scorer depends on: the code it can reach and the values it reads.

`Inspection` is the entry point. Starting at a function, a `Walk` finds the source, hashes the
syntax tree, and follows each name through the live objects. Each function or value that it reaches
gets a fingerprint, so a later start can tell exactly what was edited. Two kinds of value are
excluded: state, which the task itself writes, and operational values such as addresses and
timeouts.

Inspection never imports or runs the user's code. It records hashes and names, never values. A
fingerprint does not depend on memory addresses, the hash seed, the Python version or the project's
location. Fingerprints are stored in runs, so the way they are computed must not change.
"""
