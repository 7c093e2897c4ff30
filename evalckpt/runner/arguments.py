"""The keywords of `evaluate`, checked before anything is read or written."""

import inspect
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import permutations
from numbers import Real
from typing import TYPE_CHECKING, Any

from evalckpt.analysis.run import Run
from evalckpt.errors import BadInput
from evalckpt.records.inspection import Declared, makeup_of
from evalckpt.records.schema import MAX_REPEATS, Key
from evalckpt.store.examples import KeyOption, as_key, as_shard
from evalckpt.store.read.identity import Settings, config_hash
from evalckpt.text import encodable

if TYPE_CHECKING:
    from concurrent.futures import Executor

Task = Callable[[Any], Any]
ScoreFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Scorer:
    """A scorer with settings of its own, such as a judge model. A change scores again.

    `version` stands in for the function's code and values, which are then not inspected.
    """

    function: ScoreFunction
    _: KW_ONLY
    config: Any = None
    version: str | int | None = None

    def __call__(self, example: Any, output: Any) -> Any:
        return self.function(example, output)


def is_async(function: Any) -> bool:
    """As far as can be told before a call. Any function may still return an awaitable."""
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        inspect.getattr_static(type(function), "__call__", None)
    )


def _whole(name: str, value: Any, least: int, most: float = float("inf")) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        span = f"at least {least}" if most == float("inf") else f"from {least} to {most:,}"
        raise BadInput(f"{name} must be a whole number, {span}, not {value!r:.60}.")
    return operator.index(value)


def _function(name: str, value: Any, *arguments: str) -> Any:
    wanted = f"{name} must be a function that takes ({', '.join(arguments)})"
    if not callable(value):
        raise BadInput(f"{wanted}, not {value!r:.60}.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # A builtin may have none.
        return value
    try:
        signature.bind(*arguments)
    except TypeError:
        raise BadInput(f"{wanted}, but it takes ({', '.join(signature.parameters)}).") from None
    return value


def _scorers(given: Any) -> dict[str, Scorer]:
    if not isinstance(given, Mapping):
        raise BadInput(f'scorers must be a dict such as {{"correct": f}}, not {given!r:.60}.')
    scorers = {}
    for name, scorer in given.items():
        if not isinstance(name, str) or not name or encodable(name) != name:
            raise BadInput(f"A scorer's name must be text, not {name!r:.60}.")
        scorers[name] = scorer if isinstance(scorer, Scorer) else Scorer(scorer)
        _function(f"The scorer {name!r}", scorers[name].function, "example", "output")
    for outer, inner in permutations(scorers, 2):
        if inner.startswith(f"{outer}."):
            raise BadInput(
                f"The scorer {inner!r:.60} would be taken for one of the scores of {outer!r:.60}, "
                "which are named <scorer>.<member>. Rename one."
            )
    return scorers


def _only(given: Any) -> dict[Key, set[int] | None]:
    """The repeats that are wanted of each key, where not all are."""
    if isinstance(given, Run):
        repeats: dict[Key, Any] = {}
        for result in given.results():
            repeats.setdefault(result.key, set()).add(result.repeat)
        return repeats
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise BadInput(f"only must be a list of keys or a filtered Run, not {given!r:.60}.")
    return dict.fromkeys(as_key(key, "A key in only=") for key in given)


def _inputs(given: Any) -> list[str]:
    names = (
        [given] if isinstance(given, str) else list(given) if isinstance(given, Iterable) else []
    )
    if not names or not all(isinstance(name, str) for name in names):
        raise BadInput(f"inputs must be a list of field names, not {given!r:.60}.")
    return names


class Arguments:
    def __init__(self, task: Task, keywords: Mapping[str, Any]) -> None:
        def optional(name: str, check: Callable[[Any], Any]) -> Any:
            value = keywords.get(name)
            return None if value is None else check(value)

        self._keywords = keywords
        self.task: Task = _function("task", task, "example")
        self.scorers: dict[str, Scorer] = optional("scorers", _scorers) or {}
        self.key: KeyOption = keywords.get("key")
        self.inputs: list[str] | None = optional("inputs", _inputs)
        self.workers: int | None = optional("workers", lambda n: _whole("workers", n, 1))
        self.repeats = _whole("repeats", keywords.get("repeats", 1), 1, MAX_REPEATS)
        self.limit: int | None = optional("limit", lambda n: _whole("limit", n, 0))
        self.only: dict[Key, set[int] | None] | None = optional("only", _only)
        self.shard = as_shard(keywords.get("shard"))
        self.rerun = bool(keywords.get("rerun"))
        self.rescore = bool(keywords.get("rescore"))
        self.dry_run = bool(keywords.get("dry_run"))
        self.retry_errors = bool(keywords.get("retry_errors", True))
        self.retries = _whole("retries", keywords.get("retries", 0), 0)
        self.max_errors: int | None = optional("max_errors", lambda n: _whole("max_errors", n, 0))
        self.timeout: float | None = keywords.get("timeout")
        self.executor: Executor | None = keywords.get("executor")
        self.progress: bool | None = keywords.get("progress")
        self.on_result = optional("on_result", lambda f: _function("on_result", f, "result"))
        self.storage_options = keywords.get("storage_options")
        timeout: Any = self.timeout
        if timeout is not None and not (isinstance(timeout, Real) and 0 < float(timeout) < 1e9):
            raise BadInput(f"timeout must be a number of seconds above 0, not {timeout!r:.60}.")
        if self.executor is not None and not hasattr(self.executor, "shutdown"):
            raise BadInput(f"executor must be an Executor, not {self.executor!r:.60}.")
        if self.rescore and not self.scorers:
            raise BadInput("rescore=True needs scorers= to score with.")

    def settings(self, launch: Any = None) -> Settings:
        secrets: list[str] = []
        fingerprints = {}
        for name, scorer in self.scorers.items():
            makeup = makeup_of(scorer.function, scorer.version)
            if scorer.config is not None:
                makeup.parts["config"] = config_hash(scorer.config, secrets)
            fingerprints[name] = makeup.combined()
            secrets += makeup.secrets
        task = makeup_of(self.task, self._keywords.get("version"))
        config = self._keywords.get("config")
        if isinstance(self.task, Declared) and (config is None or isinstance(config, Mapping)):
            config = {**self.task.settings(), **(config or {})}  # so that people see them too
        return Settings(
            config,
            task,
            None if self._keywords.get("scorers") is None else fingerprints,
            self.repeats,
            self._keywords.get("custom"),
            launch,
            self._keywords.get("on_change", "refuse"),
            secrets,
        )
