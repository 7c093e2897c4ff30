"""The command: parse, call, print.

Results go to stdout and progress to stderr. Only `run` and `resume` execute anything that a
run or a file names.
"""
