"""`Judge`: a scorer that asks a model.

`prompt` writes the request, `replies` takes the reply apart, `verdicts` reads its text, and
`baseline` holds the outputs to compare with. `scorer` makes the calls. Verdicts are stored in runs,
so a change to the prompt or to how a reply is read must raise `_VERSION` in `scorer`.
"""
