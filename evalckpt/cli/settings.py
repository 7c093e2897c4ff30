"""The settings of `evalckpt run`, from a TOML file, from flags or as recorded in a run."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import pydantic

from evalckpt.errors import BadInput
from evalckpt.formats.encodings import decode_text
from evalckpt.fs import read_file
from evalckpt.fs.storage import without_password
from evalckpt.runner.arguments import FLAGS
from evalckpt.runner.until import Until

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Table = dict[str, Any]

_MODEL_ONLY = (
    "prompt system prompt_file system_file jinja "
    "base_url temperature max_tokens sampling price batch stream"
).split()
DICT_SETTINGS = "sampling judge_sampling config custom price prices budget rate".split()
# A suite has several of each, as tables under the plural name or as a list under the singular.
SUITE_AXES = {"models": "model", "datasets": "data"}
SUITE_WIDE = ("workers", "budget", "rate", "shard", "progress", "dry_run")
_LIST_SETTINGS = (
    "scorers metrics lower_is_better inputs judge_fields only watch ignore reuse"
).split()
_BASELINES = ("until_against", "judge_against")
_SINGLE_PATHS = ("data", "prompt_file", "system_file", "rubric_file", "task", *_BASELINES)
_PATH_SETTINGS = (*_SINGLE_PATHS, "file", "scorers", "metrics", "watch", "reuse")
# Giving one setting of a pair overrides the other.
_ALTERNATIVES = (
    {"prompt", "prompt_file"},
    {"system", "system_file"},
    {"rubric", "rubric_file"},
    {"judge_scale", "judge_against"},
)
UNTIL_SETTINGS = tuple(f"until_{one.name}" for one in fields(Until))
_QUESTIONS = ({"until_against", "until_tolerance"}, {"until_within"}, {"until_best"})
_FLAGS = {keyword.name: keyword.metadata["flag"] for keyword in FLAGS}
_NOT_RECORDED = {"shard", *(name for name, flag in _FLAGS.items() if not flag.is_remembered)}


class RunSettings(pydantic.BaseModel):
    """The command's settings. `_WITH_FLAGS` adds each `evaluate` keyword that has a `Flag`."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)

    data: str
    encoding: str | None = None
    columns: list[str] | str | None = None
    split_questions: bool | None = None
    shuffle_options: list[str] | str | None = None
    shuffle_seed: int | None = None
    task: str | None = None
    model: str | None = None
    prompt: str | None = None
    system: str | None = None
    prompt_file: str | None = None
    system_file: str | None = None
    jinja: bool | None = None
    base_url: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    temperature: float | None = None
    max_tokens: pydantic.PositiveInt | None = None
    sampling: dict[str, Any] | None = None
    price: dict[str, float] | None = None
    batch: bool | None = None
    stream: bool | None = None
    target: str | None = None
    scorers: list[str] | None = None
    judge: str | None = None
    rubric: str | None = None
    rubric_file: str | None = None
    judge_scale: list[float] | None = None
    judge_against: str | None = None
    judge_fields: list[str] | None = None
    judge_base_url: str | None = None
    judge_api_key_env: str | None = None
    judge_sampling: dict[str, Any] | None = None
    judge_batch: bool | None = None
    metrics: list[str] | None = None
    lower_is_better: list[str] | None = None
    key: str | None = None
    inputs: list[str] | None = None
    only: list[str | int] | None = None
    shard: str | None = pydantic.Field(None, pattern=r"^\d{1,9}/\d{1,9}$")
    config: dict[str, Any] | None = None
    custom: dict[str, Any] | None = None
    until_against: str | None = None
    until_tolerance: float | None = None
    until_within: float | None = None
    until_best: bool | None = None
    until_score: str | None = None
    until_range: list[float] | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """The given settings that are passed to `evaluate` unchanged."""
        return self.model_dump(include={"config", "custom", *_FLAGS}, exclude_none=True)

    @property
    def until(self) -> Until | None:
        given = self.model_dump(include=set(UNTIL_SETTINGS), exclude_none=True)
        given = {name.removeprefix("until_"): v for name, v in given.items() if v is not False}
        return Until(**given) if given else None

    @property
    def shard_pair(self) -> Any:
        return self.shard and tuple(map(int, self.shard.split("/")))

    @pydantic.model_validator(mode="after")
    def _has_one_task(self) -> "RunSettings":
        if (self.task is None) == (self.model is None):
            raise ValueError("give either --task, or --model with --prompt")
        prompts = (self.prompt is not None) + (self.prompt_file is not None)
        if self.model is not None and (prompts != 1 or self.inputs):
            raise ValueError("--model needs --prompt or --prompt-file, whose fields are the inputs")
        if self.system is not None and self.system_file is not None:
            raise ValueError("give either --system or --system-file")
        if self.shuffle_options is not None and not self.target:
            raise ValueError("--shuffle-options needs --target, which says which option is right")
        if self.shuffle_seed is not None and self.shuffle_options is None:
            raise ValueError("--shuffle-seed needs --shuffle-options")
        stray = [name for name in _MODEL_ONLY if getattr(self, name) is not None]
        if self.judge and not self.judge_base_url and "base_url" in stray:
            stray.remove("base_url")
        if self.task and stray:
            raise ValueError(f"{stray[0]} is for --model; give a task's settings in --config")
        return self

    @pydantic.model_validator(mode="after")
    def _has_a_whole_judge(self) -> "RunSettings":
        given = [n for n, v in self if n.startswith(("rubric", "judge_")) and v is not None]
        if given and not self.judge:
            raise ValueError(f"--{given[0].replace('_', '-')} needs --judge, the judge's model")
        if self.judge is not None and (self.rubric is None) == (self.rubric_file is None):
            raise ValueError("--judge needs either --rubric or --rubric-file")
        return self

    def to_record(self) -> dict[str, Any]:
        """The settings for a later resume. `limit` is kept, so a resume does not go past it."""
        return recordable(self.model_dump(exclude_defaults=True))


_FIELDS: dict[str, Any] = {name: (flag.type | None, None) for name, flag in _FLAGS.items()}
_WITH_FLAGS: type[RunSettings] = pydantic.create_model("WithFlags", __base__=RunSettings, **_FIELDS)
SETTING_NAMES = list(_WITH_FLAGS.model_fields)


def checked(given: Mapping[str, Any]) -> RunSettings:
    """Validate the settings. Raises `BadInput` with all the problems."""
    try:
        return _WITH_FLAGS.model_validate(given)
    except pydantic.ValidationError as error:
        problems = "; ".join(map(_problem, error.errors()))
        raise BadInput(f"The settings cannot be used: {problems}.") from None


def _problem(detail: Any) -> str:
    from difflib import get_close_matches

    name = str(detail["loc"][0]) if detail["loc"] else ""
    if detail["type"] == "extra_forbidden":
        near = get_close_matches(name, SETTING_NAMES, 1)
        return f"there is no setting {name!r}" + (f" (did you mean {near[0]!r}?)" if near else "")
    if detail["type"] == "missing":
        return f"--{name} is missing"
    if name == "shard":
        return "shard must look like 0/4"
    return f"{name}: {detail['msg']}" if name else detail["msg"].removeprefix("Value error, ")


def with_absolute_paths(given: dict[str, Any], folder: str) -> dict[str, Any]:
    """Resolve the paths in the settings against `folder`, so they work from any directory."""

    def absolute(path: Any) -> Any:
        if not isinstance(path, str) or "://" in path:
            return path
        return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))

    def function(name: Any) -> Any:
        return absolute(name) if isinstance(name, str) and re.search(r"\.py:\w", name) else name

    found = dict(given)
    for name in found.keys() & _SINGLE_PATHS:
        found[name] = (function if name == "task" else absolute)(found[name])
    for name, anchor in (
        ("scorers", function),
        ("metrics", function),
        ("watch", absolute),
        ("reuse", absolute),
        ("data", absolute),
    ):
        if isinstance(found.get(name), list):
            found[name] = list(map(anchor, found[name]))
    return found


def relocated(value: Any, old: str, new: str, name: str = "") -> Any:
    """Move the paths in recorded settings from under the folder `old` to under `new`."""
    if isinstance(value, dict):
        return {n: v if n in DICT_SETTINGS else relocated(v, old, new, n) for n, v in value.items()}
    if isinstance(value, list):
        return [relocated(item, old, new, name) for item in value]
    if (
        name in _PATH_SETTINGS
        and isinstance(value, str)
        and value.startswith((f"{old}/", f"{old}\\"))
    ):
        return os.path.join(new, *value[len(old) + 1 :].split(value[len(old)]))
    return value


def from_file(path: str) -> dict[str, Any]:
    """Read a TOML file of settings. Paths in it are relative to the file."""
    return parsed(*read_file(path, None), os.path.dirname(path))


def parsed(label: str, data: bytes, folder: str) -> Table:
    """Parse the content of a settings file that lies in `folder`."""
    try:
        table = tomllib.loads(decode_text(data, label, None))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{label} is not valid TOML: {error}.") from None
    return _normalised(table, folder)


def _normalised(table: dict[str, Any], folder: str) -> dict[str, Any]:
    """Accept the spellings of flags, such as `base-url` and `scorer`, and a string for a list."""
    found = {name.replace("-", "_"): value for name, value in table.items()}
    if isinstance(found.get("judge"), dict):
        own = {name.replace("-", "_"): value for name, value in found.pop("judge").items()}
        names = {"model": "judge", "rubric": "rubric", "rubric_file": "rubric_file"}
        found |= {names.get(name, f"judge_{name}"): value for name, value in own.items()}
    if isinstance(found.get("until"), dict):
        found |= {f"until_{name}": value for name, value in found.pop("until").items()}
    for name in ("scorer", "metric"):
        if name in found and f"{name}s" not in found:
            found[f"{name}s"] = found.pop(name)
    for name in _LIST_SETTINGS:
        if isinstance(found.get(name), str):
            found[name] = [found[name]]
    for plural, singular in SUITE_AXES.items():
        if isinstance(found.get(plural), list) and singular not in found:
            found[singular] = found.pop(plural)
        elif isinstance(found.get(plural), dict):
            found[plural] = {
                name: _normalised(entry if isinstance(entry, dict) else {singular: entry}, folder)
                for name, entry in found[plural].items()
            }
    return with_absolute_paths(found, folder)


def overridden(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Apply `later` over `earlier`. Dict settings are merged, and all others are replaced."""
    for pair in _ALTERNATIVES:
        if later.keys() & pair:
            earlier = {name: value for name, value in earlier.items() if name not in pair}
    for question in _QUESTIONS:
        if any(map(later.get, question)):  # A new question replaces any other.
            others = set.union(*_QUESTIONS) - question
            earlier = {name: value for name, value in earlier.items() if name not in others}
    tables = [
        n
        for n in DICT_SETTINGS
        if all(isinstance(given.get(n), dict) for given in (earlier, later))
    ]
    return earlier | later | {name: earlier[name] | later[name] for name in tables}


def is_suite(settings: Table) -> bool:
    return any(
        n in settings or isinstance(settings.get(singular), list)
        for n, singular in SUITE_AXES.items()
    )


def with_flags(settings: Table, flags: Table) -> Table:
    """Apply flags over the settings, and over a suite's table for each model and dataset."""
    found = overridden(settings, flags)
    local = {name: value for name, value in flags.items() if name not in SUITE_WIDE}
    for plural in SUITE_AXES:
        if isinstance(tables := found.get(plural), dict):
            found[plural] = {name: overridden(own, local) for name, own in tables.items()}
    return found


def recordable(settings: Table) -> Table:
    """Return the settings without passwords, and without those that hold for one start only."""
    kept = {name: value for name, value in settings.items() if name not in _NOT_RECORDED}
    if isinstance(data := kept.get("data"), list | str):
        kept["data"] = (
            list(map(without_password, data)) if isinstance(data, list) else without_password(data)
        )
    for name in _BASELINES:
        if isinstance(against := kept.get(name), str):
            kept[name] = without_password(against)
    for plural in SUITE_AXES.keys() & kept.keys():
        kept[plural] = {name: recordable(own) for name, own in kept[plural].items()}
    return kept
