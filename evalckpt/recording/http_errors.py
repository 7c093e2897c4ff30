"""Interprets an endpoint's HTTP error: whether to retry, when, and what to tell the user."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from evalckpt.calls.errors import Advised
from evalckpt.records.secrets import scrub

_LONGEST_WAIT_SECONDS = 900
_NO_CREDIT = re.compile(
    "insufficient_quota|credit.balance|spend_limit|usage_limit_exceeded|billing_(hard_limit|not_active)"
)
_BAD_KEY = re.compile("invalid_api_key|API key not valid|account_deactivated")
_BROKEN_ENDING = re.compile("error|abort|cancel|interrupt|insufficient_system_resource")
# For an error inside a successful response: the status that its type or code stands for.
_STATUS_BY_NAME = {
    re.compile("rate_limit|throttling"): 429,
    re.compile("invalid_|validation|context_length|content_(filter|policy)"): 400,
}
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class EndpointError(Advised):
    """A request to the endpoint failed."""


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds to wait, if the headers say."""
    from email.utils import parsedate_to_datetime

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return max(0.0, float(headers.get(name, "")) * unit)
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(headers.get("retry-after", ""))
        return max(0.0, moment.timestamp() - time.time())
    return None


def _reset_after(headers: Mapping[str, str]) -> float | None:
    """The seconds until an exhausted limit resets, from OpenAI's headers such as `6m0s`."""
    resets = [
        re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h)", headers.get(f"x-ratelimit-reset-{name}", ""))
        for name in ("requests", "tokens")
        if headers.get(f"x-ratelimit-remaining-{name}") == "0"
    ]
    seconds = [sum(float(n) * _UNITS[unit] for n, unit in parts) for parts in resets if parts]
    return min(max(seconds), 60.0) if seconds else None  # Quota refills before the reset.


def _advice_on(status: int, text: str, key_name: str) -> str | None:
    """What the user should do, if every other request would get the same error."""
    try:
        detail = json.loads(text)
        detail = detail.get("error", detail)
        names = f"{detail.get('code')} {detail.get('type')} {detail.get('message')}"
    except (ValueError, AttributeError):
        names = ""
    if status == 402 or (status < 500 and _NO_CREDIT.search(names)):
        return "Check the account's credit."
    if status == 401 or (status < 500 and _BAD_KEY.search(names)):
        return f"Check {key_name}."
    if status == 404 or (status < 500 and "model_not_found" in names):
        return "Check the model's name, and the base URL, which usually ends in /v1."
    is_unsupported = status == 400 and re.match("unsupported_(parameter|value)", names)
    return "The model does not take one of the settings." if is_unsupported else None


def error_from_reply(
    status: int, text: str, headers: Mapping[str, str], key_name: str
) -> EndpointError:
    """Turn an HTTP error reply into an exception that says whether and when to retry."""
    message, after = f"HTTP {status}: {text[:1000]}", _retry_after(headers)
    is_transient = (
        status in (408, 409, 429) or status >= 500 or (status == 402 and after is not None)
    )
    is_transient = {"true": True, "false": False}.get(
        headers.get("x-should-retry", ""), is_transient
    )
    if after is None and status == 429:
        after = _reset_after(headers)
    advice = _advice_on(status, text, key_name)
    if advice and not (is_transient and status != 429):
        error = EndpointError(f"{advice} {message}", fatal=True)
    else:
        retry = is_transient and (after or 0) <= _LONGEST_WAIT_SECONDS
        error = EndpointError(message, retry=retry, after=after)
    error.status = status
    return error


def error_in(
    reply: dict[str, Any], key_name: str = "the key", secrets: Iterable[str] = ()
) -> EndpointError | None:
    """Return the error in a reply or an event, where a server reports one after it has sent 200."""
    choices = reply.get("choices")
    first = choices[0] if type(choices) is list and choices else None
    holders = [one for one in (reply, first, reply.get("response"), reply.get("x_groq")) if one]
    error = next((one["error"] for one in holders if type(one) is dict and one.get("error")), None)
    if not (error := error or (reply.get("type") == "error" and reply)):
        return None
    code, kind = (error.get("code"), error.get("type")) if type(error) is dict else (None, None)
    named = (status for name, status in _STATUS_BY_NAME.items() if name.search(f"{code} {kind}"))
    status = code if type(code) is int and 400 <= code < 600 else next(named, 502)
    return error_from_reply(status, scrub(json.dumps({"error": error}), secrets), {}, key_name)


def is_broken_ending(finish_reason: Any) -> bool:
    """Whether the server, and not the model or a limit, has ended a reply."""
    return bool(_BROKEN_ENDING.search(str(finish_reason).lower()))
