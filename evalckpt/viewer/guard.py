"""Lets only the user's own page through to the viewer, and sets the headers that protect it."""

import re
from secrets import compare_digest

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

# The port is not checked, since the near end of an SSH tunnel may have another.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
# The page has a policy of its own. This one stops the scripts of an SVG that is opened in a tab.
_POLICY = "default-src 'none'; frame-ancestors 'none'; sandbox"


def _refusal(request: Request, token: str) -> str | None:
    host = request.headers.get("host", "")
    if not _LOOPBACK.fullmatch(host):
        return (
            "The viewer answers only at 127.0.0.1 or localhost. From another machine, use an SSH "
            "tunnel."
        )
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        return "The viewer answers only its own page."
    given = request.query_params.get("token", "")
    if not compare_digest(given.encode(errors="replace"), token.encode()):
        return "The token is missing or wrong. Open the whole address that `evalckpt view` printed."
    return None


def guarded(app: ASGIApp, token: str) -> ASGIApp:
    """Wrap an application, so that it sees only requests with the token, from this machine."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("Content-Security-Policy", _POLICY)
            await send(message)

        refusal = _refusal(Request(scope), token)
        responder = PlainTextResponse(refusal, 403) if refusal else app
        await responder(scope, receive, send_with_headers)

    return serve
