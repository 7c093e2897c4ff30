import random
import sys

import pytest

from evalckpt.recording import price_table

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="genai-prices needs Python 3.11")


@pytest.mark.parametrize(
    ("model", "url"),
    [
        ("gpt-4o-mini", "https://api.openai.com/v1"),
        ("claude-sonnet-4-5", "https://api.anthropic.com/v1"),  # dearer above 200,000 tokens
        ("gemini-2.5-pro", "https://generativelanguage.googleapis.com/v1beta"),  # likewise
        ("sonar", "https://api.perplexity.ai"),  # a fee for each request
    ],
)
def test_remembered_rates_give_the_tables_own_cost_at_any_size(model, url):
    import genai_prices

    dice = random.Random(0)
    for _ in range(100):
        given = dice.randrange(10 ** dice.randint(1, 6))
        read = dice.randint(0, given)
        tokens = {"input_tokens": given, "output_tokens": dice.randrange(10_000)}
        tokens |= {"cache_read_tokens": read, "cache_write_tokens": dice.randint(0, given - read)}
        usage = genai_prices.Usage(**tokens)
        expected = genai_prices.calc_price(usage, model, provider_api_url=url).total_price
        cost = price_table.table_cost(tokens, model, url, False, "")
        assert cost == pytest.approx(float(expected), abs=1e-11)
