"""The check against the record: does the code still do what it did for a few saved results?

It finds edits that fingerprints cannot, such as a prompt inside a framework's object. `checker`
picks the results, `trial` runs the code on one with the saved replies, and `differences` tells
an edit from what varies by itself. The check sends nothing to a model, and writes nothing.
"""
