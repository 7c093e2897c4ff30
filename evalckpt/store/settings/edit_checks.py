"""Decides whether a task or a scorer has changed although its fingerprints match.

A fingerprint does not cover the inside of a library's object. If something has been edited since
an identity or a scorer was last used, the runner checks the code against the record.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from evalckpt.dependencies.fingerprints import OBSERVED, Dependencies, changed_dependencies
from evalckpt.records.schema import Header
from evalckpt.store.index.file_table import FileChecker
from evalckpt.store.index.index import Index
from evalckpt.store.read.replays import observed_version
from evalckpt.store.read.rules import Rules
from evalckpt.text import brief, keyword, task_or_scorer

_MOST_CHECKED = 3  # earlier identities or scorers, in one start


class Finding(NamedTuple):
    """What a check against the record has found."""

    differences: Sequence[str] = ()  # lines for the user; empty unless the code has changed
    has_new_requests: bool = False  # whether any of those is in a request
    examples: int = 0  # how many were checked
    doubt: str = ""  # why the check could not tell
    hash: str = ""  # of the differing parts, as the code makes them now


class Checker(Protocol):
    def check(self, rules: Rules, files: FileChecker, name: str, is_needed: bool) -> Finding:
        """Run the task, whose `name` is empty, or a scorer on a few results that `rules` has.

        A check that is not needed only explains a change that the fingerprints have shown.
        """


class EditChecks:
    """The checks of one start. They update `header`, which is that of the new writer."""

    def __init__(
        self,
        index: Index,
        headers: list[Header],
        header: Header,
        files: FileChecker,
        checker: Checker | None,
        note: Callable[[str], None],
    ) -> None:
        self._index, self._headers, self._header = index, headers, header
        self._files = files
        self._checker = checker
        self._note = note

    def check(self, old: Header, name: str, is_needed: bool = True) -> Finding:
        """Check against an identity's own results or, if it has none, those that it has kept."""
        finding = self._against(replace(old, accepts=[]), name, is_needed)
        if finding.examples or not old.accepts:
            return finding
        finding = self._against(old, name, is_needed)
        is_accepted = not name and finding.hash == old.kept_difference
        return Finding(examples=finding.examples, doubt=finding.doubt) if is_accepted else finding

    def _against(self, header: Header, name: str, is_needed: bool) -> Finding:
        if self._checker is None:
            return Finding()
        return self._checker.check(Rules(self._index, header), self._files, name, is_needed)

    def note_kept_difference(self) -> None:
        """Store how the task differs from the kept outputs, so that a further edit stands out."""
        if "" in self._header.vouches:
            self._header.kept_difference = self._against(self._header, "", True).hash

    def choose(
        self, name: str, code: Dependencies, candidates: list[Header]
    ) -> tuple[Header | None, Finding]:
        """Return the candidate that matches the code, or None and how the first one differs."""
        if code.is_opaque:
            self._header.vouches.append(name)
        if not (candidates and code.is_opaque):
            return next(iter(candidates), None), Finding()
        for old in candidates:
            if self._is_unedited(old, name):
                return old, Finding()
        for old in candidates[:_MOST_CHECKED]:
            if not (finding := self.check(old, name)).differences:
                self._say_what_is_unchecked(old, name, code, finding)
                return old, finding
        return None, self.check(candidates[0], name)

    def _known_surroundings(self, old: Header, name: str) -> list[dict[str, str]]:
        """Return the surroundings of the starts that accepted this identity or scorer."""

        def id_of(header: Header) -> str | None:
            return header.scorers.get(name) if name else header.identity

        same = [h for h in self._headers if id_of(h) == id_of(old) and name in h.vouches]
        return [header.surroundings for header in reversed(same)]

    def _is_unedited(self, old: Header, name: str) -> bool:
        """Whether the surroundings equal an earlier start's. If so, drop those that it lacked.

        A run of an earlier release has no surroundings, and counts as unedited.
        """
        known, now = self._known_surroundings(old, name), self._header.surroundings
        same = next((one for one in known if not changed_dependencies(one, now)), None)
        if same:  # A file that has appeared since is probably one that the script has written.
            self._header.surroundings = {name: now[name] for name in now if name in same}
        return bool(same or not known)

    def _say_what_is_unchecked(
        self, old: Header, name: str, code: Dependencies, finding: Finding
    ) -> None:
        who = f"the {task_or_scorer(name)}"
        if finding.examples and not finding.doubt:
            return
        if not (finding.doubt or code.opaque_objects):
            return
        before = self._known_surroundings(old, name)[0]
        edited = brief(", ".join(changed_dependencies(before, self._header.surroundings)), 200)
        message = (
            f"There is an edit to {edited}, and evalckpt cannot tell whether {who} has changed: "
        )
        objects = brief(", ".join(code.opaque_objects), 300)
        reasons = [finding.doubt, objects and f"it cannot see into {objects}"]
        config = "its Scorer's config" if name else keyword("config").rstrip("=")
        again = keyword("rescore" if name else "rerun", "True")
        self._note(
            f"{message}{'; '.join(filter(None, reasons))}. Saved results are kept, and this is "
            f"said only once. If it has changed, pass {again}. To have such a change noticed, put "
            f"the settings in {config}."
        )

    def set_observed_version(
        self, name: str, parts: dict[str, str], before: Header | None, finding: Finding
    ) -> None:
        """Raise the `OBSERVED` number if the check found a change, and otherwise carry it over."""
        if finding.differences:
            used = [observed_version(header, name) for header in self._headers]
            parts[OBSERVED] = str(1 + max(int(one) if one.isdigit() else 0 for one in used))
        elif before and (version := observed_version(before, name)):
            parts[OBSERVED] = version
