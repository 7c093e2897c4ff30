"""The settings of `evalckpt run`, from a TOML file, flags or a run's own record."""

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import pydantic

from evalckpt.errors import BadInput
from evalckpt.fs import read_file
from evalckpt.fs.storage import without_password
from evalckpt.integrations.datasets.encodings import decode_text
from evalckpt.runner.arguments import FLAGS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MODEL_ONLY = (
    "prompt system prompt_file system_file jinja "
    "base_url temperature max_tokens sampling price batch"
).split()
TABLES = ("sampling", "config", "custom", "price", "budget", "rate")
SEVERAL = {"models": "model", "datasets": "data"}  # A suite has tables or lists of these.
_NAME_FILES = "data prompt_file system_file task scorers metrics watch".split()
_FLAGS = {keyword.name: keyword.metadata["flag"] for keyword in FLAGS}


class RunSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)

    data: str
    encoding: str | None = None
    columns: list[str] | str | None = None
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
    target: str | None = None
    scorers: list[str] | None = None
    metrics: list[str] | None = None
    lower_is_better: list[str] | None = None
    key: str | None = None
    inputs: list[str] | None = None
    only: list[str | int] | None = None
    shard: str | None = pydantic.Field(None, pattern=r"^\d{1,9}/\d{1,9}$")
    config: dict[str, Any] | None = None
    custom: dict[str, Any] | None = None

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that were given, and that go to `evaluate` as they are."""
        return self.model_dump(include={"config", "custom", *_FLAGS}, exclude_none=True)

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
        if self.task and (stray := [n for n in _MODEL_ONLY if getattr(self, n) is not None]):
            raise ValueError(f"{stray[0]} is for --model; give a task's settings in --config")
        return self

    def to_remember(self) -> dict[str, Any]:
        """A limit stays, so that a resume pays for no more than was asked for."""
        once = {"shard", *(name for name, flag in _FLAGS.items() if not flag.is_remembered)}
        data = without_password(self.data)
        return self.model_dump(exclude=once, exclude_defaults=True) | {"data": data}


_FIELDS: dict[str, Any] = {name: (flag.type | None, None) for name, flag in _FLAGS.items()}
_WITH_FLAGS: type[RunSettings] = pydantic.create_model("WithFlags", __base__=RunSettings, **_FIELDS)
NAMES = list(_WITH_FLAGS.model_fields)


def checked(given: Mapping[str, Any]) -> RunSettings:
    try:
        return _WITH_FLAGS.model_validate(given)
    except pydantic.ValidationError as error:
        problems = "; ".join(map(_problem, error.errors()))
        raise BadInput(f"The settings cannot be used: {problems}.") from None


def _problem(detail: Any) -> str:
    from difflib import get_close_matches

    name = str(detail["loc"][0]) if detail["loc"] else ""
    if detail["type"] == "extra_forbidden":
        near = get_close_matches(name, NAMES, 1)
        return f"there is no setting {name!r}" + (f" (did you mean {near[0]!r}?)" if near else "")
    if detail["type"] == "missing":
        return f"--{name} is missing"
    if name == "shard":
        return "shard must look like 0/4"
    return f"{name}: {detail['msg']}" if name else detail["msg"].removeprefix("Value error, ")


def anchored(given: dict[str, Any], folder: str) -> dict[str, Any]:
    """The settings with their files named so that they are found from any folder."""

    def absolute(path: Any) -> Any:
        if not isinstance(path, str) or "://" in path:
            return path
        return os.path.abspath(os.path.join(folder, os.path.expanduser(path)))

    def function(name: Any) -> Any:
        return absolute(name) if isinstance(name, str) and re.search(r"\.py:\w", name) else name

    found = dict(given)
    for name in found.keys() & {"data", "prompt_file", "system_file", "task"}:
        found[name] = (function if name == "task" else absolute)(found[name])
    for name, anchor in (
        ("scorers", function),
        ("metrics", function),
        ("watch", absolute),
        ("data", absolute),
    ):
        if isinstance(found.get(name), list):
            found[name] = list(map(anchor, found[name]))
    return found


def relocated(value: Any, old: str, new: str, name: str = "") -> Any:
    """Recorded settings, with the files that were under the folder `old` now under `new`."""
    if isinstance(value, dict):
        return {n: v if n in TABLES else relocated(v, old, new, n) for n, v in value.items()}
    if isinstance(value, list):
        return [relocated(item, old, new, name) for item in value]
    if name in _NAME_FILES and isinstance(value, str) and value.startswith((f"{old}/", f"{old}\\")):
        return os.path.join(new, *value[len(old) + 1 :].split(value[len(old)]))
    return value


def from_file(path: str) -> dict[str, Any]:
    """Paths in the file are relative to it. A setting may be spelled as its flag is."""
    label, data = read_file(path, None)
    try:
        table = tomllib.loads(decode_text(data, label, None))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{label} is not valid TOML: {error}.") from None
    return _tidied(table, os.path.dirname(path))


def _tidied(table: dict[str, Any], folder: str) -> dict[str, Any]:
    found = {name.replace("-", "_"): value for name, value in table.items()}
    for name in ("scorer", "metric"):
        if name in found and f"{name}s" not in found:
            found[f"{name}s"] = found.pop(name)
    for name in ("scorers", "metrics", "lower_is_better", "inputs", "only", "watch", "ignore"):
        if isinstance(found.get(name), str):
            found[name] = [found[name]]
    for several, one in SEVERAL.items():
        if isinstance(found.get(several), list) and one not in found:
            found[one] = found.pop(several)
        elif isinstance(found.get(several), dict):
            found[several] = {
                name: _tidied(own if isinstance(own, dict) else {one: own}, folder)
                for name, own in found[several].items()
            }
    return anchored(found, folder)


def overridden(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """A table gains members, and any other setting is replaced."""
    for pair in ({"prompt", "prompt_file"}, {"system", "system_file"}):
        if later.keys() & pair:  # Either replaces what either had given.
            earlier = {name: value for name, value in earlier.items() if name not in pair}
    tables = [n for n in TABLES if all(isinstance(one.get(n), dict) for one in (earlier, later))]
    return earlier | later | {name: earlier[name] | later[name] for name in tables}
