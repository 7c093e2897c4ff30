"""The `evalckpt` command. Each subcommand parses its arguments, calls the library and prints.

A subcommand's module has an `add_to` function, which `main` calls to register it. Results go to
stdout and progress to stderr. Only `run` and `resume` execute code that a run or a settings file
names.
"""
