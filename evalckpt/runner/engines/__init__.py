"""Engines decide where jobs run: in the calling thread, on threads, on a loop or on an executor.

Every engine runs the same job coroutine, and gives it a way to call users' code and to wait.
"""
