"""A run's settings, and whether its saved outputs still answer them."""

import os
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from msgspec.structs import replace

from evalckpt.errors import BadInput, ConfigMismatch
from evalckpt.records import code
from evalckpt.records.decoding import decode
from evalckpt.records.encoding import TAG, Encoder, digest, digest_tree
from evalckpt.records.inspection import SETTINGS, Makeup
from evalckpt.records.schema import FINGERPRINTS, FORMAT, IDENTITY_DIGITS, Header, OutputHead
from evalckpt.records.secrets import is_secret_name
from evalckpt.store.read.index import Index
from evalckpt.store.read.rules import Rules, stamp_of
from evalckpt.text import brief, count, keyword

OnChange = Literal["refuse", "keep", "restart"]
_UNKNOWN = ""  # the config hash of a run whose headers are all lost
_ABSENT = object()


@dataclass
class Settings:
    """What a writer declares. `None` leaves the run's earlier value as it is."""

    config: Any = None
    task: Makeup | None = None
    scorers: dict[str, str] | None = None
    repeats: int | None = None
    custom: Any = None
    launch: Any = None
    on_change: OnChange = "refuse"
    secrets: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.on_change not in get_args(OnChange):
            raise BadInput(
                f'on_change must be "refuse", "keep" or "restart", not {self.on_change!r:.60}.'
            )
        self.secrets += self.task.secrets if self.task else []
        self.secrets += [v for name, v in os.environ.items() if is_secret_name(name) and v[7:]]
        config = {} if self.config is None else self.config
        self.config_hash = config_hash(config, self.secrets)
        stored = Encoder(secrets=self.secrets)
        self.config = stored.encode(config, "config")
        self.custom = stored.encode(self.custom, "custom")
        self.launch = stored.encode(self.launch, "the command's settings")


def config_hash(config: Any, secrets: list[str]) -> str:
    return digest_tree(Encoder(canonical=True, secrets=secrets).encode(config, "config"))


class Reconciled(NamedTuple):
    header: Header
    is_new: bool  # whether the log says something else, so that the header must be written
    switched: list[str]  # the integers, flags and URLs that changed under saved outputs


def headers_of(index: Index) -> list[Header]:
    """Every writer's headers, oldest first."""
    headers = index.steering(Header)
    for writer in sorted(index.stamps.keys() - dict(headers).keys()):
        for stamp in index.stamps[writer]:
            # Both copies are lost, but each result says what it answers.
            identity, _, variant = stamp.partition(".")
            like = [header for _, header in headers if header.identity == identity]
            blank = Header(0, FORMAT, FINGERPRINTS, identity, _UNKNOWN)
            headers.append((writer, replace(like[-1] if like else blank, variant=variant)))
    return [header for _, header in sorted(headers, key=lambda pair: pair[0])]


def current_header(index: Index) -> Header:
    headers = headers_of(index)
    return headers[-1] if headers else Header(0, FORMAT, FINGERPRINTS, "", _UNKNOWN)


def task_changes(old: dict[str, str] | None, new: dict[str, str] | None) -> dict[str, str]:
    if old is None or new is None:  # A loop of the user's own has no task to inspect.
        return {}
    changes = {name: "no longer used" for name in old if name not in new}
    for name, fingerprint in new.items():
        if name not in old:
            changes[name] = "new"
        elif not code.matches(old[name], fingerprint):
            changes[name] = "changed"
    return changes


def is_same(a: Header, b: Header) -> bool:
    return a.identity == b.identity or (
        a.config_hash == b.config_hash and not task_changes(a.task, b.task)
    )


def _declared(settings: Settings) -> Header:
    task, switches = (settings.task.parts, settings.task.switches) if settings.task else (None, {})
    portable = task and {name: part.split("/")[0] or part for name, part in task.items()}
    return Header(
        order=0,
        format=FORMAT,
        fingerprints=FINGERPRINTS,
        identity=digest([settings.config_hash, portable])[:IDENTITY_DIGITS],
        config_hash=settings.config_hash,
        config=settings.config,
        task=task,
        variant=digest(switches)[:8] if switches else "",
        switches=switches,
        repeats=settings.repeats,
    )


def _scorers(declared: dict[str, str], headers: list[Header]) -> dict[str, str]:
    """Keep the spelling of a fingerprint that the run's scores already carry."""
    return {
        name: next(
            (h.scorers[name] for h in headers if code.matches(h.scorers.get(name, ""), new)), new
        )
        for name, new in declared.items()
    }


def reconcile(index: Index, settings: Settings) -> Reconciled:
    """The header to write under, or `ConfigMismatch`."""
    headers = headers_of(index)
    last = headers[-1] if headers else None
    header = _declared(settings)
    earlier = next((h for h in reversed(headers) if is_same(h, header)), None)
    if earlier:
        header.identity, header.accepts = earlier.identity, earlier.accepts
        if header.task is None:
            header.task, header.switches = earlier.task, earlier.switches
            header.variant, header.launch = earlier.variant, earlier.launch
    with_work = {stamp[:IDENTITY_DIGITS] for stamps in index.stamps.values() for stamp in stamps}
    has_work = not with_work.isdisjoint([header.identity, *header.accepts])
    if last and last.identity != header.identity and with_work:
        if settings.on_change == "keep":
            kept = [*header.accepts, last.identity, *last.accepts]
            header.accepts = [i for i in dict.fromkeys(kept) if i != header.identity]
        elif settings.on_change == "refuse" and not has_work:
            raise _mismatch(index, last, header)

    before = earlier or last
    if settings.scorers is not None:
        header.scorers = _scorers(settings.scorers, headers)
    elif before:
        header.scorers = before.scorers
    header.custom = last.custom if last and settings.custom is None else settings.custom
    header.launch = settings.launch or header.launch
    switched = []
    if earlier and has_work and earlier.config_hash != _UNKNOWN:
        switched = [n for n, h in header.switches.items() if earlier.switches.get(n, h) != h]
    return Reconciled(header, last is None or _essence(last) != _essence(header), switched)


def _essence(h: Header) -> tuple[object, ...]:
    has_task = h.task is not None
    return stamp_of(h), h.config_hash, has_task, h.accepts, h.scorers, h.repeats, h.custom, h.launch


def config_changes(old: Any, new: Any, path: str = "") -> list[str]:
    """Lines such as `temperature: 0.0 -> 0.7`, given two stored configs."""
    if all(type(tree) is dict and TAG not in tree for tree in (old, new)):
        return [
            line
            for name in {**old, **new}
            for line in config_changes(
                old.get(name, _ABSENT), new.get(name, _ABSENT), f"{path}.{name}" if path else name
            )
        ]
    if _ABSENT not in (old, new) and digest_tree(old) == digest_tree(new):
        return []
    a, b = ("(not set)" if tree is _ABSENT else repr(decode(tree)) for tree in (old, new))
    # Of two long prompts, show the place where they part.
    common = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    start = min(len(a), len(b)) if common is None else common
    if start > 50:
        a, b = f"...{a[start - 30 :]}", f"...{b[start - 30 :]}"
    return [f"{brief(path) or 'config'}: {brief(a)} -> {brief(b)}"]


def differences(old: Header, new: Header) -> list[str]:
    if _UNKNOWN in (old.config_hash, new.config_hash):
        return ["(the record of the earlier settings is damaged)"]
    lines = config_changes(old.config, new.config) if old.config_hash != new.config_hash else []
    changes = task_changes(old.task, new.task)
    if lines:
        changes.pop(SETTINGS, None)  # The config shows them, with their values.
    return lines + [f"task: {brief(name)} ({change})" for name, change in changes.items()]


def _mismatch(index: Index, old: Header, new: Header) -> ConfigMismatch:
    identities = Rules(index, old).identities
    saved = sum(
        any(type(h) is OutputHead and h.identity[:IDENTITY_DIGITS] in identities for h in chain)
        for chain in map(index.chain, index.heads)
    )
    lines = "".join(f"  {line}\n" for line in differences(old, new))
    what = f"{count(saved, 'saved output')} {'is' if saved == 1 else 'are'}"
    restart, keep = (keyword("on_change", f'"{way}"', way) for way in ("restart", "keep"))
    return ConfigMismatch(
        f"{index.storage.label} was made with different settings:\n{lines}"
        f"Its {what if saved else 'saved work is'} untouched. Use a new path, or pass\n"
        f"{restart} to start again or {keep} to reuse them."
    )
