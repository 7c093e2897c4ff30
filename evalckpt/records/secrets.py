"""Recognises credentials by their names and types, and keeps their values out of messages."""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

HIDDEN = "**********"
_NAMES = frozenset({"authorization", "credentials", "token"})
_ENDINGS = (
    "api_key",
    "apikey",
    "access_key",
    "access_key_id",
    "private_key",
    "secret_key",
    "password",
    "secret",
    "access_token",
    "api_token",
    "auth_token",
    "bearer_token",
    "hf_token",
    "session_token",
)
_LAST_WORDS = tuple(f"_{ending}" for ending in _ENDINGS)
URL_PASSWORD = re.compile(r"(?<=://)([^\s/:@]*):([^\s/]+)@")
# The parameters by which a URL grants access, as S3, Google Cloud and Azure sign one.
_SIGNATURE = re.compile(
    r"""(https?://[^\s"'\\?]{1,2000}\?)[^\s"'\\]*?\b"""
    r"""(signature|sig|credential|token|access_token|key|api_key|apikey)=[^\s"'\\]*""",
    re.IGNORECASE,
)
# Unlike `URL_PASSWORD`, this cannot match across the end of a JSON string.
_PLAIN_PASSWORD = re.compile(r"(?<=://)([\w.%+~-]*):[\w.%+~!$*=-]+@")
_MAY_HOLD_SECRET = re.compile(
    r'://|(key|key_id|token|secret|password|authorization|credentials|headers)":', re.IGNORECASE
)
_SHORTEST = 4  # Hiding "x" everywhere would only garble the message.


@lru_cache(4096)
def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().strip("_")


def is_secret_name(name: object) -> bool:
    if not isinstance(name, str):
        return False
    words = snake_case(name)
    return words in _NAMES or f"_{words}".endswith(_LAST_WORDS)


def is_secret_value(value: object) -> bool:
    """Whether the value wraps a credential, as pydantic's `SecretStr` does."""
    return any("get_secret_value" in vars(base) for base in type(value).__mro__)


def environment_secrets() -> list[str]:
    """Return the credentials in the environment, leaving out short placeholders."""
    return [value for name, value in os.environ.items() if is_secret_name(name) and len(value) > 7]


def texts_in(value: object, depth: int = 4) -> list[str]:
    """Return the strings in a credential, in each form in which a message might show them."""
    if is_secret_value(value):
        value = value.get_secret_value()  # type: ignore[attr-defined]
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return [value, repr(value)[1:-1], value.removeprefix("Bearer ")]
    if isinstance(value, dict):
        value = list(value.values())
    if depth and isinstance(value, list | tuple):
        return [text for item in value for text in texts_in(item, depth - 1)]
    return []


def scrub(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return text


def without_signatures(text: str) -> str:
    """Hide the query of each signed URL, and URLs' passwords. If there is none, return `text`."""
    if "://" not in text:
        return text
    hidden = _SIGNATURE.sub(rf"\1{HIDDEN}", _PLAIN_PASSWORD.sub(rf"\1:{HIDDEN}@", text))
    return text if hidden == text else hidden


def without_credentials(settings: dict[str, Any], text: str) -> dict[str, Any]:
    """Return a request's settings, whose JSON is `text`, without keys, headers and signed URLs."""
    if not _MAY_HOLD_SECRET.search(text):
        return settings

    def hide(members: dict[str, Any]) -> dict[str, Any]:
        is_secret = (is_secret_name(name) or name.endswith("headers") for name in members)
        pairs = zip(members.items(), is_secret, strict=True)
        return {name: HIDDEN if hides else value for (name, value), hides in pairs}

    hidden: dict[str, Any] = json.loads(without_signatures(text), object_hook=hide)
    return hidden


def without_url_password(text: str) -> str:
    return URL_PASSWORD.sub(rf"\1:{HIDDEN}@", text)
