"""The addresses that the page asks for. `script/served.js` is the other end."""

from typing import Annotated, Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from evalckpt.analysis.report import images, served_page
from evalckpt.errors import BadInput, EvalckptError, NotARun
from evalckpt.records.schema import UNDECODABLE
from evalckpt.store.labels import NewLabel
from evalckpt.text import printable
from evalckpt.viewer.site import Site

_MOST_LABEL_BYTES = 1 << 20


class _PostedLabel(msgspec.Struct):
    key: str
    score: str
    value: bool | int | float | None
    output_hash: Annotated[str, msgspec.Meta(min_length=1)]
    repeat: int | None = None
    note: str | None = None  # None keeps the note that the label has, and "" removes it.
    replaces: tuple[bool | int | float | None, str] | None = None  # set by an undo


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _failure(request: Request, error: Exception) -> Response:
    status = 404 if isinstance(error, NotARun) else 400 if isinstance(error, BadInput) else 409
    return _json({"error": printable(str(error))}, status)


def _name(request: Request) -> str:
    return request.query_params.get("run", "")


async def _posted_label(request: Request) -> _PostedLabel:
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise BadInput("A label must be sent as application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MOST_LABEL_BYTES:
            raise BadInput("The label is larger than 1 MiB, and was not saved. Shorten its note.")
    try:
        return msgspec.json.decode(body, type=_PostedLabel)
    except UNDECODABLE as error:
        raise BadInput(f"The label cannot be read, and was not saved: {error}.") from error


def application(site: Site) -> Starlette:
    """Starlette runs each plain function on a thread, so a slow run does not hold up another."""
    html = served_page(site.label)

    async def shell(request: Request) -> Response:
        return HTMLResponse(html, headers={"Content-Security-Policy": "frame-ancestors 'none'"})

    def version(request: Request) -> Response:
        return _json(site.version(_name(request)))

    def heading(request: Request) -> Response:
        return _json(site.heading(_name(request)))

    def describe(request: Request) -> Response:
        return _json(site.describe(_name(request)))

    def page(request: Request) -> Response:
        with site.run(_name(request)).reading() as queries:
            return _json(queries.page(dict(request.query_params)))

    def picture(request: Request) -> Response:
        with site.run(_name(request)).reading() as queries:
            data = queries.picture(request.query_params.get("name", ""))
        if data is None:
            return _json({"error": "There is no such image. Reload the page."}, 404)
        return Response(data, media_type=f"image/{images.kind_of(data)}")

    async def label(request: Request) -> Response:
        posted = await _posted_label(request)
        new = NewLabel(
            posted.key,
            posted.repeat,
            posted.value,
            posted.note,
            posted.output_hash,
            posted.replaces,
        )
        await run_in_threadpool(site.run(_name(request)).label, posted.score, new)
        return _json({})

    readers = version, heading, describe, page, picture
    routes = [Route("/", shell), *(Route(f"/api/{one.__name__}", one) for one in readers)]
    routes.append(Route("/api/label", label, methods=["POST"]))
    handlers = dict.fromkeys((EvalckptError, ClientDisconnect), _failure)
    return Starlette(routes=routes, exception_handlers=handlers)
