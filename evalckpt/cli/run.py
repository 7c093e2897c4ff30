"""`evalckpt run` and `evalckpt resume`."""

import argparse
import os
import re
import sys
from contextlib import redirect_stdout
from typing import Any, get_args

from evalckpt.cli.command import (
    EXIT_OK,
    Commands,
    add_command,
    amount,
    name_and_value,
    print_result,
)
from evalckpt.cli.status import exit_status, run_as_json
from evalckpt.errors import BadInput
from evalckpt.fs import Storage, StorageOptions, open_storage
from evalckpt.fs.system import quoted, slashed
from evalckpt.records.decoding import decode
from evalckpt.runner.arguments import FLAGS
from evalckpt.store.folder import SUITE, is_run
from evalckpt.store.read.revisions import locate
from evalckpt.store.read.run_reader import RunReader
from evalckpt.text import count, tell


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """Add the flags for settings. One that is not given stays unset, and overrides nothing."""
    group = parser.add_argument_group("what to run", argument_default=argparse.SUPPRESS)
    add = group.add_argument
    add(
        "--data",
        metavar="FILE",
        help="JSON Lines, JSON, YAML, CSV, TSV or Parquet; a file, folder or URL",
    )
    add("--encoding", help="the file's text encoding, if it is not UTF-8, UTF-16 or Windows-1252")
    add("--columns", metavar="A,B", help="the names of the columns of a table with no header")
    split = "make a row of each question of a passage, which a new run does by default"
    add("--split-questions", action=argparse.BooleanOptionalAction, help=split)
    add("--shuffle-options", metavar="A,B", help="a field that lists options, or their columns")
    add("--shuffle-seed", type=int, metavar="N", help="the seed of that shuffle (0)")
    add("--key", metavar="FIELD", help="the field that names each example")
    add("--task", metavar="MODULE:FUNCTION", help="or FILE.py:FUNCTION; called with each example")
    add(
        "--inputs", nargs="+", action="extend", metavar="FIELD", help="the fields the task is given"
    )
    model = "a model at an OpenAI-compatible endpoint; --retries then defaults to 4"
    add("--model", metavar="NAME", help=model)
    add("--prompt", metavar="TEMPLATE", help="with fields in braces, such as {question}")
    add("--system", metavar="TEMPLATE", help="a system prompt")
    add("--prompt-file", metavar="FILE", help="a file with the prompt")
    add("--system-file", metavar="FILE", help="a file with the system prompt")
    jinja = "the prompts are Jinja templates, as they are in files named .j2 or .jinja"
    add("--jinja", action=argparse.BooleanOptionalAction, help=jinja)
    add("--base-url", metavar="URL", help="such as http://localhost:8000/v1")
    add("--api-key-env", metavar="NAME", help="the variable with the key (OPENAI_API_KEY)")
    add("--temperature", type=float, metavar="T")
    add("--max-tokens", type=int, metavar="N")
    pairs: dict[str, Any] = {"type": name_and_value, "action": "append", "metavar": "NAME=VALUE"}
    add("--sampling", **pairs, help="another field of the request, such as top_p=0.9")
    add("--price", **pairs, help="dollars for a million tokens: input, output and cached")
    add("--batch", action=argparse.BooleanOptionalAction, help="use the provider's batch API")
    add("--stream", action=argparse.BooleanOptionalAction, help="receive each reply as a stream")
    add("--config", **pairs, help="something else that the outputs depend on")
    add("--custom", **pairs, help="a note to store")
    add("--target", metavar="FIELD", help="the field with the right answer, or a path into it")
    scorers = "exact, contains, number, choice, answer, math or MODULE:FUNCTION; repeatable"
    add("--scorer", action="append", dest="scorers", metavar="NAME", help=scorers)
    metric = "a function of all the results, for a figure over the whole run; repeatable"
    add("--metric", action="append", dest="metrics", metavar="MODULE:FUNCTION", help=metric)
    add(
        "--lower-is-better",
        action="append",
        metavar="NAME",
        help="of a score or metric; repeatable",
    )
    add("--only", nargs="+", action="extend", metavar="KEY", help="these examples only")
    add("--shard", metavar="I/N", help="part I of N only, counted from 0")

    add = parser.add_argument_group("a judge", argument_default=argparse.SUPPRESS).add_argument
    judge = "a model that scores each output as `judge`; --retries then defaults to 4"
    add("--judge", metavar="MODEL", help=judge)
    add("--rubric", metavar="TEXT", help="what it judges; may have fields in braces")
    add("--rubric-file", metavar="FILE", help="a file with the rubric")
    marks = "give a mark, and not a yes or no"
    add("--judge-scale", nargs=2, type=float, metavar=("LOW", "HIGH"), help=marks)
    add("--judge-against", metavar="RUN", help="compare with the outputs of that run or revision")
    shown = "the fields it sees; the question and any reference by default"
    add("--judge-fields", nargs="*", action="extend", metavar="FIELD", help=shown)
    add("--judge-base-url", metavar="URL", help="its endpoint, if that is not --base-url")
    add("--judge-api-key-env", metavar="NAME", help="the variable with its key")
    add("--judge-sampling", **pairs, help="a field of its requests, such as temperature=0")
    add("--judge-batch", action=argparse.BooleanOptionalAction, help="use the batch API for it")

    add = parser.add_argument_group("when to stop", argument_default=argparse.SUPPRESS).add_argument
    against = "once this run is better or worse than that run, revision or exported table"
    add("--until-against", metavar="RUN", help=against)
    no_worse = "also once this run is shown to be at most T worse"
    add("--until-tolerance", type=amount, metavar="T", help=no_worse)
    add("--until-within", type=amount, metavar="W", help="once the mean is known to within W")
    add("--until-best", action="store_true", help="in a suite, once one model is the best")
    add("--until-score", metavar="NAME", help="the score to go by; the first by default")
    span = "the lowest and the highest score, unless it is a yes or no, or a judge's"
    add("--until-range", nargs=2, type=float, metavar=("LOW", "HIGH"), help=span)
    add("--no-until", action="store_true", help="drop the question, and finish the run")

    add = parser.add_argument_group("how", argument_default=argparse.SUPPRESS).add_argument
    for keyword in FLAGS:
        kind, metavar, _ = keyword.metadata["flag"]
        form: dict[str, Any] = {"type": kind if kind in (int, float) else str, "metavar": metavar}
        if kind is bool:
            is_plain = keyword.default is False
            form = {"action": "store_true" if is_plain else argparse.BooleanOptionalAction}
        elif kind == list[str]:
            form |= {"nargs": "+", "action": "extend"}
        elif kind in (dict[str, float], dict[str, dict[str, float]]):
            form = pairs | {"metavar": metavar}
        elif metavar is None:
            form["choices"] = get_args(kind)
        add(f"--{keyword.name.replace('_', '-')}", **form, help=keyword.metadata["about"])


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "run", run)
    parser.add_argument("path", help="the run's folder or URL")
    parser.add_argument("file", nargs="?", help="a TOML file of settings, which flags override")
    _add_settings(parser)
    parser = add_command(commands, "resume", resume)
    parser.add_argument("path", help="a run or a suite that `evalckpt run` started")
    parser.add_argument(
        "--all",
        action="store_true",
        help="drop the run's --limit, --sample, --only, --shard and --until flags",
    )
    _add_settings(parser)


def _flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that were given on the command line."""
    # These imports are inside functions because pydantic is slow to import.
    from evalckpt.cli.settings import (
        DICT_SETTINGS,
        SETTING_NAMES,
        UNTIL_SETTINGS,
        with_absolute_paths,
    )

    flags = dict.fromkeys(
        ("limit", "sample", "only", "shard") if vars(arguments).get("all") else ()
    )
    if vars(arguments).get("all") or vars(arguments).get("no_until"):
        flags |= dict.fromkeys(UNTIL_SETTINGS)
    flags |= {
        n: dict(v) if n in DICT_SETTINGS else v
        for n, v in vars(arguments).items()
        if n in SETTING_NAMES
    }
    return with_absolute_paths(flags, "")


def _start(
    arguments: argparse.Namespace,
    path: str,
    base: dict[str, Any],
    folder: str,
    origin: dict[str, Any],
) -> int:
    """Run one evaluation or a suite, with the flags overriding the `base` settings."""
    from evalckpt.cli.launch import launch
    from evalckpt.cli.origin import with_remembered_flags
    from evalckpt.cli.settings import checked, is_suite, overridden
    from evalckpt.cli.suite import run_suite

    flags = _flags(arguments)
    origin = with_remembered_flags(origin, flags)
    if is_suite(base):
        return run_suite(arguments, path, base, flags, folder, origin)
    settings = checked(overridden(base, flags))
    dry_run = settings.keywords.get("dry_run")
    if os.path.isdir(folder):
        os.chdir(folder)  # The task may open files by relative paths.
    # A task's prints go to stderr, so that stdout holds only the result.
    with redirect_stdout(sys.stdout if dry_run and not arguments.json else sys.stderr):
        result = launch(path, settings, folder, arguments.storage_options, origin)
    if arguments.json or not dry_run:
        print_result(arguments, run_as_json(result), repr(result))
    if dry_run:
        return EXIT_OK
    is_quiet = settings.keywords.get("progress") is False
    if settings.model and not is_quiet and (cut := result.cut_off):
        tell(f"The token limit cut {count(cut, 'output')} short: see --max-tokens.")
    return exit_status(result)


def run(arguments: argparse.Namespace) -> int:
    """Run a task or a model on a dataset file, or continue such a run."""
    from evalckpt.cli.origin import origin_of_file
    from evalckpt.cli.settings import from_file

    base = from_file(arguments.file) if arguments.file else {}
    return _start(arguments, arguments.path, base, os.getcwd(), origin_of_file(arguments.file))


def _is_in_a_copy(storage: Storage, folder: str) -> bool:
    """Whether a run lies in the working directory just where another lies in the first folder."""
    here, run = os.path.join(os.getcwd(), ""), os.path.normpath(storage.address)
    if not run.startswith(here) or os.path.samefile(folder, here):
        return False
    original = os.path.join(folder, run.removeprefix(here))
    return os.path.isdir(original) and not os.path.samefile(original, storage.address)


def _recorded_command(storage: Storage, revision: str | None) -> tuple[dict[str, Any], str | None]:
    """Return the command that last started a run or a suite, and the shard to resume, if any."""
    if not is_run(storage) and SUITE in storage.list().files:
        from evalckpt.cli.suite import load_command

        return load_command(storage), None
    headers = RunReader(storage, revision).headers()
    record = decode(headers[-1].launch) if headers else None
    if not isinstance(record, dict) or not isinstance(record.get("settings"), dict):
        raise BadInput(
            f"{storage.label} holds no record of a command. Resume it as it was started: run the "
            "same script again, or the same `evalckpt run`."
        )
    # If only one shard has written here, resume that shard. Other machines run the others.
    (lock, *others) = {header.lock for header in headers}
    shard = None if others else re.fullmatch(r"shard-(\d+)-of-(\d+)", lock)
    return record, f"{shard[1]}/{shard[2]}" if shard else None


def _needs_its_suite(run: Storage, options: StorageOptions) -> BadInput:
    parent = open_storage(slashed(run.address).rstrip("/").rpartition("/")[0] or "/", options)
    suite = quoted(parent.label) if SUITE in parent.list().files else "SUITE"
    return BadInput(
        f"--until-best chooses among all the runs of a suite, and {run.label} is one run. To go on "
        f"with the search, resume the suite: evalckpt resume {suite}. To finish this run by "
        "itself, add --no-until."
    )


def resume(arguments: argparse.Namespace) -> int:
    """Continue a run or a suite, with its settings file as it is now and its earlier flags.

    This imports and calls the task and the scorers that the run names.
    """
    from evalckpt.cli.origin import origin_in, read_again
    from evalckpt.cli.settings import is_suite, overridden, relocated

    storage, revision = locate(arguments.path, arguments.storage_options)
    record, shard = _recorded_command(storage, revision)
    folder = str(record.get("folder"))
    # In a moved or copied project, use the files under the working directory.
    if not os.path.isdir(folder) or _is_in_a_copy(storage, folder):
        record, folder = relocated(record, folder, os.getcwd()), os.getcwd()
    settings, origin = record["settings"], origin_in(record)
    if origin and revision is None:  # `RUN@N` resumes with its recorded settings.
        settings = read_again(origin, _flags(arguments)) or settings
    if not is_suite(settings) and overridden(settings, _flags(arguments)).get("until_best"):
        raise _needs_its_suite(storage, arguments.storage_options)
    if shard:
        settings["shard"] = shard
    path = arguments.path if revision is None else arguments.path.rpartition("@")[0]
    moves = "://" not in storage.address and folder != os.getcwd()
    return _start(arguments, storage.address if moves else path, settings, folder, origin)
