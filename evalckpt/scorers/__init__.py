"""The ready scorers: `Judge`, which has its own package, and `Match`.

`Match` compares the answer that an output states with a target. `reading` has the rules for reading
an output, and `statements` finds where one states an answer. `numbers`, `letters`, `words` and
`formulas` read one kind of answer each.
Reading takes time in proportion to the output's length. Verdicts are stored in runs, so a change to
any verdict must raise `_RULES` in `match`.
"""
