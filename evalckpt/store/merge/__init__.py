"""Makes one run from several. `merging` is the entry point, and the source runs are only read."""
