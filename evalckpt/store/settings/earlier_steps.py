"""Decides whether a step that an earlier format has saved may be inherited.

The fingerprint of such a step covers nothing inside libraries' objects, nor the values that were
then taken for operational and now count. So the step may be inherited only while both are the
same as when a later format first recorded them.
"""

from collections.abc import Iterator

from evalckpt.dependencies.fingerprints import INSIDE, NEWLY_COUNTED, changed_dependencies, matches
from evalckpt.records.schema import Header
from evalckpt.store.read.headers import headers_of
from evalckpt.store.read.rules import Rules

FIRST_FORMAT_WITH_CONTENTS = 3


def newly_counted_changes(old: Header, new: Header) -> list[str]:
    """Return the labels of changed numbers that count now, but were only noted in `old`."""
    if old.format >= FIRST_FORMAT_WITH_CONTENTS:
        return []
    switched = changed_dependencies(old.switches, new.switches)
    return [label for label in new.labels.values() if label.partition(" in ")[0] in switched]


def earlier_sources(rules: Rules, name: str) -> set[str]:
    """Return the identities whose steps of an earlier format may be inherited.

    `name` is "" for the task. For a scorer's name, that scorer's ids are returned instead.
    """

    def source_of(header: Header) -> str:
        return header.scorers.get(name, "") if name else header.identity

    def parts_of(header: Header) -> dict[str, str]:
        return (header.scorer_parts.get(name) if name else header.task) or {}

    def contents_of(header: Header) -> list[str]:
        return [part for key, part in parts_of(header).items() if key.startswith(INSIDE)]

    def counted_of(header: Header) -> list[str]:
        return [key for key in parts_of(header) if key.startswith(NEWLY_COUNTED)]

    def counts_the_same(old: Header) -> bool:
        later = [h for h in headers if h.format >= FIRST_FORMAT_WITH_CONTENTS and parts_of(h)]
        own = [header for header in later if source_of(header) == source_of(old)]
        is_same = counted_of([*own, *later, rules.header][0]) == counted_of(rules.header)
        return is_same and (bool(name) or not newly_counted_changes(old, rules.header))

    def records_for(source: str) -> Iterator[list[str]]:
        yield from (contents_of(header) for header in headers if source_of(header) == source)
        yield from map(contents_of, headers)

    headers, now = headers_of(rules.index), contents_of(rules.header)
    earlier = {source_of(h): h for h in headers if h.format < FIRST_FORMAT_WITH_CONTENTS}
    # Keys are not compared, since an edit that renames a model may also replace it.
    return {
        source
        for source, header in earlier.items()
        if counts_the_same(header)
        and all(
            any(matches(first, part) for part in now)
            for first in next(filter(None, records_for(source)), ())
        )
    }
