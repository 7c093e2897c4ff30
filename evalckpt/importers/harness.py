"""Imports the logs of lm-evaluation-harness.

A samples file has one line for each document and filter. A results file beside it has the totals.
"""

import re
from collections import Counter
from contextlib import suppress
from typing import Any

from msgspec import Struct

from evalckpt.formats.encodings import decode_text
from evalckpt.formats.json_rows import read_lines
from evalckpt.fs import Storage
from evalckpt.importers import reading
from evalckpt.importers.logs import Log, Reported, Sample
from evalckpt.importers.reading import as_score, parsed, shaped
from evalckpt.store.read.view import Damage

_TIME = r"(\d{4}-\d\d-\d\dT[\d.-]+)"
SAMPLES = re.compile(rf"samples_(.+)_{_TIME}\.jsonl")
RESULTS = re.compile(rf".+_{_TIME}\.json")  # `--output_path x.json` writes x_<time>.json.

_HASHES = ("doc_hash", "prompt_hash", "target_hash")
# A document's value for these is its log-likelihood, alone or with its length. For the same
# documents, each of the figures falls as the mean log-likelihood rises.
_PERPLEXITIES = ("perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte")
_PERPLEXITY_AGGREGATIONS = ("perplexity", "weighted_perplexity", "bits_per_byte")
# The harness registers `ter`, an error rate, as higher-is-better.
_LOWER_IS_BETTER = (*_PERPLEXITIES, "brier_score", "ter")


class _Line(Struct):
    doc_id: int
    doc: Any
    resps: list[Any]
    target: Any = None
    arguments: Any = None
    filtered_resps: Any = None
    filter: str | None = None  # Older versions do not name it.
    metrics: list[str] | None = None  # Older versions do not list them.


class _Totals(Struct, rename={"shots": "n-shot"}):
    results: dict[str, dict[str, Any]] = {}
    higher_is_better: dict[str, dict[str, bool | None]] = {}
    shots: dict[str, Any] = {}
    configs: dict[str, Any] = {}
    model_name: str | None = None

    def listed(self, task: str, name: str) -> list[dict[str, Any]]:
        """Return the entries of a list in a task's config, such as `filter_list`."""
        config = self.configs.get(task)
        entries = config.get(name) if type(config) is dict else None
        return [one for one in entries if type(one) is dict] if type(entries) is list else []

    def filters(self, task: str) -> list[str]:
        """Return the names of a task's filters, in the order in which they were applied."""
        names = [str(one["name"]) for one in self.listed(task, "filter_list") if "name" in one]
        keys = (key.partition(",")[2] for key in self.results.get(task, {}) if "," in key)
        return names or list(dict.fromkeys(keys))

    def perplexities(self, task: str) -> list[Any]:
        """Return the names of a task's metrics that are computed from log-likelihoods."""
        metrics = self.listed(task, "metric_list")
        own = [m.get("metric") for m in metrics if m.get("aggregation") in _PERPLEXITY_AGGREGATIONS]
        return [*_PERPLEXITIES, *own]


def _time_of(pattern: re.Pattern[str], name: str) -> str | None:
    return match.groups()[-1] if (match := pattern.fullmatch(name)) else None


def samples_of(folder: Storage, results: str) -> list[str]:
    time = _time_of(RESULTS, results)
    return sorted(name for name in folder.list().files if _time_of(SAMPLES, name) == time)


def _score_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric},{filter_name}"


def _output(responses: list[Any]) -> Any:
    """Return the text that was generated, or else the log-probability of each choice."""
    firsts = [one[0] if isinstance(one, list) and one else one for one in responses]
    with suppress(ValueError, TypeError, OverflowError):
        if firsts and all(isinstance(one, list) and one for one in firsts):
            return [float(one[0]) for one in firsts]
    return firsts[0] if len(firsts) == 1 else firsts


def _log_likelihood(value: Any) -> float | None:
    """Return a document's log-likelihood, or None if the value cannot be one."""
    with suppress(ValueError):
        number = as_score(value[0] if type(value) is list and len(value) == 2 else value)
        if number is not None and number <= 0:
            return float(number)
    return None


def _add_scores(
    sample: Sample, line: _Line, tree: dict[str, Any], log: Log, perplexities: list[Any]
) -> None:
    others = [name for name in tree if name not in (*_Line.__struct_fields__, *_HASHES)]
    for metric in others if line.metrics is None else line.metrics:
        name, value = _score_name(metric, line.filter or "none"), tree.get(metric)
        if metric in perplexities and (likelihood := _log_likelihood(value)) is not None:
            sample.metadata.setdefault("scores", {})[name] = value
            sample.scores[_score_name("log_likelihood", line.filter or "none")] = likelihood
            continue
        try:
            sample.scores[name] = as_score(value)
        except ValueError:  # The value is input to a metric over the whole corpus, such as BLEU.
            sample.metadata.setdefault("scores", {})[name] = value
            log.unread[name] += 1
        if metric in _LOWER_IS_BETTER and name not in log.lower_is_better:
            log.lower_is_better.append(name)
        if isinstance(sample.output, str) and isinstance(line.filtered_resps, list):
            sample.explanations[name] = (
                f"read {', '.join(map(repr, line.filtered_resps))}, wanted {line.target!r}"
            )


def _lines(log: Log, data: bytes, name: str) -> list[tuple[_Line, dict[str, Any]]]:
    """Read a samples file. A last line with no end was cut off by a crash, and is left out."""
    from jsonlines import InvalidLineError

    text, lines = decode_text(data, log.source, None), []
    try:
        for number, tree in read_lines(text, reading.loads):
            lines.append((shaped(tree, _Line, f"{log.source}, line {number}"), tree))
    except InvalidLineError as error:
        if error.lineno <= text.count("\n"):
            raise reading.not_json(f"{log.source}, line {error.lineno}", error.__cause__) from None
        log.torn.append(Damage(name, data.rfind(b"\n") + 1, "an unfinished line"))
    return lines


def _name_filters(lines: list[_Line], names: list[str]) -> None:
    """Name the filters of an old log, which has a document's lines in the order of its filters."""
    unnamed, seen = [line for line in lines if line.filter is None], Counter[int]()
    most = max(Counter(line.doc_id for line in unnamed).values(), default=1)
    names = names or (["none"] if most == 1 else [f"filter-{n + 1}" for n in range(most)])
    for line in unnamed:
        line.filter = names[seen[line.doc_id] % len(names)]
        seen[line.doc_id] += 1


def _add_samples(log: Log, data: bytes, name: str, totals: _Totals, task: str) -> None:
    lines, samples = _lines(log, data, name), dict[int, Sample]()
    _name_filters([line for line, _ in lines], totals.filters(task))
    perplexities = totals.perplexities(task)
    for line, tree in lines:
        if (key := line.doc_id) not in samples:
            notes = {"target": line.target, "arguments": line.arguments, "resps": line.resps}
            samples[key] = Sample(key, 0, line.doc, _output(line.resps), metadata=notes)
        _add_scores(samples[key], line, tree, log, perplexities)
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
            is_lower = metric in (*_LOWER_IS_BETTER, *totals.perplexities(task))
            is_lower |= totals.higher_is_better.get(task, {}).get(metric) is False
            if is_lower and name not in log.lower_is_better:
                log.lower_is_better.append(name)


def _totals(folder: Storage, time: str) -> _Totals:
    """Read the results file of the same time as a samples file. Without one, nothing is known."""
    for name in sorted(n for n in folder.list().files if _time_of(RESULTS, n) == time):
        place = reading.label_of(folder, name)
        tree = parsed(reading.read_bytes(folder, name), place)
        if name.startswith("results_") or (type(tree) is dict and "results" in tree):
            return shaped(tree, _Totals, place)
    return _Totals()


def read(folder: Storage, name: str) -> Log:
    label, match = reading.label_of(folder, name), SAMPLES.fullmatch(name)
    assert match
    task, time = match.groups()
    # Without a results file, only the folder's name tells which model was used.
    log = Log(
        "lm-evaluation-harness", label, {"model": folder.address.rpartition("/")[2], "task": task}
    )
    totals = _totals(folder, time)
    _add_samples(log, reading.read_bytes(folder, name), name, totals, task)
    _add_totals(log, totals, task)
    return log
