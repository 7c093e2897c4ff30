"""One run for each combination of a config's choices."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from evalckpt.analysis.catalogue import Runs
from evalckpt.analysis.plain import to_text
from evalckpt.errors import BadInput, EvalckptError
from evalckpt.extras import require
from evalckpt.fs import PathLike, Storage, open_storage
from evalckpt.records.secrets import is_secret_name
from evalckpt.runner.arguments import Task
from evalckpt.runner.evaluate import evaluate
from evalckpt.store.examples import clone
from evalckpt.store.read.identity import config_hash
from evalckpt.store.read.view import RunReader
from evalckpt.store.rows import as_rows, is_sequence

_LONGEST_NAME = 120


def _with_choices(pg: Any, value: Any, name: str, replace: Callable[[str, Any], Any]) -> Any:
    """A copy of the value with each choice replaced. pyglove would miss one inside a tuple."""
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
    """pyglove turns the dicts and lists that a choice offers into its own."""
    if isinstance(value, pg.Dict):
        return {name: _unwrapped(pg, member) for name, member in value.sym_items()}
    return [_unwrapped(pg, item) for item in value] if isinstance(value, pg.List) else value


def _combinations(config: Any) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each combination's chosen values by name, and its config."""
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


def _readable(chosen: dict[str, Any]) -> str:
    shown = [f"{name}={to_text(value)}" for name, value in chosen.items()]
    name = re.sub(r"[^\w=,.+-]+", "_", ",".join(shown), flags=re.ASCII).lstrip(".-")
    return name[:_LONGEST_NAME] or "run"


def _existing(root: Storage) -> dict[str, str]:
    """Folder names by config hash. A run keeps its folder when a fixed value becomes a choice."""
    names: dict[str, str] = {}
    for name in sorted(root.list().folders):
        try:
            headers = RunReader(root.child(name)).headers()
        except EvalckptError:
            continue  # If the sweep needs this folder, opening it will say what is wrong.
        if headers:
            names.setdefault(headers[-1].config_hash, name)
    return names


def sweep(
    root: PathLike,
    examples: Iterable[Any],
    make_task: Callable[[Any], Task],
    *,
    config: Any,
    **keywords: Any,
) -> Runs:
    """Evaluate `make_task(config)` for each combination of the `pg.oneof` choices in `config`.

    Each is a run under `root`, so adding a value runs only the new combinations. The other
    keywords are those of `evaluate`.
    """
    storage = open_storage(root, keywords.get("storage_options"))
    rows = as_rows(examples)
    rows = rows if is_sequence(rows) else list(rows)
    if isinstance(keywords.get("only"), Iterator):
        keywords["only"] = list(keywords["only"])
    points: dict[str, tuple[str, Any]] = {}
    for chosen, point in _combinations(config):
        secrets: list[str] = []
        identity = config_hash(point, secrets)
        public = {
            name: value
            for name, value in chosen.items()
            if not is_secret_name(name.rpartition(".")[2])
            and not any(secret and secret in to_text(value) for secret in secrets)
        }
        points.setdefault(identity, (_readable(public), point))
    folders = {h: name for h, name in _existing(storage).items() if h in points}
    runs = []
    for identity, (name, point) in points.items():
        if identity not in folders:
            # Some file systems take names that differ in case for one.
            taken = name.casefold() in map(str.casefold, folders.values())
            folders[identity] = f"{name}-{identity[:8]}" if taken else name
        path = f"{str(root).rstrip('/')}/{folders[identity]}"
        runs.append(evaluate(path, rows, make_task(clone(point)), config=point, **keywords))
    return Runs(storage.label, runs, {})
