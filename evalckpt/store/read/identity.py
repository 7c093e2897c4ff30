"""Whether a run's saved outputs and scores still answer the settings that a writer brings."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal, get_args

from evalckpt.compat import v1_settings
from evalckpt.errors import BadInput
from evalckpt.inspection.makeup import SETTINGS, VERSION, Makeup, changed_parts, portable
from evalckpt.inspection.project import Project
from evalckpt.records.encoding import Encoder, digest, digest_tree
from evalckpt.records.schema import (
    FINGERPRINTS,
    FORMAT,
    IDENTITY_DIGITS,
    FileRecord,
    Header,
)
from evalckpt.records.secrets import environment_secrets
from evalckpt.store.read.files import FileChecker
from evalckpt.store.read.headers import (
    UNKNOWN,
    headers_of,
    listed,
    task_changes,
)
from evalckpt.store.read.index import Index
from evalckpt.store.read.mismatch import check_same_model, mismatch
from evalckpt.store.read.rules import stamp_of
from evalckpt.text import brief, keyword

OnChange = Literal["refuse", "update", "keep", "restart"]


@dataclass
class Settings:
    """What a writer declares. `None` leaves the run's earlier value as it is."""

    project: Project
    config: Any
    task: Makeup  # A loop of the user's own has no parts, unless it gives a version.
    scorers: dict[str, tuple[Makeup, Any]] | None = None  # each with its config
    repeats: int | None = None
    custom: Any = None
    launch: Any = None
    on_change: OnChange = "refuse"
    declared: dict[str, Any] = field(default_factory=dict)  # the settings of a task of ours
    lower_is_better: list[str] = field(default_factory=list)
    imported: str = ""  # the tool whose results are being brought in

    def __post_init__(self) -> None:
        if self.on_change not in get_args(OnChange):
            raise BadInput(
                'on_change must be "refuse", "update", "keep" or "restart", not '
                f"{self.on_change!r:.60}."
            )
        self.secrets = environment_secrets()
        self.secrets += self.task.secrets
        for makeup, its_config in (self.scorers or {}).values():
            makeup.parts["config"] = config_hash(its_config, self.secrets)
            self.secrets += makeup.secrets
        config = {} if self.config is None else self.config
        self.given_config_hash = config_hash(config, self.secrets)
        self.legacy = v1_settings.Version1Settings(self.task, config)
        if self.declared and isinstance(config, Mapping):
            config = {**self.declared, **config}  # so that people see them too
        self.config_hash = config_hash(config, self.secrets)
        stored = Encoder(secrets=self.secrets)
        self.config = stored.encode(config, "config")
        self.custom = stored.encode(self.custom, "custom")
        self.launch = stored.encode(self.launch, "the command's settings")


def config_hash(config: Any, secrets: list[str]) -> str:
    return digest_tree(Encoder(canonical=True, secrets=secrets).encode(config, "config"))


def ground_of(config: str, makeup: Makeup, watched: Mapping[str, str]) -> str:
    """What stands for all that cannot be seen. No step is replayed across a change of it."""
    return digest([config, makeup.parts.get(VERSION), dict(watched)])[:IDENTITY_DIGITS]


def _joined(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Parts that are the same, with all that either side knows of them."""
    joined = dict(old)
    for key, part in new.items():
        halves = zip_longest(part.split("/"), old.get(key, "").split("/"), fillvalue="")
        joined[key] = "/".join(a or b for a, b in halves)
    return joined


def _new_name(facts: list[Any], taken: Container[str]) -> str:
    """Shards that start together find the same one."""
    while (name := digest(facts)[:IDENTITY_DIGITS]) in taken:
        facts = [name]
    return name


def _newest_first(headers: list[Header], name_of: Any) -> Iterable[Header]:
    """Of the headers with one name only the last counts, as it knows the most."""
    found: dict[str, Header] = {}
    for header in reversed(headers):
        if name := name_of(header):
            found.setdefault(name, header)
    return found.values()


@dataclass
class Reconciliation:
    """Works out the header to write under, or raises `ConfigMismatch`."""

    index: Index
    settings: Settings
    files: FileChecker
    notes: list[str] = field(default_factory=list)
    warning: str = ""
    inherited: list[FileRecord] = field(default_factory=list)  # files of new identities and scorers

    def __post_init__(self) -> None:
        settings, task = self.settings, self.settings.task
        self._headers = headers = headers_of(self.index)
        self.scorer_grounds: dict[str, str] = {}
        last = headers[-1] if headers else None
        self.header = header = Header(
            0, FORMAT, FINGERPRINTS, "", settings.config_hash, settings.config
        )
        header.task, header.labels, header.switches = task.parts or None, task.labels, task.switches
        header.watched, header.repeats = (
            self.files.watched(task.watch, task.ignore),
            settings.repeats,
        )
        header.libraries = dict(task.libraries)
        header.ground = ground_of(settings.given_config_hash, task, header.watched)
        header.imported = settings.imported
        if settings.given_config_hash != settings.config_hash:
            header.given_config_hash = settings.given_config_hash
        candidates = _newest_first(headers, lambda old: not old.imported and old.identity)
        earlier = next(filter(self._is_same, candidates), None)
        with_work = self.index.identities_with_work()
        if earlier:
            self._continue(earlier, not with_work.isdisjoint([earlier.identity, *earlier.accepts]))
        else:
            self._begin(last)
        is_adopting = self._adopt(earlier, last, with_work)
        if last and last.identity != header.identity and with_work and not is_adopting:
            if settings.on_change == "keep":
                kept = [*header.accepts, last.identity, *last.accepts]
                header.accepts = [i for i in dict.fromkeys(kept) if i != header.identity]
            elif settings.on_change == "refuse" and with_work.isdisjoint(
                [header.identity, *header.accepts]
            ):
                raise mismatch(
                    self.index, last, header, self._changes(last), bool(settings.declared)
                )
        if settings.on_change == "update":
            others = _newest_first(headers, lambda old: old.identity)
            header.replays = [old.identity for old in others if old.identity != header.identity]
        elif earlier and settings.on_change != "restart":
            header.replays = earlier.replays  # An update that was cut short goes on.
        before = earlier or last
        if settings.scorers is None and before:
            header.scorers, header.scorer_parts = before.scorers, before.scorer_parts
        for name, (makeup, config) in (settings.scorers or {}).items():
            self._add_scorer(name, makeup, config, before)
        named = {*(settings.scorers or ())}
        kept = before.lower_is_better if before else []
        kept = [name for name in kept if named.isdisjoint([name, name.rpartition(".")[0]])]
        header.lower_is_better = sorted({*kept, *settings.lower_is_better})
        if before:
            self._note_libraries(before)
        header.custom = last.custom if last and settings.custom is None else settings.custom
        header.launch = settings.launch or header.launch
        # Whether the log says something else, so that the header must be written.
        self.is_new = last is None or _essence(last) != _essence(header)

    def _adopt(self, earlier: Header | None, last: Header | None, with_work: set[str]) -> bool:
        """Returns whether this is the first task to go on from what another tool has made."""
        header, on_change = self.header, self.settings.on_change
        is_first = False
        if earlier:
            header.adopts = earlier.adopts
        elif last and on_change != "restart":
            is_first = bool(last.imported or (last.adopts and last.identity not in with_work))
            if is_first or on_change == "keep":
                header.adopts = [last.identity] if last.imported else last.adopts
        for old in self._headers:
            if old.identity in header.adopts and type(old.config) is type(header.config) is dict:
                if is_first and on_change != "keep":
                    check_same_model(self.index.storage.label, old, header)
                header.config = old.config | header.config  # so that tables still place the run
        return is_first

    # The task

    def _changes(self, old: Header) -> dict[str, str]:
        task = self.settings.task
        if old.fingerprints < FINGERPRINTS and old.task and task.parts:
            changes = self.settings.legacy.task_changes(old, self.header)
        else:
            changes = task_changes(old, self.header)
        return changes | self.files.changes(old.identity, task.ignore) if task.parts else changes

    def _is_same(self, old: Header) -> bool:
        settings = self.settings
        if old.config_hash == UNKNOWN:  # The header is lost, but its identity is a hash of it.
            facts = self._facts(), settings.legacy.identity_facts()
            has_same_files = not self.files.changes(old.identity, settings.task.ignore)
            return has_same_files and old.identity in [_new_name(fact, ()) for fact in facts]
        if old.config_hash not in (settings.config_hash, settings.legacy.config_hash):
            return False
        return not self._changes(old)

    def _facts(self) -> list[Any]:
        header = self.header
        return [header.config_hash, header.task and portable(header.task), *header.watched.items()]

    def _inherit(self, owner: str, ignore: list[str]) -> list[FileRecord]:
        """A call that is not made reads no file, so those of what went before are taken over."""
        self.files.changes(owner, ignore)
        names = sorted(self.index.user_files.files_of(owner).keys() & self.files.seen.keys())
        return [self.files.seen[name] for name in names]

    def _own(self, owner: str, records: list[FileRecord]) -> None:
        self.inherited += [
            FileRecord(0, r.path, r.hash, r.other, r.signature, owner, raw=r.raw) for r in records
        ]

    def _begin(self, last: Header | None) -> None:
        header, task, records = self.header, self.settings.task, []
        if (
            last
            and task.follows_files
            and (self.settings.on_change == "keep" or not task_changes(last, header))
        ):
            records = self._inherit(last.identity, task.ignore)
        facts = self._facts() + [[record.path, record.hash] for record in records]
        header.identity = _new_name(facts, {old.identity for old in self._headers})
        self._own(header.identity, records)

    def _continue(self, earlier: Header, has_work: bool) -> None:
        header, label = self.header, self.index.storage.label
        header.identity, header.accepts, header.variant = (
            earlier.identity,
            earlier.accepts,
            earlier.variant,
        )
        header.watched = earlier.watched | header.watched
        if header.task is None:
            header.task, header.labels, header.switches = (
                earlier.task,
                earlier.labels,
                earlier.switches,
            )
            header.fingerprints, header.launch = earlier.fingerprints, earlier.launch
        elif earlier.task is None:
            if has_work and earlier.config_hash != UNKNOWN:
                self.notes.append(
                    f"The saved outputs in {label} were made by other code, a loop of your own, so "
                    f"they could not be checked against this task. "
                    f"{keyword('rerun', 'True')} makes them again."
                )
        elif earlier.fingerprints < FINGERPRINTS:
            header.variant = self.settings.legacy.variant()
            if has_work:
                self.warning = self.settings.legacy.warning(earlier, label)
        else:
            header.task, header.labels = (
                _joined(earlier.task, header.task),
                earlier.labels | header.labels,
            )
            if has_work and (switched := changed_parts(earlier.switches, header.switches)):
                names = brief(", ".join(switched), 200)
                self.notes.append(
                    f"Taken for harmless, and so passed over: a new value of {names}."
                )

    # Scorers and libraries

    def _scorer_changes(
        self, old: Header, name: str, makeup: Makeup, config: Any
    ) -> dict[str, str]:
        if name in old.scorer_parts:
            keys = changed_parts(old.scorer_parts[name], makeup.parts)
            changes = {makeup.labels.get(key, key): "changed" for key in keys}
            return changes | self.files.changes(old.scorers[name], makeup.ignore)
        return v1_settings.scorer_changes(old.scorers[name], makeup, config)

    def _add_scorer(self, name: str, makeup: Makeup, config: Any, before: Header | None) -> None:
        header = self.header
        watched = self.files.watched(makeup.watch, makeup.ignore)
        makeup.parts |= watched
        self.scorer_grounds[name] = ground_of(makeup.parts["config"], makeup, watched) + name
        header.libraries |= makeup.libraries
        candidates = list(_newest_first(self._headers, lambda old: old.scorers.get(name)))
        for old in candidates:
            if not self._scorer_changes(old, name, makeup, config):
                header.scorers[name] = old.scorers[name]
                header.scorer_parts[name] = _joined(old.scorer_parts.get(name, {}), makeup.parts)
                return
        records = []
        if before and name in before.scorers:
            why = ", ".join(listed(self._scorer_changes(before, name, makeup, config)))
            if SETTINGS in makeup.parts and not makeup.codes:
                why = "its settings, or evalckpt's rules for it. That costs no call"
            self.notes.append(f"The scorer {name!r} has changed, and scores again: {why}.")
            if not changed_parts(before.scorer_parts.get(name, {}), makeup.parts):
                records = self._inherit(before.scorers[name], makeup.ignore)
        facts = [name, portable(makeup.parts), *([record.path, record.hash] for record in records)]
        header.scorers[name] = _new_name(facts, {old.scorers[name] for old in candidates})
        header.scorer_parts[name] = makeup.parts
        self._own(header.scorers[name], records)

    def _note_libraries(self, before: Header) -> None:
        for name in changed_parts(before.libraries, self.header.libraries):
            versions = f"{before.libraries[name]} to {self.header.libraries[name]}"
            self.notes.append(f"{name} has gone from {versions}. Saved results are kept.")
        self.header.libraries = before.libraries | self.header.libraries


def _essence(h: Header) -> tuple[object, ...]:
    known = set(h.task or ()), h.watched, {n: set(parts) for n, parts in h.scorer_parts.items()}
    settings = h.config_hash, h.scorers, h.repeats, h.custom, h.launch, h.libraries
    return stamp_of(h), h.fingerprints, h.accepts, h.replays, h.lower_is_better, known, settings
