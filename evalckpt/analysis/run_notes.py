"""The notes under a run's table of scores: its errors, doubtful results, damage and spending."""

import time
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec

from evalckpt import text
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import unsure_readings
from evalckpt.records.schema import MONEY, BatchRecord, Key
from evalckpt.store.index.table import Rows
from evalckpt.store.index.totals import Spending
from evalckpt.store.read.result import Result

_MAX_ERRORS = 5
_MAX_BATCHES = 10
_MAX_KEYS = 10

ResultAt = Callable[[int], Result]  # reads the result in a row of the result table


def absent_metrics(metrics: Mapping[str, MetricValue], last_names: list[str]) -> list[str]:
    """Notes on the metrics that are out of date or have failed."""
    if last_names and not metrics:
        names = text.brief(", ".join(last_names), 200)
        return [f"The results have changed since {names} was worked out, so it is not shown."]
    failures = {name: metric.error for name, metric in metrics.items() if metric.error}
    return [f"The metric {name} failed: {text.brief(why, 300)}" for name, why in failures.items()]


def commonest_errors(errors: Mapping[str, list[int]], result_at: ResultAt) -> list[str]:
    """Notes on the first kinds of error, given the rows that have each kind."""
    notes = []
    for kind, rows in list(errors.items())[:_MAX_ERRORS]:
        first = result_at(rows[0])
        error = first.error or first.score_errors[kind.partition(" in scorer ")[2]]
        key, message = text.brief(repr(first.key), 60), text.brief(error.message, 160)
        example = f"key {key}: {message}".removesuffix(": ")
        notes.append(f"{len(rows):,} x {text.brief(kind)}, such as {example}")
    if len(errors) > _MAX_ERRORS:
        notes.append(f"and {text.count(len(errors) - _MAX_ERRORS, 'more kind')} of error")
    return notes


def outages(rows: Rows, result_at: ResultAt) -> list[str]:
    """The note on results that were made although a request had failed."""
    row = next((group[0] for shape, group in rows.groups if shape.has_outage), None)
    if row is None:
        return []
    first = result_at(row)
    key, how = text.brief(repr(first.key), 60), text.brief(first.outage or "", 200)
    return [
        f"{text.count(rows.count('has_outage'), 'result')} came during an outage, and will be "
        f"tried again at the next start. For key {key}: {how}"
    ]


def missing_answers(rows: Rows) -> Iterator[str]:
    """Notes on outputs that were cut off, or that state no answer."""
    if cut_off := rows.count("cut_off"):
        yield f"The token limit cut off {text.count(cut_off, 'output')}."
    for name, n in rows.count_by_scorer("no_answers").items():
        verb = "states" if n == 1 else "state"
        yield f"{text.brief(name)}: {text.count(n, 'output')} {verb} no answer."


def unsure_answers(rows: Rows, result_at: ResultAt) -> Iterator[str]:
    """A note for each scorer that fell back on an unmarked answer, or that found two answers."""
    fallbacks, conflicts = rows.count_by_scorer("fallbacks"), rows.count_by_scorer("conflicts")
    for name in fallbacks | conflicts:
        flag = "fallbacks" if name in fallbacks else "conflicts"
        first = result_at(rows.flagged_by(name, flag)[0])
        counts = unsure_readings(fallbacks.get(name, 0), conflicts.get(name, 0))
        repeat = f", repeat {first.repeat}" if first.repeat else ""
        yield (
            f"{text.brief(name)}: {counts}. Check what was read: filter for them in the report, "
            f"or see key {text.brief(repr(first.key), 60)}{repeat} with `evalckpt show`."
        )


def bad_targets(
    keys_by_scorer: Mapping[str, list[Key]], rows: Rows, result_at: ResultAt
) -> Iterator[str]:
    """A note for each scorer that found malformed targets."""
    for name, keys in keys_by_scorer.items():
        first = result_at(rows.flagged_by(name, "bad_targets")[0])
        yield bad_target_note(name, len(keys), keys, first.explanations.get(name, ""))


def bad_target_note(scorer: str, size: int, keys: list[Key], why: str) -> str:
    """The note on `size` examples whose targets are malformed. `why` explains the first."""
    named = [text.brief(repr(key), 60) for key in keys[:_MAX_KEYS]]
    more = f" and {size - len(named):,} more" if size > len(named) else ""
    which = (
        f"1 example is unscored until its malformed target is mended: key {named[0]}."
        if size == 1
        else f"{size:,} examples are unscored until their malformed targets are mended: keys "
        f"{', '.join(named)}{more}. For key {named[0]}:"
    )
    return f"{text.brief(scorer)}: {which} {text.brief(why, 300)}"


def retries(rows: Rows, has_lower_is_better: bool) -> Iterator[str]:
    """Notes on examples that the task gave up on, and on outputs that needed a retry."""
    if given_up := rows.count("gave_up"):
        other = ', or as "yes" if lower is better' if has_lower_is_better else ""
        yield f'The task gave up on {given_up:,}, which yes/no scores count as "no"{other}.'
    if retried := rows.count("retried"):
        yield f"{text.count(retried, 'output')} came only after a failed try."


def staleness(earlier_outputs: int, damaged: int) -> list[str]:
    """Notes on outputs from earlier settings, and on damage."""
    notes = []
    if earlier_outputs:
        verb = "is" if earlier_outputs == 1 else "are"
        notes.append(f"{text.count(earlier_outputs, 'output')} {verb} from earlier settings.")
    if damaged:
        places = text.count(damaged, "place")
        notes.append(f"Damage was found and skipped in {places}: see `evalckpt verify`.")
    return notes


def changed_model(change: tuple[str, list[str]]) -> str:
    """Say that the replies for one requested model have come from several."""
    model, names = change
    named = text.brief(", ".join(names), 300)
    return f"The replies for {text.brief(model)} name different models: {named}."


def spending(paid: Spending, seconds: float) -> list[str]:
    """Notes on what the run spent, and on the requests whose cost is unknown."""
    usage, priced = paid.total(), paid.priced_models()
    unpriced = [f"some requests to {m}" if m in priced else m for m in paid.unpriced_models()]
    names = sorted(usage, key=lambda name: name != MONEY)
    spent = [text.amount(usage[name], name) for name in names if usage[name]]
    if seconds >= 0.05:
        spent.append(f"{text.duration(seconds)} in task calls")
    notes = [f"The whole run spent {', '.join(spent)}."] if spent else []
    if unpriced:
        left_out = ", and is left out of that" if usage.get(MONEY) else ""
        notes.append(f"The cost of {text.brief(', '.join(unpriced), 200)} is unknown{left_out}.")
        if find_spec("genai_prices") is None:
            notes[-1] += " For a table of prices: pip install genai-prices"
    return notes


def batch_state(batch: BatchRecord) -> str:
    size = text.count(batch.size, "request")
    size = f"{batch.finished:,} of {size}" if batch.finished else size
    age = text.duration(max(time.time() - batch.time, 0))
    return f"{text.brief(batch.state)}, {size}, {age} old"


def batches(waiting: list[BatchRecord]) -> list[str]:
    notes = [f"Batch {text.brief(b.id or b.name)}: {batch_state(b)}." for b in waiting]
    more = len(notes) - _MAX_BATCHES
    return notes[:_MAX_BATCHES] + ([f"and {more:,} more"] if more > 0 else [])
