"""Decides whether a run's saved outputs and scores still hold for a new writer's settings."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, get_args

from msgspec.structs import replace

from evalckpt.compat import v1_settings
from evalckpt.dependencies.fingerprints import (
    NEWLY_COUNTED,
    SETTINGS,
    VERSION,
    Dependencies,
    changed_dependencies,
    matches,
    portable,
)
from evalckpt.dependencies.project import Project
from evalckpt.dependencies.surroundings import surroundings
from evalckpt.errors import BadInput
from evalckpt.records.encoding import Encoder, digest, digest_tree
from evalckpt.records.schema import FINGERPRINTS, FORMAT, IDENTITY_DIGITS, FileRecord, Header
from evalckpt.records.secrets import environment_secrets
from evalckpt.store.index.file_table import FileChecker
from evalckpt.store.index.index import Index
from evalckpt.store.read.headers import (
    OBSERVED_LABEL,
    UNKNOWN,
    describe_changes,
    headers_of,
    task_changes,
)
from evalckpt.store.read.rules import stamp_of
from evalckpt.store.settings.earlier_steps import FIRST_FORMAT_WITH_CONTENTS, newly_counted_changes
from evalckpt.store.settings.edit_checks import Checker, EditChecks, Finding
from evalckpt.store.settings.mismatch import check_same_model, mismatch
from evalckpt.text import brief, keyword

OnChange = Literal["refuse", "update", "keep", "restart"]


@dataclass
class Settings:
    """The settings that a writer opens a run with.

    Where `scorers` or `custom` is None, the run keeps its earlier value. `config`, `custom` and
    `launch` are converted to their stored form, without credentials.
    """

    project: Project
    config: Any
    task: Dependencies  # A user's own loop has no dependencies, unless it gives a version.
    scorers: dict[str, tuple[Dependencies, Any]] | None = None  # each scorer with its config
    repeats: int | None = None
    custom: Any = None
    launch: Any = None
    on_change: OnChange = "refuse"
    declared: dict[str, Any] = field(default_factory=dict)  # the task's settings, if it is a `Chat`
    lower_is_better: list[str] = field(default_factory=list)
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)  # as in `Header`
    baselines: dict[str, str] = field(default_factory=dict)
    judges: dict[str, str] = field(default_factory=dict)
    imported: str = ""  # the tool whose results are being imported
    checker: Checker | None = None  # runs the code against the record

    def __post_init__(self) -> None:
        if self.on_change not in get_args(OnChange):
            raise BadInput(
                'on_change must be "refuse", "update", "keep" or "restart", not '
                f"{self.on_change!r:.60}."
            )
        self.secrets = environment_secrets()
        self.secrets += self.task.secrets
        for scorer, scorer_config in (self.scorers or {}).values():
            scorer.parts["config"] = config_hash(scorer_config, self.secrets)
            self.secrets += scorer.secrets
        config = {} if self.config is None else self.config
        self.given_config_hash = config_hash(config, self.secrets)
        code = [self.task, *(scorer for scorer, _ in (self.scorers or {}).values())]
        is_opaque = any(one.is_opaque for one in code)
        self.surroundings = surroundings(self.project) if is_opaque else {}
        self.legacy = v1_settings.Version1Settings(self.task, config)
        if self.declared and isinstance(config, Mapping):
            config = {**self.declared, **config}  # Tables then show a `Chat`'s model and prompt.
        self.config_hash = config_hash(config, self.secrets)
        stored = Encoder(secrets=self.secrets)
        self.config = stored.encode(config, "config")
        self.custom = stored.encode(self.custom, "custom")
        self.launch = stored.encode(self.launch, "the command's settings")


def config_hash(config: Any, secrets: list[str]) -> str:
    """Hash a config without its credentials, and add those credentials to `secrets`."""
    return digest_tree(Encoder(canonical=True, secrets=secrets).encode(config, "config"))


def cache_salt(config: str, dependencies: Dependencies, watched: Mapping[str, str]) -> str:
    """Hash the config, the version and the watched files, which stand for unseen dependencies.

    No step is replayed across a change of this hash.
    """
    return digest([config, dependencies.parts.get(VERSION), dict(watched)])[:IDENTITY_DIGITS]


def _join_fingerprints(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Combine two matching sets of fingerprints, keeping every hash that either set has."""
    joined = dict(old)
    for key, fingerprint in new.items():
        pairs = zip_longest(fingerprint.split("/"), old.get(key, "").split("/"), fillvalue="")
        joined[key] = "/".join(a or b for a, b in pairs)
    return joined


def _same_for_earlier_release(
    old: Header, parts: Mapping[str, str], code: Dependencies
) -> dict[str, str]:
    """Return replacements for the parts that differ only because an earlier release stored them.

    That release followed code by other rules. It could also skip a value, and so reach another
    value by a different path.
    """
    if old.format >= FIRST_FORMAT_WITH_CONTENTS:
        return {}
    if any(key.startswith(NEWLY_COUNTED) for key in code.parts):
        # That release may have missed a loaded module's values, so the source is compared instead.
        parts = {key: part.removesuffix("/loaded") for key, part in parts.items()}
    changed = [key for key in changed_dependencies(parts, code.parts) if key in parts]
    earlier = code.earlier_parts() if changed else {}
    return {
        key: code.parts[key] if matches(parts[key], earlier.get(key, "")) else parts[key]
        for key in changed
    }


def _new_id(facts: list[Any], taken: Container[str]) -> str:
    """Derive an unused id from the facts, so that shards which start together get the same id."""
    while (name := digest(facts)[:IDENTITY_DIGITS]) in taken:
        facts = [name]
    return name


def _latest_of_each(headers: list[Header], id_of: Callable[[Header], str | None]) -> list[Header]:
    """Return each id's latest header, which has the most fingerprints. The newest comes first."""
    found: dict[str, Header] = {}
    for header in reversed(headers):
        if name := id_of(header):
            found.setdefault(name, header)
    return list(found.values())


def _comparable(h: Header) -> tuple[object, ...]:
    """Return the members of a header whose change is worth writing a new header for."""
    known = set(h.task or ()), h.watched, {n: set(parts) for n, parts in h.scorer_parts.items()}
    settings: tuple[object, ...] = (
        h.config_hash,
        h.scorers,
        h.repeats,
        h.custom,
        h.launch,
        h.libraries,
    )
    settings += h.surroundings, h.vouches
    return stamp_of(h), h.fingerprints, h.accepts, h.replays, h.lower_is_better, known, settings


class Reconciliation:
    """Works out the header that a writer writes under, or raises `ConfigMismatch`.

    Throughout, `last` is the run's latest header, and `match` is the latest header that has the
    writer's own config and task. Either is None if the run has no such header.
    """

    def __init__(self, index: Index, settings: Settings, files: FileChecker) -> None:
        self._index = index
        self._settings = settings
        self._files = files
        self._headers = headers_of(index)
        self._with_work = index.identities_with_work()
        self.notes: list[str] = []
        self.warning = ""
        self.inherited: list[FileRecord] = []  # the files that new identities and scorers take over
        self.scorer_salts: dict[str, str] = {}  # each scorer's cache salt, by its name

        self.header = self._new_header()
        last = self._headers[-1] if self._headers else None
        self._edit_checks = EditChecks(
            index, self._headers, self.header, files, settings.checker, self.notes.append
        )
        match, self._finding = self._edit_checks.choose("", settings.task, self._matches())
        if match:
            self._continue_identity(match)
        else:
            self._start_identity(last)
        if not self._adopt_imports(match, last):
            self._keep_or_refuse(last)
        self._choose_replays(match)
        self._set_scorers(match or last)
        self._note_library_changes(match or last)
        if last and settings.custom is None:
            self.header.custom = last.custom
        # Whether the log says something else, so that the header must be written.
        self.is_new = last is None or _comparable(last) != _comparable(self.header)

    def _new_header(self) -> Header:
        """Return a header with all that does not depend on what the run already has."""
        settings, task = self._settings, self._settings.task
        header = Header(0, FORMAT, FINGERPRINTS, "", settings.config_hash, settings.config)
        header.task = dict(task.parts) or None
        header.labels, header.switches = task.labels, task.switches
        header.surroundings = settings.surroundings
        header.watched = self._files.watched(task.watch, task.ignore)
        header.libraries = dict(task.libraries)
        header.cache_salt = cache_salt(settings.given_config_hash, task, header.watched)
        header.repeats, header.imported = settings.repeats, settings.imported
        header.custom, header.launch = settings.custom, settings.launch or None
        if settings.given_config_hash != settings.config_hash:
            header.given_config_hash = settings.given_config_hash
        return header

    # The identity

    def _matches(self) -> list[Header]:
        """Return the identities whose fingerprints match, the latest first."""
        candidates = _latest_of_each(self._headers, lambda h: None if h.imported else h.identity)
        return list(filter(self._has_same_settings, candidates))

    def _has_same_settings(self, old: Header) -> bool:
        settings = self._settings
        if old.config_hash == UNKNOWN:  # The header is lost, but its identity is a hash of it.
            facts = self._identity_facts(), settings.legacy.identity_facts()
            has_same_files = not self._files.changes(old.identity, settings.task.ignore)
            return has_same_files and old.identity in [_new_id(some, ()) for some in facts]
        if old.config_hash not in (settings.config_hash, settings.legacy.config_hash):
            return False
        return not self._task_changes(old)

    def _task_changes(self, old: Header) -> dict[str, str]:
        task = self._settings.task
        if old.fingerprints < FINGERPRINTS and old.task and task.parts:
            changes = self._settings.legacy.task_changes(old, self.header)
        else:
            changes = self._fingerprint_changes(old)
        if task.parts:
            changes |= self._files.changes(old.identity, task.ignore)
        return changes

    def _fingerprint_changes(self, old: Header) -> dict[str, str]:
        changes = task_changes(old, self.header)
        if old.task and self.header.task and old.fingerprints == FINGERPRINTS:
            same = _same_for_earlier_release(old, old.task, self._settings.task)
            changes = task_changes(replace(old, task=old.task | same), self.header)
            changes |= dict.fromkeys(newly_counted_changes(old, self.header), "changed")
        return {label: how for label, how in changes.items() if label != OBSERVED_LABEL}

    def _identity_facts(self) -> list[Any]:
        header = self.header
        return [header.config_hash, header.task and portable(header.task), *header.watched.items()]

    def _start_identity(self, last: Header | None) -> None:
        header, task, files = self.header, self._settings.task, []
        if last and header.task:
            is_comparable = task.follows_files and last.cache_salt == header.cache_salt
            if is_comparable and not self._finding.differences:
                self._finding = self._explain(last, "")
            self._edit_checks.set_observed_version("", header.task, last, self._finding)
        if last and task.follows_files:
            is_kept = self._settings.on_change == "keep"
            if is_kept or not self._fingerprint_changes(last):
                files = self._current_files(last.identity, task.ignore)
        facts = self._identity_facts() + [[file.path, file.hash] for file in files]
        header.identity = _new_id(facts, {old.identity for old in self._headers})
        self._inherit_files(header.identity, files)

    def _explain(self, old: Header, name: str) -> Finding:
        """Find out whether a change that the fingerprints show has also changed any request."""
        if self._settings.on_change == "restart" and not name:
            return Finding()
        finding = self._edit_checks.check(old, name, is_needed=False)
        return finding if finding.has_new_requests else finding._replace(differences=())

    def _continue_identity(self, match: Header) -> None:
        header, label = self.header, self._index.storage.label
        has_work = self._has_work(match)
        header.identity, header.variant = match.identity, match.variant
        header.accepts, header.kept_difference = match.accepts, match.kept_difference
        header.watched = match.watched | header.watched
        if header.task is None:  # A user's own loop leaves the recorded task as it is.
            header.task, header.labels, header.switches = match.task, match.labels, match.switches
            header.fingerprints, header.launch = match.fingerprints, header.launch or match.launch
        elif match.task is None:
            if has_work and match.config_hash != UNKNOWN:
                self.notes.append(
                    f"The saved outputs in {label} were made by other code, a loop of your own, so "
                    f"they could not be checked against this task. "
                    f"{keyword('rerun', 'True')} makes them again."
                )
        elif match.fingerprints < FINGERPRINTS:
            header.variant = self._settings.legacy.variant()
            if has_work:
                self.warning = self._settings.legacy.warning(match, label)
        else:
            header.task = _join_fingerprints(match.task, header.task)
            header.labels = match.labels | header.labels
            if has_work and (switched := changed_dependencies(match.switches, header.switches)):
                names = brief(", ".join(switched), 200)
                self.notes.append(
                    f"The saved outputs are kept, since a new value of {names} looks harmless."
                )

    def _has_work(self, header: Header) -> bool:
        return not self._with_work.isdisjoint([header.identity, *header.accepts])

    # The work of other identities

    def _adopt_imports(self, match: Header | None, last: Header | None) -> bool:
        """Set which imported identities the header adopts.

        Returns whether this is the first task to continue from the imported results.
        """
        header, on_change = self.header, self._settings.on_change
        is_first = False
        if match:
            header.adopts = match.adopts
        elif last and on_change != "restart":
            is_first = bool(last.imported or (last.adopts and last.identity not in self._with_work))
            if is_first or on_change == "keep":
                header.adopts = [last.identity] if last.imported else last.adopts
        for old in self._headers:
            if old.identity in header.adopts and type(old.config) is type(header.config) is dict:
                if is_first and on_change != "keep":
                    check_same_model(self._index.storage.label, old, header)
                header.config = old.config | header.config  # Tables need the model and the task.
        return is_first

    def _keep_or_refuse(self, last: Header | None) -> None:
        """If the settings have changed, accept the earlier outputs or raise, as was asked."""
        header, settings = self.header, self._settings
        if last is None or last.identity == header.identity or not self._with_work:
            return
        if settings.on_change == "keep":
            kept = dict.fromkeys([*header.accepts, last.identity, *last.accepts])
            header.accepts = [identity for identity in kept if identity != header.identity]
            self._edit_checks.note_kept_difference()
        elif settings.on_change == "refuse" and not self._has_work(header):
            changes = self._task_changes(last)
            is_a_chat = bool(settings.declared)
            incidental = settings.task.incidental
            raise mismatch(self._index, last, header, changes, is_a_chat, self._finding, incidental)

    def _choose_replays(self, match: Header | None) -> None:
        """Set the identities from which steps and scores may be inherited."""
        header, on_change = self.header, self._settings.on_change
        if on_change == "update":
            others = _latest_of_each(self._headers, lambda old: old.identity)
            header.replays = [old.identity for old in others if old.identity != header.identity]
            header.is_update = bool(self._with_work)
        elif match and on_change != "restart":
            header.replays = match.replays  # An interrupted update continues.
            header.is_update = match.is_update

    # Files

    def _current_files(self, owner: str, ignore: list[str]) -> list[FileRecord]:
        """Return the present state of the files that an identity or a scorer has read."""
        self._files.changes(owner, ignore)  # This fills `seen`.
        names = self._index.user_files.files_of(owner).keys() & self._files.seen.keys()
        return [self._files.seen[name] for name in sorted(names)]

    def _inherit_files(self, owner: str, files: list[FileRecord]) -> None:
        """Make a new owner depend on these files. It may reuse work, and never open them."""
        self.inherited += [
            FileRecord(0, f.path, f.hash, f.other, f.signature, owner, raw=f.raw) for f in files
        ]

    # Scorers and libraries

    def _set_scorers(self, before: Header | None) -> None:
        header, settings = self.header, self._settings
        header.scales, header.baselines = settings.scales, settings.baselines
        header.judges = settings.judges
        if settings.scorers is None and before:
            header.scales, header.baselines = before.scales, before.baselines
            header.judges = before.judges
            header.scorers, header.scorer_parts = before.scorers, before.scorer_parts
        given = settings.scorers or {}
        for name, (scorer, config) in given.items():
            self._add_scorer(name, scorer, config, before)
        # A score keeps its direction unless its scorer is given again.
        kept = [
            score
            for score in (before.lower_is_better if before else [])
            if score not in given and score.rpartition(".")[0] not in given
        ]
        header.lower_is_better = sorted({*kept, *settings.lower_is_better})

    def _add_scorer(
        self, name: str, scorer: Dependencies, config: Any, before: Header | None
    ) -> None:
        """Give a scorer the id that it has had before, or a new id if it has changed."""
        header = self.header
        watched = self._files.watched(scorer.watch, scorer.ignore)
        scorer.parts |= watched
        self.scorer_salts[name] = cache_salt(scorer.parts["config"], scorer, watched) + name
        header.libraries |= scorer.libraries
        candidates = _latest_of_each(self._headers, lambda old: old.scorers.get(name))
        same = [old for old in candidates if not self._scorer_changes(old, name, scorer, config)]
        match, finding = self._edit_checks.choose(name, scorer, same)
        if match:
            header.scorers[name] = match.scorers[name]
            known = match.scorer_parts.get(name, {})
            header.scorer_parts[name] = _join_fingerprints(known, scorer.parts)
            return
        files, parts = [], dict(scorer.parts)
        if before and name in before.scorers:
            why = ", ".join(describe_changes(self._scorer_changes(before, name, scorer, config)))
            if SETTINGS in scorer.parts and not scorer.codes and scorer.follows_files:
                why = "its rubric, settings or baseline. Only requests that differ are paid for"
            elif SETTINGS in scorer.parts and not scorer.codes:
                why = "its settings, or evalckpt's rules for it. That costs no call"
            elif scorer.follows_files and not finding.differences:
                finding = self._explain(before, name)
            lines = "".join(f"\n  {line}" for line in finding.differences)
            why = f" {why}." if why else ""
            self.notes.append(f"The scorer {name!r} has changed, and scores again:{why}{lines}")
            if not changed_dependencies(before.scorer_parts.get(name, {}), scorer.parts):
                files = self._current_files(before.scorers[name], scorer.ignore)
        self._edit_checks.set_observed_version(name, parts, before, finding)
        facts = [name, portable(parts), *([file.path, file.hash] for file in files)]
        header.scorers[name] = _new_id(facts, {old.scorers[name] for old in candidates})
        header.scorer_parts[name] = parts
        self._inherit_files(header.scorers[name], files)

    def _scorer_changes(
        self, old: Header, name: str, scorer: Dependencies, config: Any
    ) -> dict[str, str]:
        if name not in old.scorer_parts:
            return v1_settings.scorer_changes(old.scorers[name], scorer, config)
        parts = old.scorer_parts[name]
        parts = parts | _same_for_earlier_release(old, parts, scorer)
        keys = changed_dependencies(parts, scorer.parts)
        changes = {scorer.labels.get(key, key): "changed" for key in keys}
        return changes | self._files.changes(old.scorers[name], scorer.ignore)

    def _note_library_changes(self, before: Header | None) -> None:
        if before is None:
            return
        for name in changed_dependencies(before.libraries, self.header.libraries):
            versions = f"{before.libraries[name]} to {self.header.libraries[name]}"
            self.notes.append(f"{name} has gone from {versions}. Saved results are kept.")
        self.header.libraries = before.libraries | self.header.libraries
