"""Declares each argument of `evaluate` once, with its check and its command-line flag."""

import inspect
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import partial
from itertools import permutations
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from evalckpt.analysis.history import is_score_of
from evalckpt.analysis.metrics import Metric, MetricFunction, as_metrics
from evalckpt.analysis.plain import members
from evalckpt.analysis.run import Run
from evalckpt.calls.scope import CallOptions
from evalckpt.compat.v1_prompts import chat_without_indexes
from evalckpt.dependencies.fingerprints import Declared
from evalckpt.dependencies.project import Project
from evalckpt.dependencies.subjects import Inspection, Subject, as_names, as_watched
from evalckpt.errors import BadInput
from evalckpt.fs import PathLike, StorageOptions
from evalckpt.recording.prices import as_prices
from evalckpt.records.schema import MAX_REPEATS, Key
from evalckpt.records.secrets import environment_secrets
from evalckpt.runner.until import Until, as_until
from evalckpt.store.examples import Shard, as_key, as_shard
from evalckpt.store.read.result import Result
from evalckpt.store.rows import KeyOption, as_inputs, as_rows, is_sequence
from evalckpt.store.settings.reconciliation import OnChange, Settings, config_hash
from evalckpt.text import encodable, keyword

if TYPE_CHECKING:
    from concurrent.futures import Executor

Task = Callable[[Any], Any]
ScoreFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Scorer:
    """A scoring function together with its settings, such as the name of a judge model.

    When `config` or the function changes, the saved outputs are scored again. With `version`, the
    function's code and values are not inspected, and a new version counts as a change instead.
    `watch` adds files and folders that the scores depend on, and `ignore` names values and files
    that they do not depend on.

    `lower_is_better` tells comparisons and tables which way the score points. For a function that
    returns a dict, it may list the members for which lower is better. Changing it does not score
    anything again.
    """

    function: ScoreFunction
    _: KW_ONLY
    config: Any = None
    version: str | int | None = None
    watch: Iterable[PathLike] | None = field(default=None, compare=False)
    ignore: Iterable[str] | None = field(default=None, compare=False)
    lower_is_better: bool | Iterable[str] = field(default=False, compare=False)

    def _lower_scores(self, name: str) -> list[str]:
        if isinstance(self.lower_is_better, bool):
            return [name] if self.lower_is_better else []
        return [f"{name}.{member}" for member in as_names("lower_is_better", self.lower_is_better)]

    @property
    def _ready_made(self) -> Any:
        """The function, if it is a `Match` or a `Judge`, and not a user's subclass of one."""
        is_ours = type(self.function).__module__.startswith("evalckpt.")
        return self.function if is_ours and isinstance(self.function, Declared) else None

    @property
    def _explained(self) -> ScoreFunction:
        """The function that a run calls. For a `Match`, it also reports the answer that it read."""
        return getattr(self._ready_made, "_score", self.function)

    @property
    def _ready_made_or_subclass(self) -> Declared | None:
        """The function, if it is a `Match` or a `Judge`, or a subclass with the same `__call__`."""
        if not isinstance(self.function, Declared):
            return None
        return self.function if self.function.__call__.__module__.startswith("evalckpt.") else None

    @property
    def _scale(self) -> tuple[float, float] | None:
        return getattr(self._ready_made_or_subclass, "_scale", None)

    def __call__(self, example: Any, output: Any) -> Any:
        return self.function(example, output)


def _whole_number(name: str, value: Any, least: int = 0, most: float = float("inf")) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        span = f"at least {least}" if most == float("inf") else f"from {least} to {most:,}"
        raise BadInput(f"{name} must be a whole number, {span}, not {value!r:.60}.")
    return operator.index(value)


def _seconds(name: str, value: Any) -> Any:
    if not (isinstance(value, Real) and 0 < float(value) < 1e9):
        raise BadInput(f"{name} must be a number of seconds above 0, not {value!r:.60}.")
    return value


def _amounts(name: str, given: Any) -> dict[str, float]:
    if not isinstance(given, Mapping) or not all(
        type(what) is str and n is not True and isinstance(n, Real) and 0 < float(n) < 1e18
        for what, n in given.items()
    ):
        sample = '{"usd": 20}' if name == "budget" else '{"requests": 500}'
        raise BadInput(f"{name} must be amounts above 0, such as {sample}, not {given!r:.60}.")
    return dict(given)


def _paths(name: str, given: Any) -> list[str]:
    several = given if isinstance(given, Iterable) and not isinstance(given, str | Run) else [given]
    paths = [one.path if isinstance(one, Run) else one for one in several]
    if not all(isinstance(one, str | os.PathLike) and os.fspath(one) for one in paths):
        raise BadInput(f"{name} must be a list of paths or URLs of runs, not {given!r:.60}.")
    return list(map(os.fspath, paths))


def _executor(name: str, value: Any) -> Any:
    if not hasattr(value, "shutdown"):
        raise BadInput(f"{name} must be an Executor, not {value!r:.60}.")
    if any(kind.__name__ == "InterpreterPoolExecutor" for kind in type(value).__mro__):
        raise BadInput(
            f"{name} cannot be an InterpreterPoolExecutor, since evalckpt's compiled dependencies "
            "do not load in subinterpreters. Use a ProcessPoolExecutor."
        )
    return value


def _function(name: str, value: Any, *arguments: str) -> Any:
    wanted = f"{name} must be a function that takes ({', '.join(arguments)})"
    if not callable(value):
        raise BadInput(f"{wanted}, not {value!r:.60}.")
    try:
        signature = inspect.signature(value, follow_wrapped=False)
    except (TypeError, ValueError):  # A builtin may have no signature.
        return value
    try:
        signature.bind(*arguments)
    except TypeError:
        raise BadInput(f"{wanted}, but it takes ({', '.join(signature.parameters)}).") from None
    return value


def _scorers(_: str, given: Any) -> dict[str, Scorer]:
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


def _metrics(_: str, given: Any) -> dict[str, Metric]:
    metrics = as_metrics(given)
    for name, metric in metrics.items():
        _function(f"The metric {name!r}", metric.function, "results")
    return metrics


def _only(_: str, given: Any) -> dict[Key, set[int] | None]:
    """Return the wanted keys, each with its wanted repeats, or with None for all its repeats."""
    if isinstance(given, Run):
        repeats: dict[Key, Any] = {}
        for result in given.results():
            repeats.setdefault(result.key, set()).add(result.repeat)
        return repeats
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise BadInput(f"only must be a list of keys or a filtered Run, not {given!r:.60}.")
    return dict.fromkeys(as_key(key, "A key in only=") for key in given)


class Flag(NamedTuple):
    """Makes a keyword available as a flag of `evalckpt run` and in its settings file."""

    type: Any
    metavar: str | None = None
    is_remembered: bool = True  # whether `evalckpt resume` uses the value again


def _keyword(
    default: Any, about: str, check: Callable[[str, Any], Any] | None = None, flag: Any = None
) -> Any:
    return field(default=default, metadata={"about": about, "check": check, "flag": flag})


_NUMBER, _SWITCH = Flag(int, "N"), Flag(bool, is_remembered=False)
_AMOUNTS = Flag(dict[str, float], "NAME=AMOUNT")


@dataclass
class Arguments:
    """The arguments of one call of `evaluate`, checked before anything is read or written."""

    path: PathLike
    examples: Iterable[Any]
    task: Task
    _: KW_ONLY
    scorers: Mapping[str, ScoreFunction] | None = _keyword(
        None, "`{name: scorer(example, output)}`. None keeps the run's earlier scores.", _scorers
    )
    metrics: Mapping[str, MetricFunction] | None = _keyword(
        None, "`{name: function(results)}`: figures over the whole run, with intervals.", _metrics
    )
    config: Any = _keyword(
        None, "What the outputs depend on that cannot be seen, or is worth showing."
    )
    key: KeyOption = _keyword(
        None, "A field or a function that names each example. By default, its content does."
    )
    inputs: Iterable[str] | None = _keyword(
        None,
        "The only fields that the task is given. An edit to another scores again.",
        lambda _, names: as_inputs(names),
    )
    version: str | int | None = _keyword(
        None, "Stands in for the task's code, values and files.", flag=Flag(str | int, "VERSION")
    )
    watch: Iterable[PathLike] | None = _keyword(
        None,
        "Files and folders that the outputs depend on, whose reading cannot be seen.",
        lambda _, paths: as_watched(paths),
        Flag(list[str], "PATH"),
    )
    ignore: Iterable[str] | None = _keyword(
        None,
        "What results do not depend on, named as messages name it.",
        as_names,
        Flag(list[str], "NAME"),
    )
    workers: int | None = _keyword(
        None, "Calls in flight: 1, or an executor's size.", partial(_whole_number, least=1), _NUMBER
    )
    batch_size: int | None = _keyword(
        None,
        "Give the task lists of up to N examples. It returns a list of outputs.",
        partial(_whole_number, least=1),
        _NUMBER,
    )
    budget: Mapping[str, float] | None = _keyword(
        None, "The most that the whole run may spend, of usd or any usage.", _amounts, _AMOUNTS
    )
    rate: Mapping[str, float] | None = _keyword(
        None, "The most for each minute, of requests or any usage.", _amounts, _AMOUNTS
    )
    prices: Mapping[str, Mapping[str, float]] | None = _keyword(
        None,
        'Dollars for a million tokens, by model: `{"m": {"input": 2, "output": 8}}`.',
        lambda _, prices: as_prices(prices),
        Flag(dict[str, dict[str, float]], "MODEL=JSON"),
    )
    record: bool = _keyword(
        True, "Save each request that any client sends to a model, as a step.", flag=Flag(bool)
    )
    offline: bool = _keyword(
        False, "Make no paid call. Finish what can be replayed, and leave the rest.", flag=_SWITCH
    )
    wait: bool = _keyword(
        True, "Wait for batches. If not, submit, collect what is ready, and return.", flag=_SWITCH
    )
    repeats: int = _keyword(
        1, "Outputs for each example.", partial(_whole_number, least=1, most=MAX_REPEATS), _NUMBER
    )
    limit: int | None = _keyword(None, "Work on the first N examples only.", _whole_number, _NUMBER)
    sample: int | None = _keyword(
        None, "Work on N random examples only, the same N in every run.", _whole_number, _NUMBER
    )
    until: Until | None = _keyword(
        None, "An `Until`: take examples in a random order, and end once it is answered.", as_until
    )
    only: Iterable[Key] | None = _keyword(
        None, "Work on these keys only, or on the results of a filtered `Run`.", _only
    )
    shard: Shard | None = _keyword(
        None, "Work on part `(index, count)` only.", lambda _, shard: as_shard(shard)
    )
    rerun: bool = _keyword(False, "Make the selected examples' outputs again.", flag=_SWITCH)
    rescore: bool = _keyword(False, "Make their scores again.", flag=_SWITCH)
    dry_run: bool = _keyword(False, "Say what would run. Call and write nothing.", flag=_SWITCH)
    retry_errors: bool = _keyword(True, "Try earlier failures again.", flag=Flag(bool))
    retries: int = _keyword(
        0, "Further tries after a failure, with back-off.", _whole_number, _NUMBER
    )
    timeout: float | None = _keyword(None, "Seconds for each try.", _seconds, Flag(float, "S"))
    max_errors: int | None = _keyword(
        None, "Failures at which to stop: 20 at the start, or 100 in a row.", _whole_number, _NUMBER
    )
    on_change: OnChange = _keyword(
        "refuse",
        "What to do if the config or the task has changed. `update` pays only for what differs.",
        flag=Flag(OnChange, None, False),
    )
    reuse: PathLike | Iterable[PathLike] | None = _keyword(
        None,
        "Other runs, or folders of runs, whose calls may be replayed. They are only read.",
        _paths,
        Flag(list[str], "PATH"),
    )
    executor: "Executor | None" = _keyword(
        None, "A `concurrent.futures.Executor` to call the task on.", _executor
    )
    custom: Any = _keyword(None, "Notes and tags, which are stored and decide nothing.")
    progress: bool | None = _keyword(
        None, "A bar, or silence. By default, a bar if someone is watching.", flag=_SWITCH
    )
    on_result: Callable[[Result], object] | None = _keyword(
        None,
        "Called with each new `Result` once it is durable.",
        lambda name, function: _function(name, function, "result"),
    )
    storage_options: StorageOptions = _keyword(None, "Passed to fsspec, for a URL.")

    def __post_init__(self) -> None:
        _function("task", self.task, "example")
        for one in KEYWORDS:
            check, value = one.metadata["check"], getattr(self, one.name)
            if check and not (value is None and one.default is None):
                setattr(self, one.name, check(one.name, value))
        # The checks have converted these arguments, so they get more exact types here.
        self.input_names = cast(list[str] | None, self.inputs)
        scorers = cast(dict[str, Scorer], self.scorers or {})
        self.named_scorers = {name: self._for_start(one) for name, one in scorers.items()}
        self.named_metrics = cast(dict[str, Metric], self.metrics or {})
        if clash := self.named_metrics.keys() & self.named_scorers.keys():
            raise BadInput(f"A scorer and a metric are both named {min(clash)!r}. Rename one.")
        self.wanted_repeats = cast(dict[Key, set[int] | None] | None, self.only)
        self.reused_paths = cast(list[str], self.reuse or [])
        self._plain_chat = self._chat_without_indexes()
        if self._plain_chat and self.input_names:  # `Chat.fields` cannot tell that `x[0]` is code.
            named = cast(Declared, self.task)._fields_among(None)
            text = set(named) - set(self._plain_chat._fields_among(None))
            self.input_names = [n for n in self.input_names if n not in text] or self.input_names
        if self.batch_size and type(self.task).__module__.startswith("evalckpt."):
            raise BadInput(
                f"batch_size is for a task that takes a list, which a {type(self.task).__name__} "
                f"does not. A Chat uses a provider's batch API with {keyword('batch', 'True')}."
            )
        if self.offline and not self.record:
            raise BadInput(
                f"{keyword('offline', 'True')} holds back the requests that are recorded, so "
                "recording cannot be turned off with it."
            )
        if self.rescore and not self.scorers:
            raise BadInput("There is no scorer to rescore with. Name the scorers too.")
        if self.until:
            self._check_until(self.until)

    def _for_start(self, scorer: Scorer) -> Scorer:
        if not isinstance(function := scorer.function, Declared):
            return scorer
        will_call = not (self.dry_run or self.offline)
        own = function._for_start(self.path, self.input_names, self.storage_options, will_call)
        return replace(scorer, function=own)

    def range_for(self, until: Until) -> tuple[float, float] | None:
        """Return the range that `until` gives for its score, or else that of a ready scorer."""
        scorer = self.named_scorers.get(until.score or next(iter(self.named_scorers)))
        return until.range or (scorer._scale if scorer else None)

    def _check_until(self, until: Until) -> None:
        if self.shard:
            raise BadInput(
                "A run that stops when its question is answered cannot be split into shards, since "
                "the answer depends on all examples in one order. Use more workers or an executor."
            )
        if not self.named_scorers:
            raise BadInput("There is no score to decide by. Name the scorers too.")
        score, names = until.score, self.named_scorers
        if score and not is_score_of(score, list(names)):
            raise BadInput(
                f"There is no score {score!r:.60} to decide by. The scorers are: "
                f"{', '.join(names):.200}."
            )
        until._check_within_range(self.range_for(until) or (0, 1))

    @property
    def call_options(self) -> CallOptions:
        prices = cast(dict[str, dict[str, float]], self.prices or {})
        return CallOptions(bool(self.record), bool(self.offline), prices)

    @property
    def selects_a_part(self) -> bool:
        return any(one is not None for one in (self.only, self.limit, self.sample, self.shard))

    @property
    def works_in_sample_order(self) -> bool:
        """Whether examples are begun in the order of `sample_rank`, and not in the dataset's."""
        return self.sample is not None or self.until is not None

    @property
    def has_workers_to_spare(self) -> bool:
        """Whether some workers might be idle near the end, or while waiting for a batch."""
        waits = isinstance(self.task, Declared) and self.task._uses_batches
        return not self.dry_run and (waits or self.executor is not None or (self.workers or 1) > 1)

    def _chat_without_indexes(self) -> Declared | None:
        """Return the task with pieces such as `{x[0]}` as text, if no example fills them."""
        if isinstance(self.task, Declared) and is_sequence(rows := as_rows(self.examples)):
            return chat_without_indexes(self.task, (tuple(members(row) or ()) for row in rows))
        return None

    def inspect(self, project: Project) -> Inspection:
        ignore = list(self.ignore or ())
        subjects = [Subject(self.task, self.version, as_watched(self.watch), ignore)]
        for scorer in self.named_scorers.values():
            its_ignore = ignore + as_names("ignore", scorer.ignore)
            watched = as_watched(scorer.watch)
            subjects.append(
                Subject(scorer.function, scorer.version, watched, its_ignore, is_scorer=True)
            )
        if self.on_result:  # It is inspected only to find what it writes, which is state.
            subjects.append(Subject(self.on_result, version=0))
        secrets = environment_secrets()
        config_hash(self.config, secrets)  # This adds the config's credentials to `secrets`.
        return Inspection(subjects, project, secrets)

    def settings(self, project: Project, inspection: Inspection, launch: Any) -> Settings:
        task, *all_dependencies = inspection.all_dependencies
        named = zip(self.named_scorers.items(), all_dependencies, strict=False)
        scorers = {name: (dependencies, scorer.config) for (name, scorer), dependencies in named}
        task.function = self._plain_chat or self.task
        return Settings(
            project,
            self.config,
            task,
            None if self.scorers is None else scorers,
            self.repeats,
            self.custom,
            launch,
            self.on_change,
            self.task.settings() if isinstance(self.task, Declared) else {},
            [
                score
                for name, one in self.named_scorers.items()
                for score in one._lower_scores(name)
            ],
            scales={name: one._scale for name, one in self.named_scorers.items() if one._scale},
            baselines={
                name: label
                for name, one in self.named_scorers.items()
                if (label := getattr(one._ready_made_or_subclass, "_baseline_label", ""))
            },
            judges={
                name: baseline
                for name, one in self.named_scorers.items()
                if (baseline := getattr(one._ready_made_or_subclass, "_baseline_hash", None))
                is not None
            },
        )


KEYWORDS = [keyword for keyword in fields(Arguments) if keyword.metadata]
FLAGS = [keyword for keyword in KEYWORDS if keyword.metadata["flag"]]
Arguments.__init__.__qualname__ = "evaluate"  # as a `TypeError` should name it
