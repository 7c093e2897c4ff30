"""Finds out which of the user's files a task or a scorer reads while it runs.

`open_hooks` sees each file being opened. `tracker` decides whether the file belongs to one example
or to all, and records its hash before any result that may depend on it. `authors` tells
whether calls wrote the file, and `caches` keeps a file's old content from reaching a later run.
"""
