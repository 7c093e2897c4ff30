"""Recognises operational values, which say who runs the work, where or how fast.

Outputs do not depend on such values, so fingerprints exclude them. Both the name and the value must
fit a rule: `PORT = 8000` and `DEVICE = "cuda:1"` are operational, but `DEVICE = "a phone"` and
`RANK_PROMPT` are not. If a name may or may not be operational, the setting counts.

Runs of format 2 were fingerprinted by looser rules, which `Rulebook` can still apply.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

from evalckpt.records.secrets import is_secret_name, snake_case

T = TypeVar("T")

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


# Stored fingerprints depend on this list. Amend it with `_ADDED_RULES` and `_EXCEPTIONS`.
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
_TIME_LIMIT = "(timeout|time_limit|deadline)(_(s|ms|secs?|seconds|minutes))?"
_OF_A_CONNECTION = "api|http|requests?|connect(ion)?|read|network|client|llm|judge|openai|server"
_ADDED_RULES = [
    _Rule("a time limit", f"(max|num|n|{_OF_A_CONNECTION})_retry", _NUMBER),
    _Rule("a time limit", f"({_OF_A_CONNECTION})_(max_)?(tries|attempts)", _NUMBER),
    _Rule("a time limit", "(retry|backoff)_(max|min|base|cap|initial)_[a-z]+", _NUMBER),
    _Rule("concurrency", "(requests|tokens|calls|queries)_per_(sec(ond)?|min(ute)?)", _NUMBER),
]
_ANY_RULE = re.compile(f"(^|_)({'|'.join(rule.name for rule in _RULES + _ADDED_RULES)})$")
# Words for the work that is being evaluated. A limit on that work affects its result.
_OF_THE_WORK = (
    "episode|turn|game|move|agent|solver|think(ing)?|reward|simulat[a-z]+|sandbox|exec(ution)?"
    "|code|program|tests?|tool|parse|parsing|format|json|validation|repair|answer|refusal"
)
_NUMBERED_HOST = "([a-z]+-)*(gpu|cpu|node|host|server|srv|worker|compute|dgx|vm|ip)[0-9_-]+"
# These fit a rule, but may change an output. Each has a pattern for the whole name, and one for
# the value as text. A value that is unknown has the text "".
_EXCEPTIONS = [
    (".*(requests|tokens|calls)_per_(?!(s|secs?|second|m|min|minute|h|hr|hour|day)$)[a-z]+", ".*"),
    (f"(.*_)?({_OF_THE_WORK})_(.*_)?({_TIME_LIMIT}|retries|retry|delay|latency)", ".*"),
    ("(.*_)?retry_(temp|temperature|seed|tokens|shots|threshold|score|penalty)", ".*"),
    ("(.*_)?poll_(size|options|questions?|votes|voters|results|seed)", ".*"),
    ("(.*_)?(candidate|example|shot|demo|sample|retrieval|document|answer)s?_pool_size", ".*"),
    ("(.*_)?(group_(id|index)|pid)|(.*_)?(graph|tree|search|max)_nodes", ".*"),
    ("(.*_)?verbosity", "low|medium|high|"),  # OpenAI's setting for the length of a reply
    # A model's name, such as "llama-8b", and not a host's, such as "gpu-01".
    ("(.*_)?(endpoints?|prox(y|ies))", f"(?!{_NUMBERED_HOST}$)[a-z][a-z0-9_-]*[0-9][a-z0-9_-]*"),
    ("(.*_)?ports?", "[a-z_-]+"),
    ("logs?", r".*\n.*"),
]
_NAMES_A_MODEL = re.compile(r"://[^/\s]*(/\S*)?/(deployments|models|[a-z-]*endpoints)/\w")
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


@dataclass
class Rulebook:
    """Which rules apply to a walk."""

    is_for_scorer: bool = False  # A scorer's time limit decides whether a slow answer passes.
    is_earlier: bool = False  # whether to follow code as the releases that wrote format 2 did
    differs: bool = False  # whether any decision so far would have differed in those releases
    counted: set[str] = field(default_factory=set)  # the settings that those releases left out

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _RULEBOOK.set(self)
        try:
            yield
        finally:
            _RULEBOOK.reset(token)


_RULEBOOK: ContextVar[Rulebook] = ContextVar("rulebook")


def rulebook() -> Rulebook:
    return _RULEBOOK.get(None) or Rulebook()


def _choose(earlier: T, present: T, counted: object = None) -> T:
    """Return format 2's decision or the present one, and note in the rulebook if they differ.

    `counted` describes the setting, if it counts now but did not in format 2.
    """
    if earlier == present:
        return present
    book = rulebook()
    book.differs = True
    if counted:
        book.counted.add(ascii(counted))
    return earlier if book.is_earlier else present


@lru_cache(4096)
def _rules_for(name: str) -> list[_Rule]:
    if is_secret_name(name):
        return [_Rule(CREDENTIAL, "", "(?s).*")]
    words = snake_case(name)
    if not _ANY_RULE.search(words):
        return []
    return [rule for rule in _RULES + _ADDED_RULES if re.search(f"(^|_)({rule.name})$", words)]


@lru_cache(4096)
def _exceptions_for(name: str, is_for_scorer: bool) -> list[str]:
    """Return patterns for the values that count under this name, although they fit a rule."""
    words = snake_case(name)
    if re.search(f"(^|_)({_OF_A_CONNECTION})_(.*_)?({_TIME_LIMIT}|retries|retry)$", words):
        return []
    if is_for_scorer and re.search(f"(^|_){_TIME_LIMIT}$", words):
        return [".*"]
    return [text for pattern, text in _EXCEPTIONS if re.fullmatch(pattern, words)]


def _is_exception(name: str, value: Any) -> bool:
    text = value if type(value) is str else "" if value is UNKNOWN else "0"
    patterns = _exceptions_for(name, rulebook().is_for_scorer)
    is_named = any(re.fullmatch(pattern, text, re.DOTALL) for pattern in patterns)
    return is_named or bool(_NAMES_A_MODEL.search(text))


def _fits(rule: _Rule, value: Any) -> bool:
    kind = type(value)
    if value is UNKNOWN:
        return rule.is_certain
    if kind in (list, tuple):
        return 0 < len(value) < 1000 and all(_fits(rule, item) for item in value)
    if kind is str or issubclass(kind, PurePath):
        return bool(re.fullmatch(rule.text, str(value)))
    return value is None or kind in (bool, int, float) or (kind is bytes and rule.why == CREDENTIAL)


def _as_counted(value: Any, code: Callable[[], str]) -> Any:
    """Return what stands for a setting's value in `Rulebook.counted`."""
    if value is UNKNOWN:
        return code()
    return without_location(value) if type(value) is str else value


def why_operational(name: str, value: Any = UNKNOWN, code: Callable[[], str] = str) -> str | None:
    """Return what kind of operational value this is, such as "an address", or None.

    For a value that is unknown, `code` returns the hash of its expression.
    """
    for rule in _rules_for(name):
        if _fits(rule, value):
            counts = rule.why != CREDENTIAL and _is_exception(name, value)
            counted = (name, _as_counted(value, code)) if counts else None
            if _choose(earlier=rule not in _ADDED_RULES, present=not counts, counted=counted):
                return rule.why
    if type(value) is str and len(value) < 2000:
        if _API_KEY.fullmatch(value):
            return CREDENTIAL
        if not without_location(value) and value:
            return "an address" if "/" in value else "a device"
    return None


def may_be_incidental(name: str, value: Any) -> bool:
    """Whether a refusal may suggest ignoring this value, as it must not for a prompt or a model."""
    is_word = type(value) is str and bool(re.fullmatch(r"[\w.:/@-]{0,100}", value))
    is_small = is_word or value is None or issubclass(type(value), int | float | PurePath)
    return is_small and not _SHAPES_OUTPUTS.search(snake_case(name))


def is_limiter_or_logger(name: str) -> bool:
    """Whether an object's or a class's name says that it only limits the rate or logs."""
    return bool(_LIMITER_OR_LOGGER.search(snake_case(name)))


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
    """Return "" for a server's URL or a device, the path for a file's or a model's URL.

    Any other text is returned as it is.
    """
    if "://" in text[:24] and (url := _URL.fullmatch(text)):
        path = url[1] if _FILE_AT_URL.fullmatch(url[1]) else ""
        whole = url[1].partition("?")[0]
        if _NAMES_A_MODEL.search(text):
            return _choose(earlier=path, present=whole, counted=whole)
        return path
    return "" if len(text) < 9 and _DEVICE.fullmatch(text) else text
