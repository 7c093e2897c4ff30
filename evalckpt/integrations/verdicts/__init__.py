"""The ready scorers: what answer an output states, and whether it is the target."""
