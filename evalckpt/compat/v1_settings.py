"""Compares today's task, config and scorers with a header that has fingerprints of version 1.

A run is compared in this way only once. The next header that it gets has today's fingerprints.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from evalckpt.compat.v1_inspector import Fingerprints, fingerprints_of
from evalckpt.compat.v1_values import digest_without_secrets
from evalckpt.dependencies.fingerprints import (
    Declared,
    Dependencies,
    changed_dependencies,
    matches,
    portable,
)
from evalckpt.records.encoding import digest
from evalckpt.records.schema import Header
from evalckpt.text import keyword


class Version1Settings:
    """A task and a config as version 1 saw them. Nothing is hashed until it is needed."""

    def __init__(self, task: Dependencies, config: Any) -> None:
        self._task = task
        self._config = config

    @cached_property
    def _fingerprints(self) -> Fingerprints:
        return fingerprints_of(self._task)

    @cached_property
    def config_hash(self) -> str:
        config, function = self._config, self._task.function
        if isinstance(function, Declared) and isinstance(config, Mapping):
            declared = function.settings()
            config = {**declared, **config} if declared else config
        return digest_without_secrets(config)

    def identity_facts(self) -> list[Any]:
        """Return what version 1 hashed to get the identity of these settings."""
        return [self.config_hash, portable(self._fingerprints.parts) or None]

    def task_changes(self, old: Header, new: Header) -> dict[str, str]:
        """Say how the task, whose header is `new`, differs from the task in an old header."""
        changes = _changes(old.task or {}, self._fingerprints.parts)
        return changes | dict.fromkeys(changed_dependencies(old.watched, new.watched), "changed")

    def variant(self) -> str:
        """Return the hash of the task's integers, flags and URLs, which its records carry."""
        switches = self._fingerprints.switches
        return digest(switches)[:8] if switches else ""

    def warning(self, old: Header, label: str) -> str:
        """Return a warning if a value that version 1 ignored has changed, and otherwise ""."""
        switched = changed_dependencies(old.switches, self._fingerprints.switches)
        if not switched:
            return ""
        return (
            f"{label}: the task reads {', '.join(switched)}, which changed. The release "
            "that made the saved outputs took an integer, flag or URL for harmless, so "
            f"they are kept. If they depend on it, pass {keyword('rerun', 'True')} once."
        )


def scorer_changes(old_id: str, scorer: Dependencies, config: Any) -> dict[str, str]:
    """Say whether a scorer differs from an old one, whose id is its only fingerprint."""
    fingerprints = fingerprints_of(scorer)
    if config is not None:
        fingerprints.parts["config"] = digest_without_secrets(config)
    return {} if matches(old_id, fingerprints.combined()) else {"code or settings": "changed"}


def changes_between(old: Header, new: Header, watched: dict[str, str]) -> dict[str, str]:
    """Compare the tasks of two stored headers, of which at least one has version 1.

    `watched` has the changes to their watched files.
    """
    if old.fingerprints == new.fingerprints:
        return _changes(old.task or {}, new.task or {}) | watched
    if old.identity == new.identity or old.task == new.task:
        return watched
    return {"fingerprints": "made by different releases, so they cannot be compared"}


def _changes(old: dict[str, str], new: dict[str, str]) -> dict[str, str]:
    """Compare two sets of fingerprints, whose keys are readable names."""
    changes = {name: "no longer used" for name in old if name not in new}
    for name, fingerprint in new.items():
        if name not in old:
            changes[name] = "new"
        elif not matches(old[name], fingerprint):
            changes[name] = "changed"
    return changes
