"""Score and latency charts, as plain HTML that fits any width. They cover every result."""

from collections.abc import Sequence
from html import escape

from evalckpt.analysis.overview import number
from evalckpt.analysis.summary import Samples, ScoreSummary
from evalckpt.text import brief

_BINS = 24
_MOST_SCORES = 12


def _label(side: int, sides: int) -> str:
    return f"{'ab'[side]}: " if sides > 1 else ""


def _rate(score: ScoreSummary, side: int, sides: int) -> str:
    if score.mean is None or score.low is None or score.high is None:
        return f"<p>{_label(side, sides)}no scores</p>"
    return (
        f"<p>{_label(side, sides)}<b>{score.mean:.1%}</b> of {score.n:,}, "
        f"95% interval {score.low:.1%} to {score.high:.1%}</p>"
        f'<div class="rate"><div class="side{side}" style="width:{score.mean:.2%}"></div>'
        f'<i style="left:{score.low:.2%};right:{1 - score.high:.2%}"></i></div>'
    )


def _histogram(series: Sequence[Sequence[float]]) -> str:
    values = [value for side in series for value in side]
    if not values:
        return "<p>nothing yet</p>"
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
    medians = ", ".join(
        f"{_label(side, len(series))}median <b>{number(sorted(values)[len(values) // 2])}</b>"
        for side, values in enumerate(series)
        if values
    )
    axis = f'<div class="axis"><span>{number(low)}</span><span>{number(high)}</span></div>'
    return f'<p>{medians}</p><div class="histogram">{bars}</div>{axis}'


def draw(
    samples: Sequence[dict[str, Samples]],
    summaries: Sequence[dict[str, ScoreSummary]],
    seconds: Sequence[list[float]],
) -> str:
    """Each argument has an item for each run."""
    names = list(dict.fromkeys(name for side in samples for name in side))
    charts = []
    for name in names[:_MOST_SCORES]:
        if all(side[name].is_binary for side in samples if name in side):
            rates = [_rate(s[name], n, len(samples)) for n, s in enumerate(summaries) if name in s]
            scale = '<div class="axis"><span>0%</span><span>100%</span></div>'
            charts.append((name, "".join(rates) + scale))
        else:
            charts.append(
                (name, _histogram([s[name].values if name in s else [] for s in samples]))
            )
    charts.append(("seconds for each call", _histogram(seconds)))
    if len(names) > _MOST_SCORES:
        charts.append((f"{len(names) - _MOST_SCORES} more scores", "<p>in the summary only</p>"))
    return "".join(
        f"<figure><figcaption>{escape(brief(title))}</figcaption>{chart}</figure>"
        for title, chart in charts
    )
