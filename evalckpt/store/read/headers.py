"""Reads a run's headers, and describes how the settings in two headers differ."""

from typing import Any

from msgspec.structs import replace

from evalckpt.compat import v1_settings
from evalckpt.dependencies.fingerprints import (
    OBSERVED,
    ROOTS,
    SETTINGS,
    changed_dependencies,
    changed_parts,
    matches,
)
from evalckpt.records.decoding import decode
from evalckpt.records.encoding import TAG, digest_tree
from evalckpt.records.schema import FINGERPRINTS, FORMAT, Header
from evalckpt.records.secrets import without_url_password
from evalckpt.store.index.index import Index
from evalckpt.text import brief

UNKNOWN = ""  # the config hash of a run whose headers are all lost
OBSERVED_LABEL = "what it sends or returns"
_ABSENT = object()
_MOST_NAMES = 12


def headers_of(index: Index) -> list[Header]:
    """Return every writer's headers, oldest first."""
    headers = index.control_records(Header)
    for writer in sorted(index.totals.stamps.keys() - dict(headers).keys()):
        for stamp in index.totals.stamps[writer]:
            # Both copies of this writer's header are lost, but its results name their identity.
            identity, _, variant = stamp.partition(".")
            same_identity = [header for _, header in headers if header.identity == identity]
            blank = Header(0, FORMAT, FINGERPRINTS, identity, UNKNOWN)
            headers.append(
                (writer, replace(same_identity[-1] if same_identity else blank, variant=variant))
            )
    return [header for _, header in sorted(headers, key=lambda pair: pair[0])]


def current_header(index: Index) -> Header:
    headers = headers_of(index)
    return headers[-1] if headers else Header(0, FORMAT, FINGERPRINTS, "", UNKNOWN)


def config_changes(old: Any, new: Any, path: str = "") -> list[str]:
    """Compare two stored configs, and return lines such as `temperature: 0.0 -> 0.7`."""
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
    a, b = (
        "(not set)" if tree is _ABSENT else without_url_password(repr(decode(tree)))
        for tree in (old, new)
    )
    # For two long prompts, show the place where they begin to differ.
    common = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    start = min(len(a), len(b)) if common is None else common
    if start > 50:
        a, b = f"...{a[start - 30 :]}", f"...{b[start - 30 :]}"
    return [f"{brief(path) or 'config'}: {brief(a)} -> {brief(b)}"]


def task_changes(old: Header, new: Header) -> dict[str, str]:
    """Return what has happened to each of the task's dependencies that differs, by its label.

    A user's own loop has no task, so only its watched files are compared.
    """
    changes = dict.fromkeys(changed_dependencies(old.watched, new.watched), "changed")
    if old.task is None or new.task is None:
        return changes
    if min(old.fingerprints, new.fingerprints) < FINGERPRINTS:
        return v1_settings.changes_between(old, new, changes)
    labels = new.labels | {OBSERVED: OBSERVED_LABEL}
    return {labels.get(key, key): "changed" for key in changed_parts(old.task, new.task)} | changes


def describe_changes(changes: dict[str, str]) -> list[str]:
    """Return a line for each change, starting with the function's own code. A long list is cut."""
    names = sorted(changes, key=lambda name: name not in ROOTS)
    more = [f"and {len(names) - _MOST_NAMES} more"] if len(names) > _MOST_NAMES else []
    return [f"{brief(name, 200)} ({changes[name]})" for name in names[:_MOST_NAMES]] + more


def differences(old: Header, new: Header, changes: dict[str, str] | None = None) -> list[str]:
    """Return lines that say how the config and the task differ between two headers.

    A caller that also knows of changed files passes the task's `changes`.
    """
    if UNKNOWN in (old.config_hash, new.config_hash):
        if old.identity == new.identity:
            return []
        return ["(the record of the earlier settings is damaged)"]
    lines = config_changes(old.config, new.config) if old.config_hash != new.config_hash else []
    changes = task_changes(old, new) if changes is None else changes
    if lines:
        changes.pop(SETTINGS, None)  # A `Chat`'s settings are already among the config's lines.
    return lines + [f"task: {line}" for line in describe_changes(changes)]


def is_same_scorer(a: Header, b: Header, name: str) -> bool:
    if name in a.scorer_parts and name in b.scorer_parts:
        return not changed_parts(a.scorer_parts[name], b.scorer_parts[name])
    return matches(a.scorers[name], b.scorers[name])
