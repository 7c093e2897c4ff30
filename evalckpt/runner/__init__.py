"""Running an eval: `plan` says what is left, `job` does one piece of it, and `engines` say where.

The runner makes no record itself, and reads no file. It asks the store's `Rules` what is saved,
and hands each outcome to its `Recorder`.
"""
