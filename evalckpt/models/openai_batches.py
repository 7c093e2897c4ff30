"""OpenAI's batch API, which Azure and Groq have too."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from evalckpt.calls.providers import Answer, BatchStatus, NotAccepted, Provider, Refusal
from evalckpt.models.endpoint import Body, Endpoint, Prices
from evalckpt.recording.http_errors import EndpointError, error_from_reply
from evalckpt.records.schema import BatchRecord, Usage

MOST_REQUESTS = 50_000
MOST_BYTES = 200_000_000
SETTLING_SECONDS = 10.0  # A batch that is still not listed after this long has never arrived.
_URL = "/v1/chat/completions"
_LABEL = "evalckpt"  # the key in a batch's metadata that holds our name for the batch
_ENDED = ("completed", "failed", "expired", "cancelled")
_UNFINISHED = ("batch_expired", "batch_cancelled")
_LINE_BYTES = 120  # what a request's line holds beside the body
_CLOCKS_DIFFER_BY = 2 * 24 * 3600  # the most by which our clock and the provider's may differ


class OpenAIBatches(Provider):
    """The batch API of one model at one endpoint. A payload is a request's body, as JSON."""

    def __init__(self, endpoint: Endpoint, model: str, prices: Prices) -> None:
        self.service, self.model = f"OpenAI {model}", model
        self.group = (*endpoint.batch_group, model)
        self._prices = prices
        self.most_requests, self.most_bytes = MOST_REQUESTS, MOST_BYTES
        self._endpoint = endpoint

    def payload_of(self, body: Body) -> bytes:
        payload = json.dumps(self._endpoint.as_sent(body)).encode()
        if self.size_of(payload) > self.most_bytes:
            raise EndpointError("The request is larger than a whole batch may be.", retry=False)
        return payload

    def size_of(self, payload: bytes) -> int:
        return len(payload) + _LINE_BYTES

    def prepare(self, payloads: Mapping[str, bytes]) -> str:
        line = b'{"custom_id":"%b","method":"POST","url":"%b","body":%b}\n'
        # The server may have refused `max_tokens` since these payloads were built.
        if self._endpoint.renames_max_tokens(self.model):
            payloads = {name: self.payload_of(json.loads(body)) for name, body in payloads.items()}
        lines = (line % (name.encode(), _URL.encode(), body) for name, body in payloads.items())
        with self._endpoint.client() as client:
            file = "requests.jsonl", b"".join(lines)
            return str(client.files.create(file=file, purpose="batch").id)

    def submit(self, name: str, prepared: str) -> str:
        try:
            with self._endpoint.client() as client:  # This client never retries.
                batch = client.batches.create(
                    input_file_id=prepared,
                    endpoint=_URL,
                    completion_window="24h",
                    metadata={_LABEL: name},
                )
        except EndpointError as error:
            if 400 <= error.status < 500 and error.status not in (408, 409):
                raise NotAccepted(str(error), retry=error.retry) from None
            raise
        return str(batch.id)

    def find(self, batch: BatchRecord, request_ids: list[str]) -> str | None:
        with self._endpoint.client() as client:
            for listed in client.batches.list(limit=100):  # the newest first
                if (listed.metadata or {}).get(_LABEL) == batch.name:
                    return str(listed.id)
                if 0 < (listed.created_at or 0) < batch.time - _CLOCKS_DIFFER_BY:
                    break
        return None

    def would_list(self, seconds: float) -> bool:
        return seconds >= SETTLING_SECONDS

    @contextmanager
    def _client_for(self, batch_id: str) -> Iterator[Any]:
        try:
            with self._endpoint.client() as client:
                yield client
        except EndpointError as error:
            if error.status != 404:
                raise
            raise EndpointError(
                f"The provider does not have the batch {batch_id}, or its results. Check that the "
                "key and the address are those that submitted it. Results are kept for 30 days; "
                "after that, a rerun of the pending examples submits them afresh.",
                fatal=True,
            ) from None

    def poll(self, batch_id: str) -> BatchStatus:
        with self._client_for(batch_id) as client:
            batch = client.batches.retrieve(batch_id)
        counts = batch.request_counts
        finished = (counts.completed or 0) + (counts.failed or 0) if counts else 0
        if batch.status not in _ENDED:
            return BatchStatus(str(batch.status), None, finished)
        errors = (batch.errors and batch.errors.data) or []
        name = (batch.metadata or {}).get(_LABEL)
        is_too_large = any(error.code == "token_limit_exceeded" for error in errors)
        # One line that is not valid fails the whole batch. The others are then sent again.
        invalid = [
            (f"{name}-{e.line - 1}", Refusal(EndpointError(f"{e.code}: {e.message}", retry=False)))
            for e in errors
            if e.line and not is_too_large
        ]
        problem = "; ".join(f"{error.code}: {error.message}" for error in errors[:3])
        problem = (
            (problem or "it gave no reason") if batch.status == "failed" and not invalid else ""
        )
        replies = invalid or self._replies(batch, (counts and counts.completed) or 0)
        return BatchStatus(batch.status, replies, finished, is_too_large, problem)

    def _lines(self, file: str, batch_id: str) -> list[bytes]:
        with self._client_for(batch_id) as client:
            return list(filter(bytes.strip, client.files.content(file).content.split(b"\n")))

    def _replies(self, batch: Any, completed: int) -> Iterator[tuple[str, Answer | Refusal]]:
        """Yield the replies. Raise if one is missing, since its request would be paid for twice."""
        files = filter(None, (batch.output_file_id, batch.error_file_id))
        for line in (line for file in files for line in self._lines(file, batch.id)):
            try:
                found = json.loads(line)
                request_id, response = str(found["custom_id"]), found.get("response") or {}
            except (ValueError, LookupError, TypeError):
                raise EndpointError(f"Its results have a broken line: {line[:200]!r}") from None
            completed -= bool(response) and response.get("status_code") in (200, None)
            if reply := self._reply(response, found.get("error") or {}):
                yield request_id, reply
        if completed > 0:
            raise EndpointError(f"Its results lack {completed:,} of the replies that it has made.")

    def _reply(self, response: Any, error: Any) -> Answer | Refusal | None:
        if not response:
            if error.get("code") in _UNFINISHED:
                return None
            return Refusal(EndpointError(f"{error.get('code')}: {error.get('message')}"))
        body, status = response.get("body"), response.get("status_code") or 200
        if status != 200:
            refusal = error_from_reply(status, json.dumps(body), {}, self._endpoint.key_name)
            should_resend = self._endpoint.note_max_tokens_refusal(refusal, self.model)
            return None if should_resend else Refusal(refusal)
        paid: list[Usage] = []
        try:
            text = json.dumps(body)
            return self._endpoint.read(text, self.model, self._prices, paid.append, in_batch=True)
        except EndpointError as problem:
            return Refusal(problem, paid[0] if paid else None)
