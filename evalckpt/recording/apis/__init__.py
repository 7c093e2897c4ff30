"""The table of the APIs whose requests are recorded. Each provider has a module."""

from functools import lru_cache
from urllib.parse import unquote

from evalckpt.recording.apis import anthropic, bedrock, gemini, ollama, openai, responses
from evalckpt.recording.apis.base import Api

APIS = (
    openai.CHAT,
    openai.COMPLETIONS,
    *ollama.APIS,
    openai.EMBEDDINGS,
    responses.RESPONSES,
    *anthropic.APIS,
    *gemini.APIS,
    *bedrock.APIS,
)


@lru_cache(256)
def apis_at(address: str) -> list[tuple[Api, str]]:
    """Return the APIs that may be at a URL with no query, each with any model that it names."""
    matches = ((api, api.path.search(address.rstrip("/"))) for api in APIS)
    return [(api, unquote(m.groupdict().get("model") or "")) for api, m in matches if m]
