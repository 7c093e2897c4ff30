"""Computes what a request cost, in US dollars."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.recording.price_table import BATCH_SHARE, table_cost
from evalckpt.records.schema import MONEY, Usage

Price = dict[str, float]  # dollars per million tokens

_TOTALS = {"prompt_tokens", "completion_tokens", "total_tokens"}
# The names under which servers report the prompt's tokens that were read from a cache, or written.
_CACHE_READS = ("prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens")
_CACHE_WRITES = ("prompt_tokens_details.cache_write_tokens", "cache_creation_input_tokens")


def as_prices(given: Any) -> dict[str, Price]:
    """Check the `prices` argument."""
    is_table = isinstance(given, Mapping) and all(isinstance(name, str) for name in given)
    if not is_table or not all(isinstance(price, Mapping) for price in given.values()):
        raise BadInput(
            'prices must give each model\'s price, such as {"my-model": {"input": 2, "output": 8}}'
            f", not {given!r:.80}."
        )
    return {
        model: as_price(one, f"The price of {model!r:.60}") or {} for model, one in given.items()
    }


def as_price(given: Any, what: str = "price") -> Price | None:
    """Check one model's price."""
    if given is None:
        return None
    amounts = given.values() if isinstance(given, Mapping) else [None]
    if not (
        all(isinstance(n, Real) and 0 <= float(n) < math.inf for n in amounts)
        and {"input", "output"} <= given.keys() <= {"input", "output", "cached"}
    ):
        raise BadInput(
            f"{what} must be dollars for a million tokens, "
            'such as {"input": 2, "output": 8}, and '
            f'may have "cached" too. It is {given!r:.80}.'
        )
    return {name: float(amount) for name, amount in given.items()}


def _billed_tokens(usage: Usage) -> Usage:
    """Return a reply's tokens by the price table's names. Each total includes its special kinds."""

    def part(names: tuple[str, ...], most: float) -> float:
        return max(0, min(most, max(usage.get(name, 0) for name in names)))

    given = usage["prompt_tokens"]
    # Some servers count a model's thinking only in the total.
    written = max(usage["completion_tokens"], usage.get("total_tokens", 0) - given)
    if usage.keys() <= _TOTALS:
        return {"input_tokens": given, "output_tokens": written, "cache_read_tokens": 0}
    read, audio = part(_CACHE_READS, given), part(("prompt_tokens_details.audio_tokens",), given)
    tokens = {"input_tokens": given, "output_tokens": written, "cache_read_tokens": read}
    if cache_writes := part(_CACHE_WRITES, given - read - audio):
        tokens["cache_write_tokens"] = cache_writes
        if for_an_hour := part(("prompt_tokens_details.cache_write_1h_tokens",), cache_writes):
            tokens["cache_write_1h_tokens"] = for_an_hour
    if audio:  # No server says how much audio was cached, so take the least that is possible.
        tokens["input_audio_tokens"] = audio
        tokens["cache_audio_read_tokens"] = max(0, read + audio - given)
        tokens["cache_audio_write_tokens"] = 0
    if spoken := part(("completion_tokens_details.audio_tokens",), written):
        tokens["output_audio_tokens"] = spoken
    return tokens


def with_cost(
    usage: Usage,
    price: Price | None,
    prices: Mapping[str, Price],
    models: list[Any],
    url: str,
    tier: Any,
    in_batch: bool = False,
) -> Usage:
    """Return a reply's usage with its cost added, if that is known.

    `models` has the model's name in the reply and then in the request. The name in the request is
    the one that the user knows, so it is looked up first in the run's `prices`.
    """
    names = [name for name in models if type(name) is str and name]
    price = price or next((prices[name] for name in reversed(names) if name in prices), None)
    cost = cost_of(usage, price, names, url, in_batch, tier if type(tier) is str else "")
    return usage if cost is None else usage | {MONEY: cost}


def cost_of(
    usage: Usage, price: Price | None, models: list[str], url: str, in_batch: bool, tier: str = ""
) -> float | None:
    """Return a request's cost, or None if it is unknown.

    The user's `price` comes first, then the cost that a gateway reports, and then the table.
    `models` has the names to look up there, in order. `tier` is the reply's `service_tier`.
    """
    if price is None and usage.get("cost", -1) >= 0:
        return usage["cost"]
    if not usage.keys() >= {"prompt_tokens", "completion_tokens"}:
        return None
    tokens = _billed_tokens(usage)
    if price is not None:
        cached = tokens["cache_read_tokens"]
        cost = (tokens["input_tokens"] - cached) * price["input"]
        cost += cached * price.get("cached", price["input"])
        cost += tokens["output_tokens"] * price["output"]
        return cost / 1e6 * (BATCH_SHARE if in_batch else 1)
    costs = (table_cost(tokens, name, url, in_batch, tier) for name in models if name)
    return next((cost for cost in costs if cost is not None), None)
