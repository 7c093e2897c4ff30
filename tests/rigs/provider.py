"""A stand-in for OpenAI's and Anthropic's batch APIs, with their documented limits and states."""

import email
import json
import re
import time
from collections import Counter
from urllib.parse import parse_qs, urlsplit

from tests.rigs.endpoint import Endpoint, Handler

HANG_UP = object()


def failure(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}, {}


class BatchHandler(Handler):
    def do_POST(self):
        if self.path.endswith("/chat/completions"):
            return super().do_POST()
        return self.serve(self.rfile.read(int(self.headers["Content-Length"])))

    def do_GET(self):
        self.serve(None)

    def serve(self, body):
        server, url = self.server, urlsplit(self.path)
        name, *ids = next(
            (name, *match.groups())
            for name, (is_post, pattern) in ROUTES.items()
            if is_post == (body is not None) and (match := re.fullmatch(pattern, url.path))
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
    "upload": (True, "/v1/files"),
    "create": (True, "/v1/batches"),
    "list": (False, "/v1/batches"),
    "retrieve": (False, r"/v1/batches/(\w+)"),
    "content": (False, r"/v1/files/(\w+)/content"),
    "create_messages": (True, "/v1/messages/batches"),
    "retrieve_messages": (False, r"/v1/messages/batches/(\w+)"),
    "message_results": (False, r"/v1/messages/batches/(\w+)/results"),
}


class Provider(Endpoint):
    """A batch moves on by one state at each poll, unless `is_held`.

    `endings` says how the next ones end: `(state, how many requests it has finished)`. `before`
    and `after` are told of each call, and may give a reply in place of the real one.
    """

    def __init__(self):
        super().__init__(BatchHandler)
        self.files, self.batches, self.lines = {}, {}, {}
        self.calls, self.endings = [], []
        self.is_held = False
        self.most_requests, self.most_bytes, self.most_queued = 50_000, 200_000_000, 10**9
        self.before = self.after = lambda name: None

    def sizes(self):
        return [len(lines) for lines in self.lines.values()]

    def submitted(self):
        """How often each last message has been."""
        lines = (line for some in self.lines.values() for line in some)
        bodies = (line.get("body") or line["params"] for line in lines)
        return Counter(body["messages"][-1]["content"] for body in bodies)

    def _file(self, content):
        self.files[name := f"file_{len(self.files)}"] = content
        return name

    def upload(self, request):
        header = f"Content-Type: {request['headers']['Content-Type']}\n\n".encode()
        parts = email.message_from_bytes(header + request["body"]).get_payload()
        form = {p.get_param("name", header="content-disposition"): p for p in parts}
        assert form["purpose"].get_payload() == "batch"
        content = form["file"].get_payload(decode=True)
        if len(content) > self.most_bytes:
            return failure(413, "The file is too large.")
        return 200, {"id": self._file(content), "object": "file"}, {}

    def _faults_of(self, lines):
        queued = sum(len(self.lines[n]) for n, b in self.batches.items() if "ended" not in b)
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
        lines = list(map(json.loads, self.files[given["input_file_id"]].splitlines()))
        assert given["completion_window"] == "24h" and len({n["custom_id"] for n in lines}) == len(
            lines
        )
        assert {(line["method"], line["url"]) for line in lines} == {("POST", given["endpoint"])}
        name, faults = f"batch_{len(self.batches)}", self._faults_of(lines)
        batch = given | {"id": name, "status": "validating", "created_at": int(time.time())}
        self.batches[name], self.lines[name] = batch, [] if faults else lines
        batch["errors"] = {"data": faults} if faults else None
        return 200, batch, {}

    def list(self, request):
        names = [*reversed(self.batches)]
        names = (
            names[names.index(after[0]) + 1 :]
            if (after := request["query"].get("after"))
            else names
        )
        page = [self.batches[name] for name in names[: min(int(request["query"]["limit"][0]), 100)]]
        return 200, {"object": "list", "data": page, "has_more": len(names) > len(page)}, {}

    def retrieve(self, request, name):
        if (batch := self.batches.get(name)) is None:
            return failure(404, "No such batch.")
        if batch["errors"]:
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
            batch[member] = self._file(text.encode()) if lines else None
        counts = {"completed": len(good), "failed": len(bad), "total": len(self.lines[batch["id"]])}
        batch |= {"status": state, "ended": True, "request_counts": counts}

    def content(self, request, name):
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
