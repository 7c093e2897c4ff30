"""Makes one run for each combination of the choices in a config."""

import inspect
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypedDict

from evalckpt.analysis.catalogue import Runs
from evalckpt.analysis.metrics import MetricFunction
from evalckpt.analysis.plain import to_text
from evalckpt.dependencies.subjects import written_and_read
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.extras import require
from evalckpt.fs import PathLike, Storage, StorageOptions, open_storage
from evalckpt.records.schema import Key
from evalckpt.records.secrets import is_secret_name
from evalckpt.runner.arguments import Arguments, ScoreFunction, Task
from evalckpt.runner.evaluate import publish_signature
from evalckpt.runner.evaluation import Start
from evalckpt.runner.suite import Member, Suite
from evalckpt.runner.until import Until
from evalckpt.store.examples import Shard, clone
from evalckpt.store.read.result import Result
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.rows import KeyOption, as_rows, is_sequence
from evalckpt.store.settings.reconciliation import OnChange, config_hash
from evalckpt.text import brief, tell

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from typing_extensions import Unpack

_MAX_NAME_LENGTH = 120
_PER_CONFIG = ("examples", "scorers", "metrics", "inputs")


def _with_choices(pg: Any, value: Any, name: str, replace: Callable[[str, Any], Any]) -> Any:
    """Return a copy with each choice replaced. pyglove itself would miss a choice in a tuple."""
    if type(value) is dict:
        prefix = f"{name}." if name else ""
        return {k: _with_choices(pg, v, f"{prefix}{k}", replace) for k, v in value.items()}
    if type(value) in (list, tuple):
        items = (_with_choices(pg, v, f"{name}.{n}", replace) for n, v in enumerate(value))
        return type(value)(items)
    if isinstance(value, pg.Symbolic) and not pg.is_deterministic(value):
        return replace(name, value)
    return value


def _unwrapped(pg: Any, value: Any) -> Any:
    """Turn pyglove's dicts and lists back into the plain ones that the choice was given."""
    if isinstance(value, pg.Dict):
        return {name: _unwrapped(pg, member) for name, member in value.sym_items()}
    return [_unwrapped(pg, item) for item in value] if isinstance(value, pg.List) else value


def _combinations(config: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield the chosen values by name, and the whole config, for each combination."""
    pg = require("pyglove", "A sweep")
    found: list[tuple[str, Any]] = []
    _with_choices(pg, config, "", lambda name, choice: found.append((name, choice)))
    if not found:
        yield {}, config
        return
    space = pg.List([choice.clone(deep=True) for _, choice in found])
    if pg.dna_spec(space).space_size < 0:
        raise BadInput("A sweep cannot list every value of a range. Name some with pg.oneof.")
    for point in pg.iter(space):
        chosen, values = {}, []
        for (name, choice), value in zip(found, point, strict=True):
            is_bare = isinstance(choice, pg.hyper.HyperPrimitive)
            values.append(_unwrapped(pg, value) if is_bare else value.clone(deep=True))
            for path, _ in [(None, None)] if is_bare else pg.template(choice).hyper_primitives:
                label = f"{name}.{path}".strip(".") if path else name or "config"
                chosen[label] = path.query(value) if path else values[-1]
        yield chosen, _with_choices(pg, config, "", lambda *_, left=values: left.pop(0))


def _folder_name(chosen: dict[str, Any]) -> str:
    shown = [f"{name}={to_text(value)}" for name, value in chosen.items()]
    name = re.sub(r"[^\w=,.+-]+", "_", ",".join(shown), flags=re.ASCII).lstrip(".-")
    return name[:_MAX_NAME_LENGTH] or "run"


def _existing(root: Storage, wanted: Container[str]) -> dict[str, str]:
    """Return the folders of existing runs, by config hash.

    A run thus keeps its folder when a fixed value in the config becomes a choice.
    """
    names: dict[str, str] = {}
    for name in sorted(root.list().folders):
        try:
            headers = RunReader(root.child(name)).headers()
        except EvalckptError:
            continue  # If the sweep needs this folder, opening it will say what is wrong.
        for last in headers[-1:]:
            if identity := next(
                (h for h in (last.config_hash, last.given_config_hash) if h in wanted), ""
            ):
                names.setdefault(identity, name)
    return names


def _task_names(points: dict[str, Any]) -> dict[str, str]:
    """Return each config's `task` by path, unless the tasks themselves are the only choice."""
    names = {
        path: to_text(point.get("task", "")) if isinstance(point, Mapping) else ""
        for path, point in points.items()
    }
    return names if len(set(names.values())) < len(names) else dict.fromkeys(names, "")


def places(
    root: PathLike, options: StorageOptions, points: Iterable[tuple[dict[str, Any], Any]]
) -> dict[str, Any]:
    """Return each config by the path of its run. A point is the chosen values and the config."""
    named: dict[str, tuple[str, Any]] = {}
    for chosen, point in points:
        secrets: list[str] = []
        identity = config_hash(point, secrets)
        public = {
            name: value
            for name, value in chosen.items()
            if not is_secret_name(name.rpartition(".")[2])
            and not any(secret and secret in to_text(value) for secret in secrets)
        }
        named.setdefault(identity, (_folder_name(public), point))
    folders = _existing(open_storage(root, options), named)
    for identity, (name, _) in named.items():
        if identity not in folders:
            # Some file systems ignore the case of names.
            taken = name.casefold() in map(str.casefold, folders.values())
            folders[identity] = f"{name}-{identity[:8]}" if taken else name
    return {f"{str(root).rstrip('/')}/{folders[n]}": point for n, (_, point) in named.items()}


def _is_factory(given: Any) -> bool:
    return callable(given) and not (isinstance(given, Iterable) or hasattr(given, "__getitem__"))


class SweepKeywords(TypedDict, total=False):
    """The keywords of `Arguments` that `sweep` passes on, repeated here for type checkers."""

    scorers: Mapping[str, ScoreFunction] | Callable[[Any], Mapping[str, ScoreFunction]] | None
    metrics: Mapping[str, MetricFunction] | Callable[[Any], Mapping[str, MetricFunction]] | None
    key: KeyOption
    inputs: Iterable[str] | Callable[[Any], Iterable[str]] | None
    version: str | int | None
    watch: Iterable[PathLike] | None
    ignore: Iterable[str] | None
    workers: int | None
    batch_size: int | None
    budget: Mapping[str, float] | None
    rate: Mapping[str, float] | None
    prices: Mapping[str, Mapping[str, float]] | None
    record: bool
    offline: bool
    wait: bool
    repeats: int
    limit: int | None
    sample: int | None
    until: Until | None
    only: Iterable[Key] | None
    shard: Shard | None
    rerun: bool
    rescore: bool
    dry_run: bool
    retry_errors: bool
    retries: int
    timeout: float | None
    max_errors: int | None
    on_change: OnChange
    reuse: PathLike | Iterable[PathLike] | None
    executor: "Executor | None"
    custom: Any
    progress: bool | None
    on_result: Callable[[Result], object] | None
    storage_options: StorageOptions


def sweep(
    root: PathLike,
    examples: Iterable[Any] | Callable[[Any], Iterable[Any]],
    make_task: Callable[[Any], Task],
    *,
    config: Any,
    overlap: bool = True,
    **keywords: "Unpack[SweepKeywords]",
) -> Runs:
    """Evaluate `make_task(config)` for each combination of the `pg.oneof` choices in `config`.

    Each combination is a run under `root`, so adding a value runs only the new combinations.
    `examples`, `scorers`, `metrics` and `inputs` may be functions of the config too. `workers`,
    `budget` and `rate` hold for all the runs together.

    An error that stops one run is raised after the other runs have ended.

    Args:
        root: A folder or an fsspec URL, which gets a folder for each run.
        examples: The examples, as for `evaluate`.
        make_task: `make_task(config) -> task`, called once for each combination. With
            `Until(best=True)`, it is called again in each round.
        overlap: Whether a run may begin while the last examples of the previous run are
            finishing. Pass False if `make_task` loads a model or sets a library's global.
    """
    given: dict[str, Any] = {**keywords, "examples": examples}
    factories = {name: given.pop(name) for name in _PER_CONFIG if _is_factory(given.get(name))}
    if "examples" in given:
        rows = as_rows(examples)
        given["examples"] = rows if is_sequence(rows) else list(rows)
    given = {name: list(v) if isinstance(v, Iterator) else v for name, v in given.items()}
    plain = {name: v for name, v in given.items() if name not in ("examples", "rescore", "until")}
    shared = Arguments(root, [], repr, **plain)
    may_overlap: list[bool] = []  # Filled in once there is a task to inspect.

    def prepare(path: str, point: Any) -> Start:
        own = {name: make(clone(point)) for name, make in factories.items()}
        arguments = Arguments(path, task=make_task(clone(point)), config=point, **given, **own)
        if not may_overlap and overlap and arguments.has_workers_to_spare:
            called = [arguments.task, *(one.function for one in arguments.named_scorers.values())]
            names = written_and_read([make_task, *factories.values()], called)
            may_overlap.append(not names)
            if names and arguments.progress is not False:
                tell(f"Preparing a run sets {brief(', '.join(names))}, so runs do not overlap.")
        return Start(arguments, may_overlap=any(may_overlap))

    points = places(root, shared.storage_options, _combinations(config))
    tasks = _task_names(points)
    members = [
        Member(path, partial(prepare, path, point), tasks[path], is_slow_to_open=not overlap)
        for path, point in points.items()
    ]
    suite = Suite(shared, members, "To resume, run the same code again.")
    suite.run()
    suite.raise_problems()
    return Runs(
        open_storage(root, shared.storage_options).label, map(suite.runs.__getitem__, points), {}
    )


def _signature_with_keywords() -> inspect.Signature:
    """Return the signature of `sweep`, with `**keywords` spelled out as `Arguments` has them."""
    signature, declared = inspect.signature(sweep), inspect.signature(Arguments).parameters
    parameters = [one for one in signature.parameters.values() if one.name != "keywords"]
    for name, annotation in SweepKeywords.__annotations__.items():
        parameters.append(declared[name].replace(annotation=annotation))
    return signature.replace(parameters=parameters)


publish_signature(sweep, _signature_with_keywords())
sweep.__annotations__["keywords"] = Any  # `get_type_hints` could not resolve `Unpack`.
