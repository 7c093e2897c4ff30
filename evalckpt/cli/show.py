"""`evalckpt show`."""

import argparse
import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from evalckpt.analysis.overview import costs
from evalckpt.analysis.plain import to_plain
from evalckpt.analysis.run import Run, open_run
from evalckpt.cli.command import EXIT_OK, Commands, add_command, print_result
from evalckpt.errors import BadInput
from evalckpt.records.conversation import Message
from evalckpt.store.read.result import Result, Step, with_new_messages
from evalckpt.text import brief, count

_JSON_FIELDS = (
    "key repeat status input output error scores explanations score_errors started seconds usage "
    "metadata steps score_steps outage "
    "no_answers fallbacks conflicts raw_scores labels label_notes output_hash"
).split()
_IMAGE = re.compile(
    r"(?:data:image/[\w.+-]+;base64,|\b(?=iVBORw0KGg|R0lGOD|UklGR)|(?<![\w+/])(?=/9j/))([\w+/]{60,}=*)",
    re.ASCII,
)


def add_to(commands: Commands) -> None:
    parser = add_command(commands, "show", show)
    parser.add_argument("path", help="a run, or RUN@N for one of its revisions")
    parser.add_argument("key", help="the example's key, or its first characters")
    parser.add_argument("--repeat", type=int, default=0, metavar="N", help="counted from 0")


def _find(run: Run, text: str, repeat: int) -> list[Result]:
    """Return an example's results, with the wanted repeat first.

    `text` is the key or a unique prefix of it. If both 7 and "7" are keys, quotes select the
    string.
    """
    keys = sorted((key for key in run if str(key) == text), key=lambda key: type(key) is str)
    keys = keys or [key for key in run if type(key) is str and f'"{key}"' == text]
    keys = keys or [key for key in run if isinstance(key, str) and key.startswith(text)]
    if not keys or (keys[1:] and str(keys[0]) != text):
        some = ", ".join(brief(str(key), 40) for key in (keys or list(run))[:5])
        problem = "several keys that begin with" if keys else "no key"
        raise BadInput(f"{run.path} has {problem} {text!r:.60}. Its keys are such as: {some}.")
    results = [result for result in run.results() if result.key == keys[0]]
    if not 0 <= repeat < len(results):
        raise BadInput(f"That example has {count(len(results), 'repeat')}, counted from 0.")
    return [results.pop(repeat), *results]


def _text(value: Any) -> str:
    plain = to_plain(value)
    text = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return _IMAGE.sub(lambda found: f"[image, {len(found[1].rstrip('=')) * 3 // 4:,} bytes]", text)


def _entry(label: str, value: Any) -> str:
    """Format `label: value`. Later lines are indented, so that none can pass for another entry."""
    text = _text(value)
    return f"{brief(label)}: {text}".rstrip().replace("\n", "\n    ")


def _part(part: Any) -> str:
    if not isinstance(part, dict):
        return _text(part)
    if isinstance(source := part.get("image_url"), dict):
        shown = _text(source.get("url"))
        return shown if shown.startswith("[image") else f"[image, {brief(shown, 200)}]"
    return _text(part["text"]) if "text" in part else f"[{brief(_text(part), 100)}]"


def content_text(content: Any) -> Any:
    """Put each part of a message's content on a line, with a short note for an image."""
    return "\n".join(map(_part, content)) if isinstance(content, list) else content or ""


def _turn(message: Message) -> Iterator[str]:
    role, content = str(message.get("role")), message.get("content")
    for name in ("reasoning", "reasoning_content", "refusal"):
        if message.get(name):
            yield _entry(f"{role} ({name.partition('_')[0]})", message[name])
    calls = message.get("tool_calls")
    if content or not (calls or message.get("refusal")):
        yield _entry(role, content_text(content))
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function") if isinstance(call, dict) else None
        if isinstance(function, dict):
            call = f"{function.get('name')}({_text(function.get('arguments', ''))})"
        yield _entry(f"{role} calls", call)


def _costs(seconds: float | None, usage: dict[str, Any]) -> str:
    return f" ({words})" if (words := costs(seconds, usage)) else ""


def _steps(steps: list[Step]) -> Iterator[str]:
    for number, (step, messages) in enumerate(with_new_messages(steps), 1):
        lines = [_entry("gave", step.output)]
        if messages is not None:
            lines = [line for one in (*messages, step.output) for line in _turn(one)]
        name = f"{step.name} with {step.model}" if step.model else step.name
        heading = f"{number}. {brief(name)}{_costs(step.seconds, step.usage)}"
        yield _indented("\n".join([heading, *map(_indented, lines)]), step.depth)


def _indented(text: str, levels: int = 1) -> str:
    return textwrap.indent(text, "  " * levels)


def _fields(value: Any) -> list[str]:
    if isinstance(value, dict):
        return [_entry(str(name), member) for name, member in value.items()]
    return [] if value is None else [_text(value)]


def _sections(result: Result) -> Iterator[tuple[str, list[str]]]:
    yield "Input", _fields(result.input)
    yield "Steps", list(_steps(result.steps))
    yield "Output", [_text(result.output)] if result.status == "done" else []
    yield "Error", [result.error.traceback or str(result.error)] if result.error else []
    yield "Outage", [result.outage] if result.outage else []
    yield "Metadata", _fields(result.metadata)
    explained = {name: f" ({why})" for name, why in result.explanations.items()}
    raw = {name: _text(v) + explained.get(name, "") for name, v in result.raw_scores.items()}
    labels = {
        name: f"{_text(value)} (a label{f'; the scorer gave {raw[name]}' if name in raw else ''})"
        for name, value in result.labels.items()
    }
    yield "Scores", [_entry(name, words) for name, words in (raw | labels).items()]
    yield "Notes on labels", _fields(result.label_notes)
    for name, steps in result.score_steps.items():
        yield f"Steps of the scorer {brief(name)}", list(_steps(steps))
    for name, error in result.score_errors.items():
        yield f"Error of the scorer {brief(name)}", [error.traceback or str(error)]


def show(arguments: argparse.Namespace) -> int:
    """Print one example, with its conversation, scores and traceback."""
    run = open_run(arguments.path, storage_options=arguments.storage_options)
    result, *others = _find(run, arguments.key, arguments.repeat)
    repeat = f", repeat {result.repeat} (--repeat takes 0 to {len(others)})" if others else ""
    costs = _costs(result.seconds, result.usage)
    lines = [f"{run.path}, key {result.key!r:.200}{repeat}: {result.status}{costs}"]
    for title, entries in _sections(result):
        lines += ["", title, *(_indented(entry.rstrip()) for entry in entries)] if entries else []
    facts = {name: getattr(result, name) for name in _JSON_FIELDS} if arguments.json else None
    print_result(arguments, facts, "\n".join(lines))
    return EXIT_OK
