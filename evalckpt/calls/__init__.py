"""Saved calls: the checkpoints inside a task or a scorer, which users know as steps.

`saved_call` replays a call from the `StepCache`, or makes it within the limits and saves it. Every
kind of call is an `Adapter` over that function. This package guarantees:

- A call is saved before its value reaches the user's code.
- The first call and a replay return the same, since both are read from the stored form.
- An attempt that was halted has no result, and a step around the halted call is not saved.
"""
