"""A stand-in for the batch APIs of OpenAI, Azure, Groq and Anthropic, as their guides have them."""

import email
import itertools
import json
import re
import time
from collections import Counter
from urllib.parse import parse_qs, urlsplit

from tests.rigs.endpoint import Endpoint, Handler

HANG_UP = object()
# How the providers that share OpenAI's API differ from OpenAI.
HABITS = {
    "openai": {},
    "azure": {
        "checks_of_a_file": 2,
        "fails_fast": True,
        "most_lasting_files": 500,
        "no_file": "",
        "spellings": {"cancelled": "canceled"},
    },
    # Groq's guide has no expiry. The stand-in assumes the worse case, in which it is refused.
    "groq": {"expiry": "refused", "pages_by_cursor": True, "skips_invalid_lines": True},
}


def failure(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}, {}


class BatchHandler(Handler):
    def do_POST(self):
        if self.path.endswith("/chat/completions"):
            return super().do_POST()
        return self.serve(self.rfile.read(int(self.headers["Content-Length"])))

    def do_GET(self):
        self.serve(None)

    def do_DELETE(self):
        self.serve(None)

    def serve(self, body):
        server, url = self.server, urlsplit(self.path)
        name, *ids = next(
            (name, *match.groups())
            for name, (method, pattern) in ROUTES.items()
            if method == self.command and (match := re.fullmatch(pattern, url.path))
        )
        server.calls.append(name)
        planned = server.before(name)
        if planned is None:
            request = {"body": body, "headers": self.headers, "query": parse_qs(url.query)}
            done = getattr(server, name)(request, *ids)
            planned = server.after(name) or done
        if planned is not HANG_UP:
            self.send(planned)


ROUTES = {
    "upload": ("POST", "/v1/files"),
    "create": ("POST", "/v1/batches"),
    "list": ("GET", "/v1/batches"),
    "retrieve": ("GET", r"/v1/batches/(\w+)"),
    "file": ("GET", r"/v1/files/(\w+)"),
    "delete": ("DELETE", r"/v1/files/(\w+)"),
    "content": ("GET", r"/v1/files/(\w+)/content"),
    "create_messages": ("POST", "/v1/messages/batches"),
    "retrieve_messages": ("GET", r"/v1/messages/batches/(\w+)"),
    "message_results": ("GET", r"/v1/messages/batches/(\w+)/results"),
}


class Provider(Endpoint):
    """A batch moves on by one state at each poll, unless `is_held`.

    `endings` says how the next ones end: `(state, how many requests it has finished)`. `before`
    and `after` are told of each call, and may give a reply in place of the real one.
    """

    def __init__(self):
        super().__init__(BatchHandler)
        self.files, self.batches, self.lines = {}, {}, {}
        self.calls, self.endings, self._numbers = [], [], itertools.count()
        self.is_held = False
        self.most_requests, self.most_bytes, self.most_queued = 50_000, 200_000_000, 10**9
        self.before = self.after = lambda name: None
        self.deleted, self.expiring, self.checks_left = set(), set(), {}
        self.expiry = "kept"  # or "ignored", or "refused"
        self.checks_of_a_file = 0  # how often a new file must be asked for, until it is processed
        self.fails_fast = False  # whether `create` itself says that the queue is full
        self.pages_by_cursor = self.skips_invalid_lines = False
        self.most_lasting_files, self.no_file, self.spellings = 10**9, None, {}

    def act_as(self, name):
        vars(self).update(HABITS[name])

    def lasting_files(self):
        return self.files.keys() - self.deleted - self.expiring

    def sizes(self):
        return [len(lines) for lines in self.lines.values()]

    def submitted(self):
        """How often each last message has been."""
        lines = (line for some in self.lines.values() for line in some)
        bodies = (line.get("body") or line["params"] for line in lines)
        return Counter(body["messages"][-1]["content"] for body in bodies)

    def _file(self, content, seconds=None):
        self.files[name := f"file_{next(self._numbers)}"] = content
        if seconds and self.expiry == "kept":
            assert 14 <= int(seconds) / 86400 <= 30
            self.expiring.add(name)
        return name

    def upload(self, request):
        header = f"Content-Type: {request['headers']['Content-Type']}\n\n".encode()
        parts = email.message_from_bytes(header + request["body"]).get_payload()
        form = {p.get_param("name", header="content-disposition"): p for p in parts}
        assert form["purpose"].get_payload() == "batch"
        content = form["file"].get_payload(decode=True)
        if len(content) > self.most_bytes:
            return failure(413, "The file is too large.")
        seconds = form.get("expires_after[seconds]")
        if seconds is not None and self.expiry == "refused":
            return failure(400, "unknown field")
        if seconds is None and len(self.lasting_files()) >= self.most_lasting_files:
            return failure(400, "There are too many files.", "quotaExceeded")
        name = self._file(content, None if seconds is None else seconds.get_payload())
        self.checks_left[name] = self.checks_of_a_file + 1
        return self.file(request, name)

    def file(self, request, name):
        if name in self.deleted:
            return failure(404, "No such file.")
        left = self.checks_left[name] = max(self.checks_left.get(name, 0) - 1, 0)
        found = {"id": name, "object": "file", "status": "pending" if left else "processed"}
        return 200, found | {"expires_at": 2**32 if name in self.expiring else None}, {}

    def delete(self, request, name):
        self.deleted.add(name)
        return 200, {"id": name, "object": "file", "deleted": True}, {}

    def _faults_of(self, lines):
        queued = sum(
            len(self.lines.get(n, ())) for n, b in self.batches.items() if "ended" not in b
        )
        if len(lines) > self.most_requests or len({line["body"]["model"] for line in lines}) > 1:
            return [{"code": "invalid_batch", "message": "Too many requests, or several models."}]
        if queued + len(lines) > self.most_queued:
            return [{"code": "token_limit_exceeded", "message": "Enqueued token limit reached."}]
        return [
            {"code": "invalid_request", "message": "It is empty.", "line": number}
            for number, line in enumerate(lines, 1)
            if not line["body"]["messages"][-1]["content"]
        ]

    def create(self, request):
        given = json.loads(request["body"])
        if "output_expires_after" in given and self.expiry == "refused":
            return failure(400, "unknown field")
        if self.checks_left[given["input_file_id"]] or given["input_file_id"] in self.deleted:
            return failure(400, "The file must be processed.", "invalidPayload")
        lines = list(map(json.loads, self.files[given["input_file_id"]].splitlines()))
        assert given["completion_window"] == "24h" and len({n["custom_id"] for n in lines}) == len(
            lines
        )
        assert {(line["method"], line["url"]) for line in lines} == {("POST", given["endpoint"])}
        name, faults = f"batch_{len(self.batches)}", self._faults_of(lines)
        if self.fails_fast and faults and faults[0]["code"] == "token_limit_exceeded":
            return failure(400, faults[0]["message"], faults[0]["code"])
        batch = given | {"id": name, "status": "validating", "created_at": int(time.time())}
        if self.skips_invalid_lines and faults and "line" in faults[0]:
            lines = [line for line in lines if line["body"]["messages"][-1]["content"]]
        elif faults:
            lines = []
        batch["errors"] = (
            (faults if self.skips_invalid_lines else {"data": faults}) if faults else None
        )
        self.batches[name], self.lines[name] = batch, lines
        return 200, batch, {}

    def list(self, request):
        names, query = [*reversed(self.batches)], request["query"]
        if last := query.get("cursor" if self.pages_by_cursor else "after"):
            names = names[names.index(last[0].removeprefix("cursor_")) + 1 :]
        page = [self.batches[name] for name in names[: min(int(query["limit"][0]), 100)]]
        more = {"has_more": len(names) > len(page)}
        if self.pages_by_cursor:
            more = (
                {"paging": {"next_cursor": f"cursor_{page[-1]['id']}"}} if more["has_more"] else {}
            )
        return 200, {"object": "list", "data": page, **more}, {}

    def retrieve(self, request, name):
        if (batch := self.batches.get(name)) is None:
            return failure(404, "No such batch.")
        if batch["errors"] and not self.lines.get(name):
            batch |= {"status": "failed", "ended": True}
        elif batch["status"] == "validating":
            batch["status"] = "in_progress"
        elif batch["status"] == "in_progress" and not self.is_held:
            self._end(batch, *(self.endings.pop(0) if self.endings else ("completed", 10**9)))
        return 200, batch, {}

    def _end(self, batch, state, finished):
        good, bad = [], []
        for number, line in enumerate(self.lines[batch["id"]]):
            found = {"custom_id": line["custom_id"], "response": None, "error": None}
            if number < finished:
                status, body, _ = self.answer(line["body"])
                found["response"] = {"status_code": status, "body": body}
                (good if status == 200 else bad).append(found)
            elif state == "expired":
                bad.append(found | {"error": {"code": "batch_expired", "message": "Too late."}})
        for member, lines in {"output_file_id": good, "error_file_id": bad}.items():
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in reversed(lines))
            seconds = batch.get("output_expires_after", {}).get("seconds")
            batch[member] = self._file(text.encode(), seconds) if lines else self.no_file
        counts = {"completed": len(good), "failed": len(bad), "total": len(self.lines[batch["id"]])}
        batch |= {
            "status": self.spellings.get(state, state),
            "ended": True,
            "request_counts": counts,
        }

    def content(self, request, name):
        if name in self.deleted:
            return failure(404, "No such file.")
        return 200, self.files[name].decode(), {"Content-Type": "application/octet-stream"}

    def create_messages(self, request):
        lines = json.loads(request["body"])["requests"]
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", line["custom_id"]) for line in lines)
        name = f"msgbatch_{len(self.batches)}"
        self.batches[name], self.lines[name] = (
            {"id": name, "processing_status": "in_progress"},
            lines,
        )
        return 200, self.batches[name], {}

    def retrieve_messages(self, request, name):
        batch = dict(self.batches[name])
        url = f"{self.url}/messages/batches/{name}/results"
        if not self.is_held:
            self.batches[name] |= {"processing_status": "ended", "results_url": url}
        return 200, batch, {}

    def message_results(self, request, name):
        finished = self.endings.pop(0)[1] if self.endings else 10**9
        lines = []
        for number, line in enumerate(self.lines[name]):
            text = line["params"]["messages"][-1]["content"].upper()
            usage = {"input_tokens": 5, "output_tokens": 2}
            message = {"content": [{"type": "text", "text": text}], "usage": usage}
            result = {"type": "succeeded", "message": message}
            result = result if number < finished else {"type": "expired"}
            lines.append(json.dumps({"custom_id": line["custom_id"], "result": result}) + "\n")
        return 200, "".join(reversed(lines)), {"Content-Type": "application/binary"}
