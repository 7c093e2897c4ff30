"""Fingerprints of version 1, for runs that were stored with them. Their values must not change."""
