"""Decides whether a step that an earlier format has saved may be inherited.

The fingerprint of such a step covers nothing inside libraries' objects. It is enough for as long as
what is inside them is the same as when it was first recorded.
"""

from collections.abc import Iterator

from evalckpt.dependencies.fingerprints import INSIDE, matches
from evalckpt.records.schema import Header
from evalckpt.store.read.headers import headers_of
from evalckpt.store.read.rules import Rules

FIRST_FORMAT_WITH_CONTENTS = 3


def earlier_sources(rules: Rules, name: str) -> set[str]:
    """Return the identities, or the ids of a scorer, whose earlier fingerprints are enough."""

    def source_of(header: Header) -> str:
        return header.scorers.get(name, "") if name else header.identity

    def contents_of(header: Header) -> list[str]:
        parts = (header.scorer_parts.get(name) if name else header.task) or {}
        return [part for key, part in parts.items() if key.startswith(INSIDE)]

    def records_for(source: str) -> Iterator[list[str]]:
        yield from (contents_of(header) for header in headers if source_of(header) == source)
        yield from map(contents_of, headers)

    headers, now = headers_of(rules.index), contents_of(rules.header)
    # Keys are not compared, since an edit that renames a model may also replace it.
    return {
        source
        for source in {source_of(h) for h in headers if h.format < FIRST_FORMAT_WITH_CONTENTS}
        if all(
            any(matches(first, part) for part in now)
            for first in next(filter(None, records_for(source)), ())
        )
    }
