"""Compares a new writer's settings and examples with those that the run was made with.

The outcome is the header to write under, or a `ConfigMismatch`. Nothing here writes.
"""
