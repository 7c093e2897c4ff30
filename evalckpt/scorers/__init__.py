"""The ready scorers: each reads the answer that an output states, and compares it with a target.

`Match` is the scorer. `statements` finds where an output states its answer, and `numbers`,
`letters` and `texts` read one kind of answer each. Reading takes time in proportion to the output's
length. Verdicts are stored in runs, so a change to any verdict must raise `_RULES` in `match`.
"""
