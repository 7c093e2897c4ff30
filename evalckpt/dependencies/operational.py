"""Recognises operational values, which say who runs the work, where or how fast.

Outputs do not depend on such values, so fingerprints exclude them. Both the name and the value must
fit a rule: `PORT = 8000` and `DEVICE = "cuda:1"` are operational, but `DEVICE = "a phone"` and
`RANK_PROMPT` are not.
"""

import os
import re
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple

from evalckpt.records.secrets import is_secret_name

CREDENTIAL = "a credential"
UNKNOWN: Any = object()  # stands for the value when only the name is known

_URL = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s]*(\S*)", re.IGNORECASE)
_FILE_AT_URL = re.compile(r"[^?]*\.[a-z]\w{1,6}(\?.*)?", re.IGNORECASE)
_DEVICE = re.compile(r"(cuda|xpu|npu|mps)(:\d+)?|cpu")
_API_KEY = re.compile(r"(sk-|hf_|gsk_|xai-|AKIA|AIza|Bearer )[\w.~+/=-]{6,}")
_NUMBER = r"[\d., ]*|(?i:true|false|yes|no)"
_WORD = r"\S*"


class _Rule(NamedTuple):
    """One kind of operational value. `why` is how messages describe it."""

    why: str
    name: str  # a pattern for the last words of the name
    text: str  # a pattern for a string value; numbers, booleans and None always fit
    is_certain: bool = True  # whether the name alone is enough when the value is unknown


_RULES = [
    _Rule("an address", "(base|server|api|endpoint|proxy)_ur[li]s?|api_base|prox(y|ies)", _WORD),
    _Rule("an address", "region", r"[a-z]+(-[a-z]+)*-?\d", False),
    _Rule("an address", "hostname|ports?", r"[a-z0-9_.:-]*"),
    _Rule("an address", "hosts?|endpoints?|addr(ess)?|servers?|ip", r"[a-z0-9_.:/@\[\]-]*", False),
    _Rule(
        "a rank", "^rank|(local|global|node|process|worker|group)_(rank|id|index)", _NUMBER, False
    ),
    _Rule("a rank", "world_size|shards?|shard_(id|index|count)|nodes|pid", _NUMBER, False),
    _Rule(
        "a device",
        "devices?|device_(map|ids?)|gpus?|gpu_ids?",
        r"[\d, ]*|auto|[cg]pu|\w+:\d+|cuda|mps",
        False,
    ),
    _Rule(
        "concurrency", "workers|concurrency|concurrent(_[a-z]+)?|threads|procs?|processes", _NUMBER
    ),
    _Rule("concurrency", "jobs|parallel(ism)?|connections|(pool|batch|parallel)_size", _NUMBER),
    _Rule("concurrency", "rate_limit|rpm|tpm|qps|rps|(requests|tokens|calls)_per_[a-z]+", _NUMBER),
    _Rule("a time limit", "(timeout|time_limit|deadline)(_(s|ms|secs?|seconds|minutes))?", _NUMBER),
    _Rule("a time limit", "retries|retry_[a-z]+|backoff(_[a-z]+)?|poll(_[a-z]+)?", _NUMBER),
    _Rule("a time limit", "(delay|sleep|pause|wait|latency)(_(s|ms|secs?|seconds|time))?", _NUMBER),
    _Rule(
        "logging", "verbose|verbosity|debug|quiet|silent|progress(_bar)?|logging|loglevel", _WORD
    ),
    _Rule("logging", "log(ging)?_(level|every|interval|calls|requests|prompts|to_[a-z]+)", _WORD),
    _Rule("logging", "^logs?|logfile|log(ging)?_(file|path|dir|name|format)", ".*", False),
    _Rule(
        "a place to write",
        "(out|output|results?|runs?|save|cache|tmp|temp|scratch|logs)_?(dir|folder|path|file|root)",
        ".*",
        False,
    ),
]
_ANY_RULE = re.compile(f"(^|_)({'|'.join(rule.name for rule in _RULES)})$")
_MACHINE_VARIABLE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|PWD|TERM|CI|DISPLAY|TMPDIR|TE?MP|LANG|TZ|VIRTUAL_ENV|HF_HOME"
    r"|(SLURM|CUDA|NCCL|OMP|MKL|OMPI|PBS|XDG|LC|LD|CONDA|WANDB|TORCHELASTIC|KUBERNETES)_\w+|PYTHON\w+"
)
_SHAPES_OUTPUTS = re.compile(
    r"prompt|templ|instruct|system|persona|rubric|message|prefix|suffix|model|engine|judge|seed"
    r"|token|shot|turn|effort|think|reason|penalty|(^|[\W_])(temp|temperature|top_[pk]|cot|stop)\b"
)
_LIMITER_OR_LOGGER = re.compile(
    r"(^|_)(limiter|ratelimiter|throttler?|semaphore|logger|tracer|pbar)$"
)


@lru_cache(4096)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name).lower().strip("_")


@lru_cache(4096)
def _rules_for(name: str) -> list[_Rule]:
    if is_secret_name(name):
        return [_Rule(CREDENTIAL, "", "(?s).*")]
    words = _snake_case(name)
    if not _ANY_RULE.search(words):
        return []
    return [rule for rule in _RULES if re.search(f"(^|_)({rule.name})$", words)]


def _fits(rule: _Rule, value: Any) -> bool:
    kind = type(value)
    if value is UNKNOWN:
        return rule.is_certain
    if kind in (list, tuple):
        return 0 < len(value) < 1000 and all(_fits(rule, item) for item in value)
    if kind is str or issubclass(kind, PurePath):
        return bool(re.fullmatch(rule.text, str(value)))
    return value is None or kind in (bool, int, float) or (kind is bytes and rule.why == CREDENTIAL)


def why_operational(name: str, value: Any = UNKNOWN) -> str | None:
    """Return what kind of operational value this is, such as "an address", or None."""
    for rule in _rules_for(name):
        if _fits(rule, value):
            return rule.why
    if type(value) is str and len(value) < 2000:
        if _API_KEY.fullmatch(value):
            return CREDENTIAL
        if not without_location(value) and value:
            return "an address" if "/" in value else "a device"
    return None


def may_be_incidental(name: str, value: Any) -> bool:
    """Whether a value that counts might yet never change an output, unlike a prompt or a model."""
    is_word = type(value) is str and bool(re.fullmatch(r"[\w.:/@-]{0,100}", value))
    is_small = is_word or value is None or issubclass(type(value), int | float | PurePath)
    return is_small and not _SHAPES_OUTPUTS.search(_snake_case(name))


def is_limiter_or_logger(name: str) -> bool:
    """Whether an object's or a class's name says that it only limits the rate or logs."""
    return bool(_LIMITER_OR_LOGGER.search(_snake_case(name)))


def why_variable_is_operational(name: str) -> str | None:
    """Like `why_operational`, for an environment variable."""
    value = os.environ.get(name)
    if _MACHINE_VARIABLE.fullmatch(name):
        return "a fact of the machine"
    if re.search(r"(^|_)(KEY|TOKEN|PASS|PASSWD|AUTH)$", name) and not re.match(
        "(EOS|BOS|PAD|STOP|ANSWER)_", name
    ):
        return CREDENTIAL
    return why_operational(name, value)


def without_location(text: str) -> str:
    """Return "" for a server's URL or a device, the path for a file's URL, or else the text."""
    if "://" in text[:24] and (url := _URL.fullmatch(text)):
        return url[1] if _FILE_AT_URL.fullmatch(url[1]) else ""
    return "" if len(text) < 9 and _DEVICE.fullmatch(text) else text
