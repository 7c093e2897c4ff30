"""Interprets an endpoint's HTTP error: whether to retry, when, and what to tell the user."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from evalckpt.calls.errors import Advised
from evalckpt.recording.streams import json_objects
from evalckpt.records.secrets import scrub

_LONGEST_WAIT_SECONDS = 900
# Many providers give these faults the status 400, 403 or 429, so only their words tell them apart.
_NO_CREDIT = re.compile(
    r"insufficient.(quota|balance|credit|funds)|credit.balance|spend(ing)?.(limit|cap)"
    r"|usage_limit_exceeded|billing.(hard_limit|not_active|disabled)|enable billing|arrearage"
    r"|any credits|credits are depleted|(?<!token )budget.(has been )?exceeded"
    r"|exceeded_current_quota|key limit exceeded|api usage limits|quota \w*perday",
    re.IGNORECASE,
)
_BAD_KEY = re.compile(
    r"(invalid|incorrect|wrong|missing|valid).api.?key|api.?key.(is |was )?"
    r"(not valid|not found|invalid|expired|blocked|disabled|reported as leaked)"
    r"|account_deactivated|organization.(has been )?(disabled|restricted)|authentication_error"
    r"|missing (or invalid )?authorization header|unregistered callers|service_disabled"
    r"|consumer_suspended",
    re.IGNORECASE,
)
_BAD_MODEL = re.compile(
    r"model.(not.(found|exist|available|supported)|decommissioned|terms_required)"
    r"|(invalid|unknown).model(?!.(output|input|response))|not a valid model"
    r"|model:? (\S+ )?does not exist|unexpected model name|model (name|identifier) is invalid"
    r"|access to (this |the )?model",
    re.IGNORECASE,
)
_BAD_REGION = re.compile("location is not supported|unsupported_country", re.IGNORECASE)
_MESSAGE_START = 300  # Further on, a message may quote the prompt.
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


def _error_object(text: str) -> dict[str, Any]:
    """Return the error in a reply's body. Gemini puts it in a list, and xAI gives only a text."""
    body = next(iter(json_objects(text.encode("utf-8", "replace"))), {})
    error = body.get("error") or body.get("detail")
    if type(error) is str:
        return {"message": error} | body
    return error if type(error) is dict else body


def _members(error: dict[str, Any], name: str) -> list[dict[str, Any]]:
    found = error.get(name)
    return [one for one in found if type(one) is dict] if type(found) is list else []


def _retry_delay(error: dict[str, Any]) -> float | None:
    """The seconds to wait, which Google gives in the error and not in a header."""
    delays = (str(detail.get("retryDelay")) for detail in _members(error, "details"))
    return next((float(d[:-1]) for d in delays if re.fullmatch(r"\d+(\.\d+)?s", d)), None)


def _words_of(error: dict[str, Any]) -> str:
    """Return an error's code, type and message, and the reasons and quotas that Google names."""
    details, message = _members(error, "details"), error.get("message")
    words = [error.get("code"), error.get("type"), *(detail.get("reason") for detail in details)]
    words += [f"quota {one.get('quotaId')}" for d in details for one in _members(d, "violations")]
    return " ".join(map(str, [*words, message[:_MESSAGE_START] if type(message) is str else ""]))


def _advice_on(status: int, error: dict[str, Any], key_name: str) -> str | None:
    """What the user should do, if every other request would get the same error."""
    words = _words_of(error) if status < 500 else ""
    if status == 402 or _NO_CREDIT.search(words):
        return "Check the account's credit and quota."
    if status == 429:  # A rate limit's message may mention the key or the model.
        return f"Check {key_name}." if "account_deactivated" in words else None
    if status == 401 or _BAD_KEY.search(words):
        return f"Check {key_name}."
    if status == 404 or _BAD_MODEL.search(words):
        return "Check the model's name, and the base URL, which usually ends in /v1."
    if _BAD_REGION.search(words):
        return "The provider does not serve this region."
    is_unsupported = status == 400 and re.match("unsupported_(parameter|value)", words)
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
    detail = _error_object(text)
    if after is None and status == 429:
        after = _reset_after(headers) or _retry_delay(detail)
    advice = _advice_on(status, detail, key_name)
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
