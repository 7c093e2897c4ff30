"""Runs an eval: `plan` says what is left, `job` does one piece of that, and `engines` say where.

`evaluation` holds one call of `evaluate` together. It opens a `PerExampleCheckpointer`, and every
output and score is saved through that. `suite` runs many evaluations side by side.
"""
