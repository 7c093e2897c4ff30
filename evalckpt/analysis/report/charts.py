"""Draws a card for each score and metric, as plain HTML that fits any width."""

import statistics
from collections.abc import Iterator, Sequence
from html import escape
from urllib.parse import urlencode

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import (
    figure,
    interval,
    left_out,
    number,
    percent,
    score_text,
    unsure_readings,
)
from evalckpt.analysis.report.model import Report
from evalckpt.analysis.summary import ScoreSummary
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
    values = [value for side in series for value in side]
    low, high = min(values), max(values)
    step = high / _BINS - low / _BINS or 1
    counts = [[0] * _BINS for _ in series]
    for tally, side in zip(counts, series, strict=True):
        for value in side:
            tally[min(int(value / step - low / step), _BINS - 1)] += 1
    tallest = max(map(max, counts))
    bars = "".join(
        f'<div class="side{side}" style="height:{tally[n] / tallest:.1%}" '
        f'title="{tally[n]:,} from {number(low + n * step)}"></div>'
        for n in range(_BINS)
        for side, tally in enumerate(counts)
    )
    medians = " → ".join(_trimmed(statistics.median(side)) for side in series)
    labels = _trimmed(low), f"median {medians}", _trimmed(high)
    axis = "".join(f"<span>{label}</span>" for label in labels)
    return f'<div class="histogram">{bars}</div><div class="axis">{axis}</div>'


def _trimmed(value: float) -> str:
    """Format a number without the trailing zeros that tables use for alignment."""
    text = number(value + 0)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def _unsure_links(report: Report, name: str) -> list[str]:
    """A line with links to the verdicts that rest on a fallback and to conflicting answers."""
    side = report.sides[0]
    rows = side.view.select(side.rows)
    fallbacks, conflicts = (
        rows.count_by_scorer(n).get(name, 0) for n in ("fallbacks", "conflicts")
    )
    words = {"fallback": unsure_readings(fallbacks, 0), "conflict": unsure_readings(0, conflicts)}
    links = [link(text, run=report.name, show=show) for show, text in words.items() if text]
    return [", ".join(links)] if links else []


def _score(report: Report, name: str, score: ScoreSummary) -> str:
    if score.mean is None:
        return "<p>no scores yet</p>"
    omitted = "" if left_out(score) == "none" else f"; left out: {left_out(score)}"
    if score.yes is None or score.low is None or score.high is None:
        span = "" if score.low is None else f", 95% interval {interval(score.low, score.high)}"
        chart = _histogram([report.sides[0].samples[name].values])
        caption = f"<p>the mean of {score.n:,}{span}{omitted}</p>"
        return f'<p class="big">{_trimmed(score.mean)}</p>{chart}{caption}'
    wrong = sum(mean < 1 for mean in report.sides[0].means[name].values())
    lines = [f"95% interval {percent(score.low)} to {percent(score.high)}{omitted}"]
    rates = [f"pass@{k} {percent(rate)}" for k, rate in list(score.pass_at_k.items())[1:][-3:]]
    if vote := score.majority:
        span = f"{percent(vote.low)} to {percent(vote.high)}"
        rates.append(f"maj@{vote.k} {percent(vote.mean)} (95% interval {span})")
    rates += [] if score.pass_all is None else [f"right every time {percent(score.pass_all)}"]
    lines += [", ".join(rates)] if rates else []
    if wrong:
        address = {"run": report.name, "show": f"no:{brief(name, 200)}"}
        lines.append(link(f"see the {count(wrong, 'example')} with a “no”", **address))
    lines += _unsure_links(report, name)
    chart = _bar(score.mean, 0, score.low, score.high)
    return f'<p class="big">{score_text(score)}</p>{chart}<p>{"</p><p>".join(lines)}</p>'


def _metric(metric: MetricValue) -> str:
    if metric.value is None:
        return f'<p class="bad">{escape(brief(metric.error or "", 300))}</p>'
    span = "" if metric.low is None else f", 95% interval {interval(metric.low, metric.high)}"
    return f'<p class="big">{_trimmed(metric.value)}</p><p>over {metric.n:,} results{span}</p>'


def _difference(report: Report, name: str, diff: Difference, is_a_score: bool) -> str:
    if diff.a is None or diff.b is None:
        return "<p>no example has it in both runs</p>"
    chart = _bar(diff.a, 0) + _bar(diff.b, 1) if diff.is_share else ""
    if is_a_score and not diff.is_share:
        a, b = (side.means[name] for side in report.sides)
        chart = _histogram([[side[key] for key in a if key in b] for side in (a, b)])
    verb = "scored" if diff.rescored else "got"
    changes = [
        link(f"{len(diff[way]):,} {verb} {way}", run=report.name, show=brief(f"{way}:{name}", 220))
        for way in ("better", "worse")
        if diff[way]
    ]
    first, second = (figure(value, diff.is_share) for value in (diff.a, diff.b))
    chance = (
        "beyond chance" if diff.beyond_chance else "not beyond chance" if diff.gain else "level"
    )
    chance = "by different scorers" if diff.rescored else chance
    return (
        f'<p class="big"><span class="a">{first}</span> → <span class="b">{second}</span></p>'
        f"{chart}<p>on the {diff.n:,} in both, {chance}</p><p>{', '.join(changes)}</p>"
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
        yield from ((name, _metric(metric)) for name, metric in side.metrics.items())


def draw(report: Report, seconds: list[float]) -> str:
    """All the cards of a report. `seconds` has the time that each example took."""
    cards = list(_cards(report))
    if more := len(cards[_MAX_CARDS:]):
        cards[_MAX_CARDS:] = [(f"{more:,} more", "<p>in the table below</p>")]
    if not report.paired and (timed := [one for one in seconds if one]) and max(timed) >= 0.05:
        cards.append(("seconds for each example", _histogram([timed])))
    return "".join(
        f"<figure><figcaption>{escape(brief(title))}</figcaption>{card}</figure>"
        for title, card in cards
    )
