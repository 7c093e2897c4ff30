"""What an endpoint's refusal means: whether to ask again, and when."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress

from evalckpt.runner.job.retry import Advised

_LONGEST_WAIT_SECONDS = 900
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class EndpointError(Advised):
    """The endpoint gave no answer."""

    status = 0  # of the HTTP reply, if one came


def _retry_after(headers: Mapping[str, str]) -> float | None:
    from email.utils import parsedate_to_datetime

    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _reset_after(headers: Mapping[str, str]) -> float | None:
    """OpenAI says when each limit will be whole again, as in `6m0s` or `12ms`."""
    resets = [
        re.findall(r"(\d+(?:\.\d+)?)(ms|s|m|h)", headers.get(f"x-ratelimit-reset-{name}", ""))
        for name in ("requests", "tokens")
        if headers.get(f"x-ratelimit-remaining-{name}") == "0"
    ]
    seconds = [sum(float(n) * _UNITS[unit] for n, unit in parts) for parts in resets if parts]
    return min(max(seconds), 60.0) if seconds else None  # Some of it comes back much sooner.


def refusal_of(
    status: int, code: object, text: str, headers: Mapping[str, str], key_name: str
) -> EndpointError:
    message, after = f"HTTP {status}: {text[:1000]}", _retry_after(headers)
    if after is None and status == 429:
        after = _reset_after(headers)
    hopeless = {
        401: f"Check {key_name}.",
        402: "Check the account's credit.",
        404: "Check the model's name, and the base URL, which usually ends in /v1.",
    }
    if advice := hopeless.get(402 if code == "insufficient_quota" else status):
        error = EndpointError(f"{advice} {message}", fatal=True)
    else:
        passing = status in (408, 409, 429) or status >= 500
        retry = passing and (after or 0) <= _LONGEST_WAIT_SECONDS
        error = EndpointError(message, retry=retry, after=after)
    error.status = status
    return error
