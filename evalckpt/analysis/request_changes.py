"""Says how two runs' requests differ for the same examples, such as in the lines of a prompt."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from evalckpt.records.request_differences import Parts, describe, differing
from evalckpt.records.schema import Key, ResultEntry
from evalckpt.store.read.requests import Request, requests_of
from evalckpt.store.read.view import View
from evalckpt.text import brief, count, task_or_scorer

Rows = tuple[View, list[ResultEntry]]
Pair = tuple[ResultEntry, ResultEntry]

_MOST_EXAMPLES, _MOST_PARTS = 200, 6
_INSTRUCTIONS = ("system message", "developer message")


def _pairs(a: Rows, b: Rows) -> list[Pair]:
    """Return one pair of results for each example that both runs tried with the same input."""
    theirs = {(entry.key, entry.repeat): entry for entry in b[1] if entry.position}
    pairs: dict[Key, Pair] = {}
    for entry in a[1]:
        other = theirs.get((entry.key, entry.repeat)) if entry.position else None
        if other and (entry.hash == other.hash or a[0].whole(entry) == b[0].whole(other)):
            pairs.setdefault(entry.key, (entry, other))
    return list(pairs.values())


def _comparable(a: Request, b: Request) -> tuple[Parts, Parts]:
    """Return the parts that both requests have recorded. Earlier releases stored only some."""
    has_models, has_settings = a.parts["model"] and b.parts["model"], a.is_whole and b.is_whole
    old, new = (
        {
            name: text
            for name, text in request.parts.items()
            if " message" in name or (has_models if name == "model" else has_settings)
        }
        for request in (a, b)
    )
    return old, new


def _edits(old: list[Request], new: list[Request]) -> dict[str, tuple[Parts, Parts]]:
    """Return each part that differs in one example's requests, with the first pair that shows it.

    Once a reply has differed, later requests may quote it. Only their instructions and settings
    are compared.
    """
    unmatched, others, has_diverged = [], list(new), False
    for request in old:
        if identical := next((other for other in others if other.parts == request.parts), None):
            others.remove(identical)
            has_diverged |= identical.reply != request.reply
        else:
            unmatched.append((request, has_diverged))
    found: dict[str, tuple[Parts, Parts]] = {}
    is_downstream = False
    for (first, follows_other_reply), second in zip(unmatched, others, strict=False):
        is_downstream |= follows_other_reply
        sides = _comparable(first, second)
        for name in differing(*sides):
            if not is_downstream or " message" not in name or name.startswith(_INSTRUCTIONS):
                found.setdefault(name, sides)
        is_downstream |= first.reply != second.reply
    return found


def _sample(pairs: list[Pair]) -> list[Pair]:
    size = min(len(pairs), _MOST_EXAMPLES)
    return [pairs[n * len(pairs) // size] for n in range(size)]


def _lines(
    a: View, b: View, pairs: list[Pair], scorer: str, config_changes: Sequence[str]
) -> Iterator[str]:
    # By part: how many examples give each description, and the first such example.
    described: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    keys: dict[tuple[str, ...], Key] = {}
    sample, differ = _sample(pairs), 0
    for first, second in sample:
        edits = _edits(requests_of(a, first, scorer), requests_of(b, second, scorer))
        differ += bool(edits)
        for name, sides in edits.items():
            lines = tuple(describe(*sides, [name]))
            described[name][lines] += 1
            keys.setdefault(lines, first.key)
    names = [
        name for name in described if not any(k.startswith(f"{name}: ") for k in config_changes)
    ]
    if not names:
        return
    examples = count(len(sample), "sampled example" if len(sample) < len(pairs) else "example")
    yield f"The requests of the {task_or_scorer(scorer)} differ for {differ:,} of {examples}:"
    for name in names[:_MOST_PARTS]:
        ((lines, size),) = described[name].most_common(1)
        yield from (f"  {line}" for line in lines)
        if size < differ:
            more = f" and {size - 1:,} more" if size > 1 else ""
            yield f"    (for key {brief(repr(keys[lines]), 30)}{more})"
    if len(names) > _MOST_PARTS:
        yield f"  and {count(len(names) - _MOST_PARTS, 'more part')}"


def _has_same_output(a: View, b: View, pair: Pair) -> bool:
    first, second = (view.rules.read(e.position) for view, e in zip((a, b), pair, strict=True))
    return getattr(first, "output", 0) == getattr(second, "output", 1)


def request_changes(a: Rows, b: Rows, scorers: Sequence[str], config: Sequence[str]) -> list[str]:
    """Describe the edits to the requests of the task and of these scorers.

    A setting that the lines of `config` already show is left out.
    """
    pairs, views = _pairs(a, b), (a[0], b[0])
    lines = list(_lines(*views, pairs, "", config))
    if scorers:
        # A judge's request quotes the output, so equal outputs show the edit most clearly.
        same = [pair for pair in _sample(pairs) if _has_same_output(*views, pair)]
        if same and len(same) == len(_sample(pairs)):
            same = pairs
        for name in scorers:
            lines += _lines(*views, same or pairs, name, ())
    return lines
