"""Finds the credentials inside examples, which are neither hashed nor stored.

The rule is narrower than the one for a config. In a dataset, a field such as `password` or `token`
is often the data itself, and taking it for a credential would hide an edit.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from evalckpt.records.secrets import HIDDEN, snake_case, texts_in

# Any text under one of these names is a credential.
_CERTAIN = re.compile(
    r"(.*_)?(api_?keys?|(api|client)_secret|secret_access_key|access_key_id|subscription_key"
    r"|(access|api|auth|bearer|hf|hub|refresh|session)_token)"
)
# Text under one of these names is a credential only if it looks like one.
_POSSIBLE = re.compile(r"(.*_)?(token|authorization|credentials?|(access|secret)_key)")
_KEY = re.compile(
    r"(sk-|hf_|gsk_|xai-|AKIA|AIza|ghp_)[\w.~+/=-]{6,}"
    r"|(Bearer|Basic) (?![A-Za-z][a-z]*\.?$)[\w.~+/=-]{8,}"  # but not "Basic training"
)
_ANY_TEXT = re.compile(r".+", re.DOTALL)
# The endings of the names above. Checking these first rules out most names quickly.
_LAST_LETTERS = frozenset({"key", "eys", "ret", "_id", "yid", "ken", "ion", "als", "ial"})
_MOST_ORDINARY_NAMES = 10_000

# Names that are known not to be a credential's. Most dicts have no others, which is quick to test.
_ordinary_names: set[Any] = set()


@lru_cache(1024)
def _pattern_for(name: str) -> re.Pattern[str] | None:
    words = snake_case(name)
    return _ANY_TEXT if _CERTAIN.fullmatch(words) else _KEY if _POSSIBLE.fullmatch(words) else None


def _may_name_credential(name: Any) -> bool:
    if isinstance(name, str) and name[-3:].lower() in _LAST_LETTERS and _pattern_for(name):
        return True
    if type(name) is str and len(name) < 100 and len(_ordinary_names) < _MOST_ORDINARY_NAMES:
        _ordinary_names.add(name)
    return False


def is_credential(name: Any, value: Any) -> bool:
    """Whether a field of an example holds a credential, or a list of credentials."""
    if not (_may_name_credential(name) and (pattern := _pattern_for(name))):
        return False
    texts = value if type(value) in (list, tuple) and value else [value]
    return all(isinstance(text, str) and pattern.fullmatch(text) for text in texts)


class ExampleCredentials:
    """Hides examples' credentials, and adds each to `secrets` to keep it out of messages."""

    def __init__(self, secrets: list[str] | None = None) -> None:
        self.secrets = [] if secrets is None else secrets
        self.found: set[str] = set()
        self.names: set[str] = set()  # of the fields that held them

    def note(self, value: Any) -> None:
        texts = texts_in(value)
        if not self.found.issuperset(texts):
            self.secrets += set(texts) - self.found
            self.found.update(texts)

    def hide(self, fields: Any) -> Any:
        """Return a dict with `HIDDEN` for each credential. If it has none, return it as it is."""
        if _ordinary_names.issuperset(fields):
            return fields
        names = [n for n in fields if n not in _ordinary_names and is_credential(n, fields[n])]
        for name in names:
            self.names.add(name)
            self.note(fields[name])
        return type(fields)({**fields, **dict.fromkeys(names, HIDDEN)}) if names else fields

    def hide_in_all(self, rows: list[Any], names: Iterable[str]) -> list[Any]:
        """Apply `hide` to many dicts, whose keys are all among `names`."""
        return list(map(self.hide, rows)) if any(map(_may_name_credential, names)) else rows
