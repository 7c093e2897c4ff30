"""Looks up costs in the table of the package genai-prices."""

import re
import time
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from evalckpt.records.schema import Usage

BATCH_SHARE = 0.5  # the fraction of the usual price that a batch costs
# At a URL that the price table does not know, the maker's price applies only to closed models,
# since anyone can host an open one.
_CLOSED_MAKERS = ("openai", "anthropic", "google")
_OPEN_MODELS = re.compile("oss|gemma")
# A small request, around which a model's rates are measured.
_SMALL: Usage = {
    "input_tokens": 8,
    "output_tokens": 8,
    "cache_read_tokens": 1,
    "cache_write_tokens": 1,
}
_DIGITS = 12  # Sums of rates are rounded to this, which takes away the error of floats.


@cache
def load_table() -> Any:
    """The genai-prices package, if installed. It ships its data, and makes no request unasked."""
    with suppress(ImportError):
        import genai_prices

        return genai_prices
    return None


def _look_up(tokens: Usage, model: str, url: str, in_batch: bool, tier: str) -> float | None:
    """Look up the cost by the provider's URL, or else by the model's name alone."""
    if (table := load_table()) is None:
        return None
    usage, context = table.Usage(**tokens), {"service_tier": tier} if tier else None
    makers = ({"provider_id": maker} for maker in _CLOSED_MAKERS)
    for provider in ({"provider_api_url": url}, {}, *makers):
        with suppress(LookupError, ValueError):
            usual = table.calc_price(usage, model, price_context=context, **provider)
            if "provider_api_url" not in provider and (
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
            return float(batch.total_price) if is_lower else float(usual.total_price) * BATCH_SHARE
    return None


class _Rates:
    """One model's cost for each kind of token. The table takes longer than a quick request does.

    Some prices rise with the size of the prompt. So the rates are used only up to the largest
    prompt for which the table has agreed with them.
    """

    def __init__(self, *offer: Any) -> None:
        self._offer = offer
        self._largest_prompt = -1.0
        self._fixed = _look_up(_SMALL, *offer)  # None if the model is unknown
        self._each: dict[str, float] = {}
        if (small := self._fixed) is not None:
            for kind, number in _SMALL.items():
                self._each[kind] = (_look_up(_SMALL | {kind: number + 1}, *offer) or 0) - small
            self._each = {kind: round(rate, 15) for kind, rate in self._each.items()}
            self._fixed = round(small - self._sum(_SMALL), _DIGITS)

    def _sum(self, tokens: Usage) -> float:
        return sum([self._each[kind] * number for kind, number in tokens.items()])

    def cost(self, tokens: Usage) -> float | None:
        if self._fixed is None:
            return None
        if not tokens.keys() <= self._each.keys():
            return _look_up(tokens, *self._offer)
        cost = round(self._fixed + self._sum(tokens), _DIGITS)
        if tokens["input_tokens"] <= self._largest_prompt:
            return cost
        exact = _look_up(tokens, *self._offer)
        if exact is not None and round(exact, _DIGITS) == cost:
            self._largest_prompt = tokens["input_tokens"]
        return exact


@lru_cache(64)
def _rates(minute: int, *offer: Any) -> _Rates:
    """Some prices go by the time of day, so rates are measured again each minute."""
    return _Rates(*offer)


def table_cost(tokens: Usage, model: str, url: str, in_batch: bool, tier: str) -> float | None:
    """Return the cost of tokens that have the table's names, or None if it lacks the model."""
    return _rates(int(time.time()) // 60, model, url, in_batch, tier).cost(tokens)
