"""Checkpoints for LLM evaluation runs, one example at a time.

    run = evalckpt.evaluate("runs/gsm8k", examples, solve, scorers={"correct": is_correct})

To resume after a crash, run the same code again. Only the names in `__all__` are public.
"""

from evalckpt.analysis.catalogue import Runs, find_runs
from evalckpt.analysis.comparison import Comparison
from evalckpt.analysis.decision import Decision
from evalckpt.analysis.labels import label
from evalckpt.analysis.metrics import Metric
from evalckpt.analysis.run import Run, open_run
from evalckpt.analysis.suites import compare
from evalckpt.analysis.summary import ScoreSummary
from evalckpt.calls.context import current
from evalckpt.calls.providers import NotAccepted
from evalckpt.calls.step import step
from evalckpt.datasets import read_dataset
from evalckpt.datasets.shuffling import shuffle_options
from evalckpt.errors import (
    BadInput,
    ConfigMismatch,
    Damaged,
    EvalckptError,
    GiveUp,
    MissingExtra,
    NotARun,
    RunLocked,
    RunStopped,
    StorageError,
    Unstorable,
    UnsupportedFormat,
)
from evalckpt.langfun import langfun_plugin
from evalckpt.models.batch import Batch
from evalckpt.models.chat import Chat
from evalckpt.records.tags import register_type
from evalckpt.runner.arguments import Scorer
from evalckpt.runner.evaluate import aevaluate, evaluate
from evalckpt.runner.sweeps import sweep
from evalckpt.runner.until import Until
from evalckpt.scorers.judge.scorer import Judge
from evalckpt.scorers.match import Match
from evalckpt.store.checkpointer import PerExampleCheckpointer
from evalckpt.store.read.result import Result, Step
from evalckpt.store.values import Output, Score
from evalckpt.version import VERSION

__version__ = VERSION

__all__ = [
    "BadInput",
    "Batch",
    "Chat",
    "Comparison",
    "ConfigMismatch",
    "Damaged",
    "Decision",
    "EvalckptError",
    "GiveUp",
    "Judge",
    "Match",
    "Metric",
    "MissingExtra",
    "NotARun",
    "NotAccepted",
    "Output",
    "PerExampleCheckpointer",
    "Result",
    "Run",
    "RunLocked",
    "RunStopped",
    "Runs",
    "Score",
    "ScoreSummary",
    "Scorer",
    "Step",
    "StorageError",
    "Unstorable",
    "UnsupportedFormat",
    "Until",
    "aevaluate",
    "compare",
    "current",
    "evaluate",
    "find_runs",
    "label",
    "langfun_plugin",
    "open_run",
    "read_dataset",
    "register_type",
    "shuffle_options",
    "step",
    "sweep",
]
