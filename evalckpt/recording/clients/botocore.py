"""botocore, which boto3 sends through."""

import sys
from typing import Any

from evalckpt.recording.clients.bodies import Body, Urllib3Client
from evalckpt.recording.recorded_request import SavedReply


class Botocore(Urllib3Client):
    target = "URLLib3Session.send"

    def describe(self, session: Any, request: Any) -> tuple[Any, str, str, Any]:
        return request, request.method, request.url, request.body

    def replay(self, request: Any, saved: SavedReply) -> Any:
        response_class = sys.modules["botocore.awsrequest"].AWSResponse
        return response_class(request.url, 200, saved.headers, Body.of_bytes(saved.body))
