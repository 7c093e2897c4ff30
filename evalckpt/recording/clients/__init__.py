"""One adapter for each HTTP library. An adapter is given its library, and never imports it."""

from evalckpt.recording.clients.aiohttp import Aiohttp
from evalckpt.recording.clients.base import Client
from evalckpt.recording.clients.botocore import Botocore
from evalckpt.recording.clients.dspy import AsyncDspy, Dspy
from evalckpt.recording.clients.httpx import AsyncHttpx, Httpx
from evalckpt.recording.clients.requests import Requests
from evalckpt.recording.clients.urllib import Urllib

CLIENTS: list[Client] = [
    *(kind(name) for kind in (Httpx, AsyncHttpx) for name in ("httpx", "httpx2")),
    Requests("requests.adapters"),
    Aiohttp("aiohttp.client"),
    Urllib("urllib.request"),
    Botocore("botocore.httpsession"),
    Dspy("dspy._vendor.lm15.transports._sync"),
    AsyncDspy("dspy._vendor.lm15.transports._async"),
]
