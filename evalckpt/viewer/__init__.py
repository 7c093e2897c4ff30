"""Serves the report page for a run or a folder of runs, which may still be at work.

It answers only its own page on this machine, serves nothing outside the path that it was given,
executes nothing that a run names, and writes only labels. Starlette and uvicorn are an extra, so
only `guard`, `routes` and `server` import them.
"""
