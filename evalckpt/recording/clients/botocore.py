"""botocore, which boto3 sends through."""

import sys
from typing import Any

from evalckpt.recording.clients.bodies import Body, Urllib3Client
from evalckpt.recording.recorded_request import SavedReply


class Botocore(Urllib3Client):
    target = "URLLib3Session.send"

    def describe(self, session: Any, request: Any) -> tuple[Any, str, str, Any]:
        return request, request.method, request.url, request.body

    def read(self, request: Any, response: Any) -> Any:
        if request.stream_output and response.status_code < 300:
            # botocore has left the body unread, and this class turns urllib3's errors into its own.
            length = response.headers.get("content-length")
            body = sys.modules["botocore.response"].StreamingBody(response.raw, length)
            response.raw = Body.of_bytes(body.read(), response.raw)
        return super().read(request, response)

    def replay(self, request: Any, saved: SavedReply) -> Any:
        response_class = sys.modules["botocore.awsrequest"].AWSResponse
        return response_class(request.url, 200, saved.headers, self._raw(saved))
