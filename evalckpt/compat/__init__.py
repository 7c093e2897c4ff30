"""Holds all the code that exists only for runs of format 1 and fingerprints of version 1.

The hashes that this package computes must never change, because stored runs are compared with them.
"""
