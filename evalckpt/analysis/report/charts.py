"""Draws a card for each score and metric, as plain HTML that fits any width."""

import statistics
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from html import escape
from itertools import pairwise
from urllib.parse import urlencode

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import (
    figure,
    interval,
    left_out,
    number,
    percent,
    repeat_rates,
    score_text,
    unsure_readings,
)
from evalckpt.analysis.report.model import Report, Side
from evalckpt.analysis.summary import ScoreSummary
from evalckpt.analysis.unfinished import marked
from evalckpt.text import brief, count, encodable

_BINS = 24
_MAX_CARDS = 12


def link(words: str, **address: str) -> str:
    """A link to the view of the page that `address` describes."""
    pairs = {name: encodable(value) for name, value in address.items() if value}
    return f'<a href="#{escape(urlencode(pairs))}">{escape(words)}</a>'


def _bar(share: float, side: int, low: float | None = None, high: float | None = None) -> str:
    span = (
        ""
        if low is None or high is None
        else f'<i style="left:{low:.2%};right:{1 - high:.2%}"></i>'
    )
    return f'<div class="rate"><div class="side{side}" style="width:{share:.2%}"></div>{span}</div>'


def _histogram(series: Sequence[Sequence[float]]) -> str:
    ordered = list(map(sorted, series))
    low, high = min(side[0] for side in ordered), max(side[-1] for side in ordered)
    step = high / _BINS - low / _BINS or 1

    def bin_of(value: float) -> int:
        return min(int(value / step - low / step), _BINS - 1)

    edges = [[bisect_left(side, n, key=bin_of) for n in range(_BINS + 1)] for side in ordered]
    counts = [[end - start for start, end in pairwise(side)] for side in edges]
    tallest = max(map(max, counts))
    bars = "".join(
        f'<div class="side{side}" style="height:{tally[n] / tallest:.1%}" '
        f'title="{tally[n]:,} from {number(low + n * step)}"></div>'
        for n in range(_BINS)
        for side, tally in enumerate(counts)
    )
    middles = (side[(len(side) - 1) // 2 : len(side) // 2 + 1] for side in ordered)
    medians = " → ".join(_trimmed(statistics.median(middle)) for middle in middles)
    labels = _trimmed(low), f"median {medians}", _trimmed(high)
    axis = "".join(f"<span>{label}</span>" for label in labels)
    return f'<div class="histogram">{bars}</div><div class="axis">{axis}</div>'


def _trimmed(value: float) -> str:
    """Format a number without the trailing zeros that tables use for alignment."""
    text = number(value + 0)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def _unsure_links(report: Report, name: str) -> list[str]:
    """A line with links to the verdicts that rest on a fallback and to conflicting answers."""
    rows = report.sides[0].result_table
    fallbacks, conflicts = (
        rows.count_by_scorer(n).get(name, 0) for n in ("fallbacks", "conflicts")
    )
    words = {"fallback": unsure_readings(fallbacks, 0), "conflict": unsure_readings(0, conflicts)}
    links = [link(text, run=report.name, show=show) for show, text in words.items() if text]
    return [", ".join(links)] if links else []


def _bad_examples_link(report: Report, name: str) -> list[str]:
    """A line with a link to the examples that have a yes/no score's worse value in any repeat."""
    (side,) = report.sides
    word, better = ("yes", 0) if side.view.is_lower_better(name) else ("no", 1)
    column = side.column(name)
    bad = len(column) - column.count(None) - column.count(float(better))
    words = f"see the {count(bad, 'example')} with a “{word}”"
    return [link(words, run=report.name, show=f"{word}:{brief(name, 200)}")] if bad else []


def _score(report: Report, name: str, score: ScoreSummary) -> str:
    if score.mean is None:
        return "<p>no scores yet</p>"
    (side,) = report.sides
    is_lower_better = side.view.is_lower_better(name)
    direction = ["lower is better"] if is_lower_better else []
    unit = "repeats " if side.view.has_repeats else ""
    omitted = "" if left_out(score) == "none" else f"; {unit}left out: {left_out(score)}"
    if score.yes is None or score.low is None or score.high is None:
        span = "" if score.low is None else f", 95% interval {interval(score.low, score.high)}"
        mean, chart = _trimmed(score.mean), _histogram([side.samples[name].values])
        lines = [f"the mean of {count(score.n, side.unit)}{span}{omitted}", *direction]
    else:
        mean, chart = score_text(score), _bar(score.mean, 0, score.low, score.high)
        span = f"95% interval {percent(score.low)} to {percent(score.high)}"
        lines = [f"over {count(score.n, 'repeat')}, {span}{omitted}" if unit else span + omitted]
        rates = repeat_rates(score, is_lower_better, percent, list(score.pass_at_k)[1:][-3:])
        lines += direction + ([f"of the examples: {', '.join(rates)}"] if rates else [])
        lines += _bad_examples_link(report, name) + _unsure_links(report, name)
    return (
        f'<p class="big">{marked(mean, side.is_partial)}</p>{chart}<p>{"</p><p>".join(lines)}</p>'
    )


def _metric(metric: MetricValue, side: Side) -> str:
    if metric.value is None:
        return f'<p class="bad">{escape(brief(metric.error or "", 300))}</p>'
    span = "" if metric.low is None else f", 95% interval {interval(metric.low, metric.high)}"
    value = marked(_trimmed(metric.value), side.is_partial)
    return f'<p class="big">{value}</p><p>over {count(metric.n, side.unit)}{span}</p>'


def _difference(report: Report, name: str, diff: Difference, is_a_score: bool) -> str:
    if diff.a is None or diff.b is None:
        return "<p>no example has it in both runs</p>"
    chart = _bar(diff.a, 0) + _bar(diff.b, 1) if diff.is_share else ""
    if is_a_score and not diff.is_share:
        a, b = (side.means[name] for side in report.sides)
        chart = _histogram([[side[key] for key in a if key in b] for side in (a, b)])
    verb = "scored" if diff.rescored else "got"
    changes = [
        link(
            f"{count(len(diff[way]), 'example')} {verb} {way}",
            run=report.name,
            show=brief(f"{way}:{name}", 220),
        )
        for way in ("better", "worse")
        if diff[way]
    ]
    is_partial = any(side.is_partial for side in report.sides)
    first, second = (marked(figure(mean, diff.is_share), is_partial) for mean in (diff.a, diff.b))
    chance = (
        "beyond chance" if diff.beyond_chance else "not beyond chance" if diff.gain else "level"
    )
    if diff.stopped_early:
        chance = f"{chance} by the sequential test" if diff.test else "not tested"
    chance = "by different scorers" if diff.rescored else chance
    return (
        f'<p class="big"><span class="a">{first}</span> → <span class="b">{second}</span></p>'
        f"{chart}<p>on the {count(diff.n, 'example')} in both, {chance}</p>"
        f"<p>{', '.join(changes)}</p>"
    )


def _cards(report: Report) -> Iterator[tuple[str, str]]:
    if paired := report.paired:
        yield from (
            (name, _difference(report, name, diff, True)) for name, diff in paired.scores.items()
        )
        yield from (
            (name, _difference(report, name, diff, False)) for name, diff in paired.metrics.items()
        )
    else:
        (side,) = report.sides
        yield from ((name, _score(report, name, score)) for name, score in side.summary.items())
        yield from ((name, _metric(metric, side)) for name, metric in side.metrics.items())


def draw(report: Report, seconds: Sequence[float]) -> str:
    """All the cards of a report. `seconds` has the time that each example took."""
    cards = list(_cards(report))
    if more := len(cards[_MAX_CARDS:]):
        cards[_MAX_CARDS:] = [(f"{more:,} more", "<p>in the table below</p>")]
    if not report.paired and (timed := [one for one in seconds if one]) and max(timed) >= 0.05:
        title = "seconds for each example"
        title += ", summed over its repeats" if report.sides[0].view.has_repeats else ""
        cards.append((title, _histogram([timed])))
    return "".join(
        f"<figure><figcaption>{escape(brief(title))}</figcaption>{card}</figure>"
        for title, card in cards
    )
