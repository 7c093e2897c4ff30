"""Every error that evalckpt raises. Each says what happened, where, and what to do."""


class EvalckptError(Exception):
    """The base of all evalckpt's errors."""


class ConfigMismatch(EvalckptError):
    """The run's saved outputs were made with other settings."""


class RunStopped(EvalckptError):
    """The run stopped early, and its remaining examples are pending.

    Too many examples failed, the budget was used up, or a batch is stuck.
    """


class GiveUp(EvalckptError):
    """Raise this in a task when the model has failed for good, for instance at a turn limit.

    The example is never retried, and counts as "no" in every yes/no score.
    """


class BadInput(EvalckptError, ValueError):
    """An argument, an example or a file cannot be used as it is."""


class Unstorable(BadInput):
    """A value cannot be saved, because evalckpt has no way to encode it."""


class StorageError(EvalckptError):
    """The disk or the bucket failed."""


class Damaged(EvalckptError):
    """Stored data differs from what was written."""


class NotARun(EvalckptError):
    """A path holds something other than a run."""


class RunLocked(EvalckptError):
    """Another writer is writing the same run and shard."""


class UnsupportedFormat(EvalckptError):
    """The run was written by a newer version of evalckpt."""


class MissingExtra(EvalckptError, ImportError):
    """An optional dependency is not installed."""
