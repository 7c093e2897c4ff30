"""What goes into a line: record schemas, the value codec and fingerprints.

A value comes back equal to what went in, or is refused when it is stored. Reading uses no
pickle and imports nothing that a file names. A fingerprint depends on no address, hash seed,
file name or library version.
"""
