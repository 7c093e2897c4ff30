"""Computes what a request cost, in US dollars."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from numbers import Real
from typing import Any

from evalckpt.errors import BadInput
from evalckpt.records.schema import Usage

Price = dict[str, float]  # dollars per million tokens

_BATCH_SHARE = 0.5  # the fraction of the usual price that a batch costs
# At a URL that the price table does not know, the maker's price applies only to closed models,
# since anyone can host an open one.
_CLOSED_MAKERS = ("openai", "anthropic", "google")
_OPEN_MODELS = re.compile("oss|gemma")


def as_price(given: Any) -> Price | None:
    """Check the `price` argument."""
    if given is None:
        return None
    amounts = given.values() if isinstance(given, Mapping) else [None]
    if not (
        all(isinstance(n, Real) and 0 <= float(n) < math.inf for n in amounts)
        and {"input", "output"} <= given.keys() <= {"input", "output", "cached"}
    ):
        raise BadInput(
            'price must be dollars for a million tokens, such as {"input": 2, "output": 8}, and '
            f'may have "cached" too. It is {given!r:.80}.'
        )
    return {name: float(amount) for name, amount in given.items()}


@cache
def _table() -> Any:
    """The genai-prices package, if installed. It ships its data, and makes no request unasked."""
    with suppress(ImportError):
        import genai_prices

        return genai_prices
    return None


def _from_table(tokens: dict[str, Any], model: str, url: str, in_batch: bool) -> float | None:
    """Look up the cost by the provider's URL, or else by the model's name alone."""
    if (table := _table()) is None:
        return None
    usage = table.Usage(**tokens)
    for provider in ({"provider_api_url": url}, {}):
        with suppress(LookupError, ValueError):
            usual = table.calc_price(usage, model, **provider)
            if not provider and (
                usual.provider.id not in _CLOSED_MAKERS or _OPEN_MODELS.search(usual.model.id)
            ):
                return None
            if not in_batch:
                return float(usual.total_price)
            batch = table.calc_price(
                usage, model, price_context={"processing": "batch"}, **provider
            )
            # Where the table has no price for batches, it gives the usual one.
            is_lower = batch.total_price < usual.total_price
            return float(batch.total_price) if is_lower else float(usual.total_price) * _BATCH_SHARE
    return None


def cost_of(
    usage: Usage, price: Price | None, models: list[Any], url: str, in_batch: bool
) -> float | None:
    """A request's cost, or None if unknown. `models` has the names to look up, in order."""
    if not usage.keys() >= {"prompt_tokens", "completion_tokens"}:
        return None
    given, written = usage["prompt_tokens"], usage["completion_tokens"]
    cached = usage.get("prompt_tokens_details.cached_tokens") or usage.get(
        "prompt_cache_hit_tokens"
    )
    cached = min(cached or 0, given)
    if price is not None:
        cost = (given - cached) * price["input"] + cached * price.get("cached", price["input"])
        return (cost + written * price["output"]) / 1e6 * (_BATCH_SHARE if in_batch else 1)
    tokens = {"input_tokens": given, "output_tokens": written, "cache_read_tokens": cached}
    costs = (_from_table(tokens, name, url, in_batch) for name in models if type(name) is str)
    return next((cost for cost in costs if cost is not None), None)
