"""Every error that evalckpt raises. Each says what happened, where, and what to do."""


class EvalckptError(Exception):
    """The base of all evalckpt's errors."""


class ConfigMismatch(EvalckptError):
    """The run's saved outputs were made with other settings."""


class RunStopped(EvalckptError):
    """The rest were left pending: too many failed, the budget is used up, or a batch is stuck."""


class GiveUp(EvalckptError):
    """For a task to raise when the model has failed, as at a turn limit. That is final.

    It is never tried again, and counts as "no" in every yes/no score.
    """


class BadInput(EvalckptError, ValueError):
    """An argument, an example or a file cannot be used as it is."""


class Unstorable(BadInput):
    """A value has no stored form."""


class StorageError(EvalckptError):
    """The disk or the bucket failed."""


class Damaged(EvalckptError):
    """Stored bytes are not the ones that were written."""


class NotARun(EvalckptError):
    """A path holds something other than a run."""


class RunLocked(EvalckptError):
    """Another writer is at work on the same run and shard."""


class UnsupportedFormat(EvalckptError):
    """A later evalckpt wrote the run."""


class MissingExtra(EvalckptError, ImportError):
    """An optional dependency is not installed."""
