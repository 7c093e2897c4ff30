"""Puts a ranking into words: who won, or why nobody can be said to have won."""

from evalckpt.analysis.overview import figure
from evalckpt.analysis.ranking import FAILURES, STOPPED_EARLY, UNFINISHED, Ranking, Row
from evalckpt.analysis.verdict import first_few
from evalckpt.text import briefs


def _has_mark(rows: list[Row], mark: str) -> bool:
    return any(mark in cell.marks for row in rows for cell in row.cells.values())


def _claim(ranking: Ranking, ranked: list[Row], names: list[str]) -> str:
    """Say what the tests show of the rows that have a mean. `names` describes each such row."""
    top, best = names[0], [name for name, row in zip(names, ranked, strict=True) if row.is_best]
    if len(ranked) == 1:
        return f"{top} has no rival to be compared with."
    if not best:
        return f"There is no winner: {top} is first, but no test shows that it is the best."
    if best[1:]:
        is_tested = all(row.p_value is not None for row in ranked[1:] if row.is_best)
        how = "are statistically tied" if is_tested else "cannot be told apart"
        return f"There is no clear winner: {first_few(best)} {how}."
    if _has_mark(ranked, UNFINISHED):
        return f"{top} leads so far, ahead of {first_few(names[1:])}."
    among = " of the rows that have a mean" if len(ranked) < len(ranking.lines) else ""
    if ranking.is_sequential:
        return f"{top} is the best{among}, by the sequential test."
    return f"{top} is the best{among}, and its lead over {names[1]} is beyond chance."


def winner_sentence(ranking: Ranking, is_share: bool) -> str:
    """Say who has the best mean and how sure that is, followed by any caveats."""
    ranked = [row for row in ranking.lines if row.mean is not None]
    if not ranked:
        return "There is no overall winner, since no row has a mean."
    labels = briefs([row.label for row in ranking.lines])
    names = [
        f"{label} ({figure(row.mean, is_share)})"
        for label, row in zip(labels, ranked, strict=False)
    ]
    sentences = [_claim(ranking, ranked, names)]
    if ranking.lower_is_better:
        sentences.append("Lower is better.")
    if unranked := labels[len(ranked) :]:
        sentences.append(f"{first_few(unranked)} {'have' if unranked[1:] else 'has'} no mean.")
    if _has_mark(ranking.lines, UNFINISHED):
        sentences.append("Some runs are unfinished, so this may change.")
    if _has_mark(ranked, STOPPED_EARLY):
        sentences.append("Some runs stopped early, so their means are rough.")
    if _has_mark(ranked, FAILURES):
        sentences.append("Some examples failed, and are left out.")
    return " ".join(sentences)
