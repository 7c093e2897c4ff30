"""A card for each score, as plain HTML that fits any width. Its numbers are the table's."""

import statistics
from collections.abc import Iterator, Sequence
from html import escape
from urllib.parse import urlencode

from evalckpt.analysis.differences import Difference
from evalckpt.analysis.metrics import MetricValue
from evalckpt.analysis.overview import figure, interval, left_out, number, percent, said
from evalckpt.analysis.report.book import Book
from evalckpt.analysis.summary import ScoreSummary
from evalckpt.text import brief, count, encodable

_BINS = 24
_MOST_CARDS = 12


def link(words: str, **address: str) -> str:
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
    medians = " → ".join(_plain(statistics.median(side)) for side in series)
    axis = f"<span>{_plain(low)}</span><span>median {medians}</span><span>{_plain(high)}</span>"
    return f'<div class="histogram">{bars}</div><div class="axis">{axis}</div>'


def _plain(value: float) -> str:
    """Without the zeros that a table pads its columns with."""
    text = number(value + 0)
    return text.rstrip("0").rstrip(".") if "." in text and "e" not in text else text


def _score(book: Book, name: str, score: ScoreSummary) -> str:
    if score.mean is None:
        return "<p>no scores yet</p>"
    apart = "" if left_out(score) == "none" else f"; left out: {left_out(score)}"
    if score.yes is None or score.low is None or score.high is None:
        span = "" if score.low is None else f", 95% interval {interval(score.low, score.high)}"
        chart = _histogram([book.sides[0].samples[name].values])
        caption = f"<p>the mean of {score.n:,}{span}{apart}</p>"
        return f'<p class="big">{_plain(score.mean)}</p>{chart}{caption}'
    wrong = sum(mean < 1 for mean in book.sides[0].means[name].values())
    lines = [f"95% interval {percent(score.low)} to {percent(score.high)}{apart}"]
    rates = [f"pass@{k} {percent(rate)}" for k, rate in list(score.pass_at_k.items())[1:][-3:]]
    rates += [] if score.pass_all is None else [f"right every time {percent(score.pass_all)}"]
    lines += [", ".join(rates)] if rates else []
    if wrong:
        address = {"run": book.name, "show": f"no:{brief(name, 200)}"}
        lines.append(link(f"see the {count(wrong, 'example')} with a “no”", **address))
    chart = _bar(score.mean, 0, score.low, score.high)
    return f'<p class="big">{said(score)}</p>{chart}<p>{"</p><p>".join(lines)}</p>'


def _metric(metric: MetricValue) -> str:
    if metric.value is None:
        return f'<p class="bad">{escape(brief(metric.error or "", 300))}</p>'
    span = "" if metric.low is None else f", 95% interval {interval(metric.low, metric.high)}"
    return f'<p class="big">{_plain(metric.value)}</p><p>over {metric.n:,} results{span}</p>'


def _difference(book: Book, name: str, one: Difference, is_a_score: bool) -> str:
    if one.a is None or one.b is None:
        return "<p>no example has it in both runs</p>"
    chart = _bar(one.a, 0) + _bar(one.b, 1) if one.is_share else ""
    if is_a_score and not one.is_share:
        a, b = (side.means[name] for side in book.sides)
        chart = _histogram([[side[key] for key in a if key in b] for side in (a, b)])
    changes = [
        link(f"{len(one[way]):,} got {way}", run=book.name, show=brief(f"{way}:{name}", 220))
        for way in ("better", "worse")
        if one[way]
    ]
    first, second = (figure(value, one.is_share) for value in (one.a, one.b))
    chance = "beyond chance" if one.beyond_chance else "not beyond chance" if one.gain else "level"
    return (
        f'<p class="big"><span class="a">{first}</span> → <span class="b">{second}</span></p>'
        f"{chart}<p>on the {one.n:,} in both, {chance}</p><p>{', '.join(changes)}</p>"
    )


def _cards(book: Book) -> Iterator[tuple[str, str]]:
    if paired := book.paired:
        yield from (
            (name, _difference(book, name, one, True)) for name, one in paired.scores.items()
        )
        yield from (
            (name, _difference(book, name, one, False)) for name, one in paired.metrics.items()
        )
    else:
        (side,) = book.sides
        yield from ((name, _score(book, name, score)) for name, score in side.summary.items())
        yield from ((name, _metric(metric)) for name, metric in side.metrics.items())


def draw(book: Book, seconds: list[float]) -> str:
    cards = list(_cards(book))
    if more := len(cards[_MOST_CARDS:]):
        cards[_MOST_CARDS:] = [(f"{more:,} more", "<p>in the table below</p>")]
    if not book.paired and (timed := [one for one in seconds if one]) and max(timed) >= 0.05:
        cards.append(("seconds for each example", _histogram([timed])))
    return "".join(
        f"<figure><figcaption>{escape(brief(title))}</figcaption>{card}</figure>"
        for title, card in cards
    )
