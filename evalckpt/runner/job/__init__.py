"""Runs one job: the task, then the scorers. The code is the same on every engine.

`job_runner` is the entry point, and `attempts` calls users' code. An output is in the log before it
is scored, and no call is made once the log has failed.
"""
