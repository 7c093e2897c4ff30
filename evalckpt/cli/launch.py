"""Turns checked settings into a call of the runner. The user's code is imported here."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Container
from dataclasses import replace
from functools import reduce
from typing import Any, cast

from evalckpt.analysis.metrics import Metric, as_metrics
from evalckpt.analysis.run import Run
from evalckpt.cli.dataset import read_examples
from evalckpt.cli.settings import RunSettings, Table
from evalckpt.cli.show import content_text
from evalckpt.datasets import DataFile
from evalckpt.datasets.fields import has_root, resolve, root_of
from evalckpt.errors import BadInput
from evalckpt.formats.encodings import decode_text
from evalckpt.fs import StorageOptions, options_for, read_file
from evalckpt.models.chat import Chat
from evalckpt.models.images import is_image_name
from evalckpt.models.prompts import as_text_advice
from evalckpt.runner.arguments import Arguments, Scorer
from evalckpt.runner.evaluation import Evaluation, Start
from evalckpt.scorers.judge.scorer import Judge
from evalckpt.scorers.match import METHODS, Match
from evalckpt.text import print_out

_ENDPOINT_RETRIES = 4
_JINJA_FILES = (".j2", ".jinja", ".jinja2")


def _import_file(path: str) -> Any:
    """Import a Python file by its path, under a module name that is still free."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == path:
            return module
    folder, name = os.path.split(path.removesuffix(".py"))
    sys.path.insert(0, folder)  # as `python file.py` does, so the file can import its siblings
    while name in sys.modules:
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_function(name: str) -> Any:
    """Import `module:function` or `file.py:function`."""
    place, _, attribute = name.rpartition(":")
    if not place:
        raise BadInput(
            f"{name!r} is not module:function or file.py:function. The ready scorers are "
            f"{', '.join(METHODS)}."
        )
    try:
        module = _import_file(place) if place.endswith(".py") else importlib.import_module(place)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        user_frames = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in frames
            if frame.filename != __file__ and "importlib" not in frame.filename
        ]
        cause = f"{type(error).__name__}: {error}{''.join(user_frames[-1:])}"
        raise BadInput(f"Cannot import {place}: {cause}") from error
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise BadInput(f"{place} has no function {attribute!r}.") from None


def _image_folders(settings: RunSettings) -> tuple[str, ...]:
    if "://" in (place := settings.data):
        return ()
    return (place if os.path.isdir(place) else os.path.dirname(place),)


def _judge(settings: RunSettings, target: str | None, storage_options: StorageOptions) -> Judge:
    sampling, file = settings.judge_sampling or {}, settings.rubric_file
    # A key that was named for the task's endpoint is not sent to another.
    is_elsewhere = settings.judge_base_url not in (None, settings.base_url)
    usual_key = "OPENAI_API_KEY" if is_elsewhere else settings.api_key_env
    connection: dict[str, Any] = {
        "model": settings.judge,
        "base_url": settings.judge_base_url or settings.base_url,
        "api_key_env": settings.judge_api_key_env or usual_key,
        "batch": bool(settings.judge_batch),
    }
    if clash := connection.keys() & sampling:
        raise BadInput(f"{min(clash)} is a separate setting. Take it out of judge_sampling.")
    chat = Chat(**connection, **sampling)
    judge = Judge(
        chat,
        _read_prompt_file(file, storage_options) if file else settings.rubric or "",
        scale=cast(Any, settings.judge_scale),
        against=settings.judge_against,
        fields=settings.judge_fields,
        jinja=str(file).endswith(_JINJA_FILES),
    )
    judge._prompt.target, judge._prompt.image_folders = target, _image_folders(settings)
    if _will_call(settings):
        chat.connect()
    return judge


def _will_call(settings: RunSettings) -> bool:
    return not (settings.keywords.get("dry_run") or settings.keywords.get("offline"))


def _scorers(
    settings: RunSettings, data: DataFile, storage_options: StorageOptions
) -> dict[str, Any] | None:
    if target := settings.target:
        root = root_of(target, data.fields)
        target = data.require([root], "--target")[0] + target.removeprefix(root)
    if target and not (settings.scorers or settings.judge):
        raise BadInput(f"--target needs a --scorer: {', '.join(METHODS)}, or module:function.")
    functions: dict[str, Any] = {}
    for name in dict.fromkeys(settings.scorers or ()):
        if name in METHODS and not target:
            raise BadInput(f"The scorer {name} needs --target, the field with the right answer.")
        label = name.rpartition(":")[2]
        if label in functions or (settings.judge and label == "judge"):
            raise BadInput(f"Two scorers are named {label!r}. Rename one.")
        functions[label] = Match(name, str(target)) if name in METHODS else _import_function(name)
    if settings.judge:
        functions["judge"] = _judge(
            settings, target and root_of(target, data.fields), storage_options
        )
    scorers, lower = {}, settings.lower_is_better or []
    for label, function in functions.items():
        scorer = function if isinstance(function, Scorer) else Scorer(function)
        members = [n.removeprefix(f"{label}.") for n in lower if n.startswith(f"{label}.")]
        scorers[label] = replace(
            scorer, lower_is_better=label in lower or members or scorer.lower_is_better
        )
    return None if settings.scorers is None and not scorers else scorers


def metrics_named(names: list[str], lower: Container[str] = ()) -> dict[str, Metric]:
    """Import metrics. Those whose names are in `lower` are marked as lower-is-better."""
    metrics = as_metrics({name.rpartition(":")[2]: _import_function(name) for name in names})
    return {
        n: replace(one, lower_is_better=True) if n in lower else one for n, one in metrics.items()
    }


def _read_prompt_file(path: str, storage_options: StorageOptions) -> str:
    """A file's text with LF line ends, and without the final one that editors add."""
    label, data = read_file(path, options_for(path, storage_options))
    return decode_text(data, label, None).replace("\r\n", "\n").removesuffix("\n")


def _inputs_of(chat: Chat, data: DataFile) -> list[str]:
    """The fields that the prompts use. Every row is tried first, so a mistake costs no call."""
    if names := chat._fields_among(data.fields):
        lacking = next((name for name in names if not has_root(name, data.fields)), None)
        # A Jinja template can test whether an example has an image.
        optional = [n for n in names if chat._is_jinja and is_image_name(n)]
        required = [name for name in names if name not in optional]
        names = data.require(
            required, "the prompt", f" {as_text_advice(lacking)}" if lacking else ""
        )
        names += (resolve(name, data.fields) for name in optional)
    for number, row in enumerate(data.rows):
        try:
            chat._check_images(row, is_strict=True)
        except BadInput as error:
            raise BadInput(f"{data.place(number)} cannot fill the prompt. {error}") from None
    if not names:
        raise BadInput("The prompt names no field. Write one in braces, such as {question}.")
    return names


def _chat(settings: RunSettings, storage_options: StorageOptions) -> Chat:
    explicit = settings.model_dump(include={"temperature", "max_tokens"}, exclude_none=True)
    connection = settings.model_dump(
        include={"model", "prompt", "system", "base_url", "api_key_env", "price", "batch", "jinja"}
    )
    if settings.stream is not None:
        connection["stream"] = settings.stream
    files = {"prompt": settings.prompt_file, "system": settings.system_file}
    connection |= {
        name: _read_prompt_file(path, storage_options) for name, path in files.items() if path
    }
    if settings.jinja is None:
        connection["jinja"] = any(str(path).endswith(_JINJA_FILES) for path in files.values())
    if clash := connection.keys() & (settings.sampling or {}):
        raise BadInput(f"{min(clash)} is a separate setting. Take it out of sampling.")
    return Chat(**connection, **(settings.sampling or {}) | explicit)


def prepare(
    path: str, settings: RunSettings, folder: str, storage_options: StorageOptions, origin: Table
) -> Start:
    """Read the dataset, import the code from `folder`, and build the runner's arguments."""
    data, settings = read_examples(path, settings, storage_options)
    if sys.path[:1] != [folder]:
        sys.path.insert(0, folder)
    keywords: dict[str, Any] = settings.keywords | {"storage_options": storage_options}
    keywords["scorers"] = _scorers(settings, data, storage_options)
    if settings.metrics is not None:
        keywords["metrics"] = metrics_named(settings.metrics, settings.lower_is_better or ())
    named = [*(keywords["scorers"] or ()), *keywords.get("metrics", ())]
    for name in settings.lower_is_better or ():
        if not any(f"{name}.".startswith(f"{other}.") for other in named):
            raise BadInput(f"--lower-is-better names {name!r}, which is no scorer or metric here.")
    keywords["key"] = key = settings.key and data.require([settings.key], "--key")[0]
    keywords["shard"], keywords["until"] = settings.shard_pair, settings.until
    if settings.only is not None:  # A flag cannot say whether the key 7 is a number or a string.
        typed = {str(row[key]): row[key] for row in data.rows} if key else {}
        keywords["only"] = [typed.get(str(name), name) for name in settings.only]
    task = (
        _chat(settings, storage_options)
        if settings.task is None
        else _import_function(settings.task)
    )
    if settings.task is None:
        task._image_folders = _image_folders(settings)
        keywords["inputs"] = _inputs_of(task, data)
        if _will_call(settings):
            task.connect()
    elif settings.inputs:
        keywords["inputs"] = data.require(settings.inputs, "--inputs")
    has_endpoint = isinstance(task, Chat) or settings.judge
    keywords.setdefault("retries", _ENDPOINT_RETRIES if has_endpoint else 0)
    record = {"folder": folder, "settings": settings.to_record(), **origin}
    return Start(Arguments(path, data.rows, task, **keywords), record, data.place)


def launch(
    path: str, settings: RunSettings, folder: str, storage_options: StorageOptions, origin: Table
) -> Run:
    """Run an evaluation with these settings. A dry run also prints the first prompt."""
    start = prepare(path, settings, folder, storage_options, origin)
    run, task = Evaluation(start).run(), start.arguments.task
    if start.arguments.dry_run and isinstance(task, Chat):
        for message in task.messages(next(iter(start.arguments.examples))):
            print_out(f"\nThe first {message['role']} prompt:\n{content_text(message['content'])}")
    return run
