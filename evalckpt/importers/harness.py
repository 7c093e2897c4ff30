"""Imports the logs of lm-evaluation-harness.

A samples file has one line for each document and filter. A results file beside it has the totals.
"""

import re
from contextlib import suppress
from typing import Any

from msgspec import Struct

from evalckpt.datasets.encodings import decode_text
from evalckpt.datasets.json_rows import read_lines
from evalckpt.fs import Storage
from evalckpt.importers import reading
from evalckpt.importers.logs import Log, Reported, Sample
from evalckpt.importers.reading import as_score, parsed, shaped
from evalckpt.store.read.view import Damage

_TIME = r"(\d{4}-\d\d-\d\dT[\d.-]+)"
SAMPLES = re.compile(rf"samples_(.+)_{_TIME}\.jsonl")
RESULTS = re.compile(rf"results_{_TIME}\.json")


class _Line(Struct):
    doc_id: int
    doc: Any
    resps: list[Any]
    target: Any = None
    arguments: Any = None
    filtered_resps: Any = None
    filter: str = "none"
    metrics: list[str] | None = None  # Older versions do not list them.


class _Totals(Struct, rename={"shots": "n-shot"}):
    results: dict[str, dict[str, Any]] = {}
    higher_is_better: dict[str, dict[str, bool | None]] = {}
    shots: dict[str, Any] = {}
    model_name: str | None = None


def samples_of(folder: Storage, results: str) -> list[str]:
    ending = results.removeprefix("results").removesuffix(".json") + ".jsonl"
    return sorted(n for n in folder.list().files if SAMPLES.fullmatch(n) and n.endswith(ending))


def _score_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def _output(responses: list[Any]) -> Any:
    """Return the text that was generated, or else the log-probability of each choice."""
    firsts = [one[0] if isinstance(one, list) and one else one for one in responses]
    with suppress(ValueError, TypeError, OverflowError):
        if firsts and all(isinstance(one, list) and one for one in firsts):
            return [float(one[0]) for one in firsts]
    return firsts[0] if len(firsts) == 1 else firsts


def _add_line(tree: Any, place: str, log: Log, samples: dict[int, Sample]) -> None:
    line = shaped(tree, _Line, place)
    if line.doc_id not in samples:
        notes = {"target": line.target, "arguments": line.arguments, "resps": line.resps}
        samples[line.doc_id] = Sample(line.doc_id, 0, line.doc, _output(line.resps), metadata=notes)
    sample = samples[line.doc_id]
    others = [name for name in tree if name not in _Line.__struct_fields__]
    for metric in others if line.metrics is None else line.metrics:
        name, value = _score_name(metric, line.filter), tree.get(metric)
        try:
            sample.scores[name] = as_score(value)
        except ValueError:  # The value is input to a metric over the whole corpus, such as BLEU.
            sample.metadata.setdefault("scores", {})[name] = value
            log.unread[name] += 1
        if isinstance(sample.output, str) and isinstance(line.filtered_resps, list):
            sample.explanations[name] = (
                f"read {', '.join(map(repr, line.filtered_resps))}, wanted {line.target!r}"
            )


def _add_samples(log: Log, data: bytes, name: str) -> None:
    """Read a samples file. A last line with no end was cut off by a crash, and is left out."""
    from jsonlines import InvalidLineError

    text, samples = decode_text(data, log.source, None), dict[int, Sample]()
    try:
        for number, tree in read_lines(text, reading.loads):
            _add_line(tree, f"{log.source}, line {number}", log, samples)
    except InvalidLineError as error:
        if error.lineno <= text.count("\n"):
            raise reading.not_json(f"{log.source}, line {error.lineno}", error.__cause__) from None
        log.torn.append(Damage(name, data.rfind(b"\n") + 1, "an unfinished line"))
    log.samples = [samples[key] for key in sorted(samples)]


def _add_totals(log: Log, totals: _Totals, task: str) -> None:
    log.config |= {"num_fewshot": totals.shots[task]} if task in totals.shots else {}
    log.config["model"] = totals.model_name or log.config["model"]
    for key, value in totals.results.get(task, {}).items():
        metric, comma, filter_name = key.partition(",")
        if (
            comma
            and not metric.endswith("_stderr")
            and type(value) in (int, float)
            and abs(value) < 1e300
        ):
            name = _score_name(metric, filter_name)
            log.reported.append(Reported(name, name, float(value)))
            if totals.higher_is_better.get(task, {}).get(metric) is False:
                log.lower_is_better.append(name)


def read(folder: Storage, name: str) -> Log:
    label, match = reading.label_of(folder, name), SAMPLES.fullmatch(name)
    assert match
    task, time = match.groups()
    # Without a results file, only the folder's name tells which model was used.
    log = Log(
        "lm-evaluation-harness", label, {"model": folder.address.rpartition("/")[2], "task": task}
    )
    _add_samples(log, reading.read_bytes(folder, name), name)
    if (results := f"results_{time}.json") in folder.list().files:
        place = reading.label_of(folder, results)
        _add_totals(
            log, shaped(parsed(reading.read_bytes(folder, results), place), _Totals, place), task
        )
    return log
