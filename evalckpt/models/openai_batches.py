"""OpenAI's batch API, which Azure and Groq have too."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import Any
from weakref import WeakSet

from evalckpt.calls.providers import Answer, BatchStatus, NotAccepted, Provider, QueueFull, Refusal
from evalckpt.models.endpoint import Body, Endpoint, Prices
from evalckpt.recording.http_errors import EndpointError, error_from_reply
from evalckpt.records.schema import BatchRecord, Usage

MOST_REQUESTS = 50_000
MOST_BYTES = 200_000_000
SETTLING_SECONDS = 10.0  # A batch that is still not listed after this long has never arrived.
_URL = "/v1/chat/completions"
_LABEL = "evalckpt"  # the key in a batch's metadata that holds our name for the batch
_MODEL_LABEL = "evalckpt_model"
_ENDED = ("completed", "failed", "expired", "cancelled", "canceled")
_QUEUE_FULL = "token_limit_exceeded"
_UNFINISHED = ("batch_expired", "batch_cancelled")
_LINE_BYTES = 120  # what a request's line holds beside the body
_CLOCKS_DIFFER_BY = 2 * 24 * 3600  # the most by which our clock and the provider's may differ
_PAGE_SIZE, _DEFAULT_PAGE_SIZE = 100, 20
_EXPIRY = {"anchor": "created_at", "seconds": 30 * 24 * 3600}  # the longest that is allowed
_CLEANUP_SECONDS = 30.0  # the timeout of a request that the run can do without
# Generous guesses of a request's tokens, from which a first batch under a budget is sized.
_BYTES_PER_TOKEN = 2  # English has about four.
_TOKENS_PER_MESSAGE = 4
_TOKENS_PER_ATTACHMENT = 50_000  # Some models count this many for a large image.
_TOKENS_WITHOUT_LIMIT = 32_768  # of a reply, if the request has no `max_tokens`

# The endpoints that have refused a file's expiry. Later files are uploaded without trying one.
_refuse_expiry: WeakSet[Endpoint] = WeakSet()


def _most_tokens(body: Body) -> tuple[int, int]:
    """Return generous guesses of the tokens in a request's prompt and in its reply."""
    texts = [body[name] for name in ("tools", "functions", "response_format") if name in body]
    given = 0
    for message in body["messages"]:
        given += _TOKENS_PER_MESSAGE
        texts += [value for name, value in message.items() if name not in ("role", "content")]
        content = message.get("content") or ""
        for part in content if isinstance(content, list) else [{"text": content}]:
            if isinstance(part, dict) and "text" in part:
                texts.append(part["text"])
            else:
                given += _TOKENS_PER_ATTACHMENT
    given += sum(len(str(text).encode(errors="replace")) for text in texts) // _BYTES_PER_TOKEN
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    return given, limit if type(limit) is int and limit > 0 else _TOKENS_WITHOUT_LIMIT


def _is_bad_request(error: EndpointError) -> bool:
    return error.status in (400, 422) and _QUEUE_FULL not in str(error)


def _errors_of(batch: Body) -> list[Body]:
    """OpenAI and Azure put a batch's errors under `data`. Groq may give a bare list."""
    errors = batch.get("errors") or []
    errors = errors.get("data") or [] if isinstance(errors, dict) else errors
    return [e if isinstance(e, dict) else {"message": e} for e in errors]


def _described(error: Body) -> str:
    return f"{error.get('code')}: {error.get('message')}"


def _invalid_lines(name: str, errors: list[Body]) -> list[tuple[str, Refusal]]:
    return [
        (f"{name}-{int(e['line']) - 1}", Refusal(EndpointError(_described(e), retry=False)))
        for e in errors
        if str(e.get("line")).isdecimal() and e.get("code") != _QUEUE_FULL
    ]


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

    def ceiling(self, payload: bytes) -> Usage:
        given, written = _most_tokens(json.loads(payload))
        usage = {"prompt_tokens": given, "completion_tokens": written}
        # A made-up reply is priced by the same rules as a real one will be.
        reply = {
            "usage": usage | {"total_tokens": given + written},
            "choices": [{"message": {"content": ""}}],
        }
        return self._read(reply, lambda usage: None).usage

    def _read(self, reply: Any, on_usage: Callable[[Usage], None]) -> Answer:
        text = json.dumps(reply)
        return self._endpoint.read(text, self.model, self._prices, on_usage, in_batch=True)

    # Submitting

    def prepare(self, payloads: Mapping[str, bytes]) -> Any:
        line = b'{"custom_id":"%b","method":"POST","url":"%b","body":%b}\n'
        # The server may have refused `max_tokens` since these payloads were built.
        if self._endpoint.renames_max_tokens(self.model):
            payloads = {name: self.payload_of(json.loads(body)) for name, body in payloads.items()}
        lines = (line % (name.encode(), _URL.encode(), body) for name, body in payloads.items())
        file = "requests.jsonl", b"".join(lines)

        def upload(more: Body) -> Any:
            with self._endpoint.client() as client:
                return client.files.create(file=file, purpose="batch", extra_body=more)

        if self._endpoint not in _refuse_expiry:
            try:
                return upload({"expires_after": _EXPIRY})
            except EndpointError as error:
                if not _is_bad_request(error):
                    raise
        uploaded = upload({})
        _refuse_expiry.add(self._endpoint)
        return uploaded

    def upload_of(self, prepared: Any) -> str:
        return str(prepared.id)

    def is_ready(self, prepared: Any) -> bool:
        """Azure checks a file after the upload, and takes no batch for it until then."""
        file, unfinished = prepared, ("pending", "running")
        if file.status in unfinished:
            try:
                with self._endpoint.client() as client:
                    file = client.files.retrieve(file.id)
            except EndpointError as error:
                if not error.retry:
                    raise
        if file.status == "error":
            why = file.status_details or "it gave no reason"
            raise EndpointError(f"The provider rejected the file of requests: {why}", retry=False)
        return file.status not in unfinished

    def _create(self, name: str, upload: str, more: Body) -> str:
        with self._endpoint.client() as client:  # This client never retries.
            batch = client.batches.create(
                input_file_id=upload,
                endpoint=_URL,
                completion_window="24h",
                metadata={_LABEL: name, _MODEL_LABEL: self.model},
                extra_body=more,
            )
        return str(batch.id)

    def submit(self, name: str, prepared: Any) -> str:
        try:
            try:
                return self._create(name, prepared.id, {"output_expires_after": _EXPIRY})
            except EndpointError as error:
                if not _is_bad_request(error):
                    raise
            return self._create(name, prepared.id, {})  # The expiry may be what was refused.
        except EndpointError as error:
            if not 400 <= error.status < 500 or error.status in (408, 409):
                raise
            if _QUEUE_FULL in str(error):
                raise QueueFull(str(error)) from None
            raise NotAccepted(str(error), retry=error.retry, after=error.after) from None

    # Listing

    def _pages(self) -> Iterator[list[Body]]:
        """Yield the list of batches. OpenAI and Azure page by `after`, and Groq by `cursor`."""
        seen: set[str] = set()
        query: Body = {}
        has_next = False  # whether the last page has said that another follows
        while True:
            with self._endpoint.client() as client:
                listing = client.batches.with_raw_response.list(limit=_PAGE_SIZE, extra_query=query)
            page = json.loads(listing.text)
            batches = page["data"] or []
            ids = {batch["id"] for batch in batches}
            if ids and ids <= seen:
                if has_next:  # The batch that is looked for may be on a page that never comes.
                    raise EndpointError("The list of batches repeats a page.", retry=False)
                return
            seen |= ids
            yield batches
            cursor, has_more = (page.get("paging") or {}).get("next_cursor"), page.get("has_more")
            has_next = bool(cursor or has_more)
            lacks_paging = has_more is None and "paging" not in page and "cursor" not in query
            if not (batches and (has_next or (lacks_paging and len(ids) >= _DEFAULT_PAGE_SIZE))):
                return
            query = {"cursor": cursor} if cursor else {"after": batches[-1]["id"]}

    def find(self, batch: BatchRecord, request_ids: list[str]) -> str | None:
        for page in self._pages():
            for listed in page:
                has_file = batch.upload and listed.get("input_file_id") == batch.upload
                if has_file or (listed.get("metadata") or {}).get(_LABEL) == batch.name:
                    return str(listed["id"])
            times = [listed["created_at"] for listed in page if listed.get("created_at")]
            is_newest_first = times and times[0] > times[-1]
            if is_newest_first and times[-1] < batch.time - _CLOCKS_DIFFER_BY:
                break
        return None

    def is_busy(self) -> bool:
        with suppress(EndpointError, ValueError, LookupError):
            return any(
                listed["status"] not in _ENDED
                and self.model
                in (listed.get("model"), (listed.get("metadata") or {}).get(_MODEL_LABEL))
                for listed in chain.from_iterable(islice(self._pages(), 1))
            )
        return False

    def would_list(self, seconds: float) -> bool:
        return seconds >= SETTLING_SECONDS

    # Collecting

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
                "key and the address are those that submitted it. If a copy of this run has "
                "collected the batch, merge the two runs. Results are kept for 30 days; "
                "after that, a rerun of the pending examples submits them afresh.",
                fatal=True,
            ) from None

    def poll(self, batch: BatchRecord) -> BatchStatus:
        with self._client_for(batch.id) as client:
            found = json.loads(client.batches.with_raw_response.retrieve(batch.id).text)
        state, counts = str(found["status"]), found.get("request_counts") or {}
        completed = counts.get("completed") or 0
        finished = completed + (counts.get("failed") or 0)
        if state not in _ENDED:
            return BatchStatus(state, None, finished)
        errors = _errors_of(found)
        files = tuple(filter(None, map(found.get, ("output_file_id", "error_file_id"))))
        is_too_large = not completed and any(e.get("code") == _QUEUE_FULL for e in errors)
        # At OpenAI an invalid line fails the whole batch, and the other lines are sent again.
        # Groq answers the other lines. A request's first reply counts, so the files come first.
        invalid = _invalid_lines(batch.name, errors)
        replies = chain(self._replies(batch.id, files, completed), invalid)
        problem = ""
        if is_too_large or (state == "failed" and not invalid):
            problem = "; ".join(map(_described, errors[:3])) or "it gave no reason"
        return BatchStatus(state, replies, finished, is_too_large, problem, files)

    def _lines(self, file: str, batch_id: str) -> list[bytes]:
        with self._client_for(batch_id) as client:
            return list(filter(bytes.strip, client.files.content(file).content.split(b"\n")))

    def _replies(
        self, batch_id: str, files: tuple[str, ...], completed: int
    ) -> Iterator[tuple[str, Answer | Refusal]]:
        """Yield the replies. Raise if one is missing, since its request would be paid for twice."""
        for line in (line for file in files for line in self._lines(file, batch_id)):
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
            return Refusal(EndpointError(_described(error)))
        body, status = response.get("body"), response.get("status_code") or 200
        if status != 200:
            refusal = error_from_reply(status, json.dumps(body), {}, self._endpoint.key_name)
            should_resend = self._endpoint.note_max_tokens_refusal(refusal, self.model)
            return None if should_resend else Refusal(refusal)
        paid: list[Usage] = []
        try:
            return self._read(body, paid.append)
        except EndpointError as problem:
            return Refusal(problem, paid[0] if paid else None)

    # Deleting files

    def _delete(self, file: str) -> None:
        with suppress(Exception), self._endpoint.client() as client:
            client.files.delete(file, timeout=_CLEANUP_SECONDS)

    def delete_upload(self, upload: str) -> None:
        self._delete(upload)

    def delete_results(self, status: BatchStatus) -> None:
        """Keep the files that will expire, since a copy of the run may still need them."""
        for file in status.files:
            with suppress(Exception), self._endpoint.client() as client:
                if not client.files.retrieve(file, timeout=_CLEANUP_SECONDS).expires_at:
                    self._delete(file)
