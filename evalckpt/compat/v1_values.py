"""Hashes of values as fingerprints of version 1 have them."""

from typing import Any

from evalckpt.records import encoding
from evalckpt.records.tags import Form

_UNKNOWN_TAGS = ("span", "url")  # Version 1 hashed a placeholder in place of such a value.


class _Encoder(encoding.Encoder):
    def _without_passwords(self, text: str, secrets: list[str]) -> str:
        return text  # A URL was hashed with its password.

    def _form_of(self, kind: type) -> Form | None:
        form = super()._form_of(kind)
        return None if form and form.tag in _UNKNOWN_TAGS else form

    def _fields_of(self, value: Any, family: str) -> Any:
        if family == "pydantic":  # The values of cached properties were hashed with the fields.
            return {**value.__dict__, **(value.__pydantic_extra__ or {})}
        return super()._fields_of(value, family)


def digest(value: Any) -> str:
    """Hash an example. A placeholder stands in for any member that cannot be stored."""
    if type(value) is str or encoding.is_flat(value):  # Both versions hash these alike.
        return encoding.digest(value, lenient=True)
    return encoding.digest_tree(_Encoder(canonical=True, lenient=True).encode(value, "the value"))


def digest_without_secrets(value: Any) -> str:
    """Hash a config, or a value that a task uses, leaving out its credentials."""
    encoder = _Encoder(canonical=True, lenient=True, secrets=[])
    return encoding.digest_tree(encoder.encode(value, "the value"))
