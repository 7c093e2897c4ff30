"""The `requests` library."""

from typing import Any

from evalckpt.recording.clients.bodies import Urllib3Client
from evalckpt.recording.recorded_request import SavedReply


class Requests(Urllib3Client):
    target = "HTTPAdapter.send"

    def describe(self, adapter: Any, request: Any, *_: Any, **__: Any) -> tuple[Any, str, str, Any]:
        return (adapter, request), request.method, request.url, request.body

    def replay(self, request: Any, saved: SavedReply) -> Any:
        adapter, prepared = request
        return adapter.build_response(prepared, self._raw(saved))
