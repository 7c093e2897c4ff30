"""Copies runs into a new run: all of several runs in a merge, or part of one in a prune."""
