"""A chat endpoint on loopback that misbehaves as it is told to."""

import json
import re
import threading
import time
import urllib.request
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evalckpt import Chat

CUT = object()


def reply(content, finish_reason="stop", tool_calls=None, **members):
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls, "refusal": None}
    choice = {"message": message, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "completion_tokens_details": {"audio": 0}}
    return 200, {"model": "served", "choices": [choice], "usage": usage, **members}, {}


def _google(status, name, message, *details):
    error = {"code": status, "message": message, "status": name, "details": list(details)}
    return status, [{"error": error}], {}


def _error(status, message, **members):
    return status, {"error": {"message": message, **members}}, {}


def gemini_quota(period):
    quota = {"violations": [{"quotaId": f"GenerateRequests{period}PerProjectPerModel"}]}
    message = "You exceeded your current quota, please check your plan and billing details."
    return _google(429, "RESOURCE_EXHAUSTED", message, quota, {"retryDelay": "0.01s"})


# How providers say that every request will fail, by a word of the advice that the user needs.
HOPELESS = {
    "OPENAI_API_KEY": {
        "gemini": _google(400, "INVALID_ARGUMENT", "Please pass a valid API key"),
        "gemini-old": _google(400, "INVALID_ARGUMENT", "Renew it.", {"reason": "API_KEY_INVALID"}),
        "gemini-leak": _google(403, "PERMISSION_DENIED", "Your API key was reported as leaked."),
        "gemini-none": _google(400, "INVALID_ARGUMENT", "Missing Authorization header."),
        "gemini-200": (200, *_google(400, "INVALID_ARGUMENT", "API key not valid.")[1:]),
        "xai": (400, {"code": "Invalid argument", "error": "Incorrect API key provided: s*"}, {}),
        "mistral": (401, {"detail": "Unauthorized"}, {}),
        "groq": _error(400, "Organization has been restricted.", code="organization_restricted"),
    },
    "model's name": {
        "gemini": _google(404, "NOT_FOUND", "models/m is not found for API version v1main"),
        "gemini-form": _google(400, "INVALID_ARGUMENT", "model: unexpected model name format"),
        "openrouter": _error(400, "m is not a valid model ID", code=400),
        "deepseek": _error(400, "Model Not Exist", code="invalid_request_error"),
        "groq": _error(400, "It is no longer supported.", code="model_decommissioned"),
        "mistral": (400, {"message": "Invalid model: m", "type": "invalid_model"}, {}),
        "xai": (400, {"code": "Invalid argument", "error": "Model not found: m"}, {}),
        "together": _error(400, "Unable to access it.", code="model_not_available"),
        "litellm": _error(400, "400: {'error': 'Invalid model name passed in model=m'}"),
    },
    "credit": {
        "gemini": _google(429, "RESOURCE_EXHAUSTED", "Your prepayment credits are depleted."),
        "gemini-daily": gemini_quota("PerDay"),
        "xai": (403, {"code": "No permission", "error": "Your team doesn't have any credits."}, {}),
        "deepseek": _error(402, "Insufficient Balance"),
        "openrouter": _error(403, "Key limit exceeded", code=403),
        "litellm": _error(400, "Budget has been exceeded!", type="budget_exceeded"),
    },
    "region": {
        "gemini": _google(400, "FAILED_PRECONDITION", "User location is not supported."),
    },
}


def _deltas(message):
    yield {"role": "assistant"}
    for name, value in message.items():
        if name == "tool_calls":
            for index, call in enumerate(value or ()):
                start = {**call, "index": index, "function": {**call["function"], "arguments": ""}}
                yield {name: [start]}
                for piece in call["function"]["arguments"]:
                    yield {name: [{"index": index, "function": {"arguments": piece}}]}
        elif name != "role":
            pieces = re.findall("(?s).{1,3}", value) if isinstance(value, str) else None
            yield from ({name: piece} for piece in pieces or [value])


def events_of(content, has_usage=True):
    """A reply as the events of a stream, the last of which is `[DONE]`."""
    pieces = []
    for index, choice in enumerate(content["choices"]):
        tokens = (choice.get("logprobs") or {}).get("content", ())
        pieces += ({"index": index, "delta": delta} for delta in _deltas(choice["message"]))
        pieces += (
            {"index": index, "delta": {}, "logprobs": {**choice["logprobs"], "content": [token]}}
            for token in tokens
        )
        pieces.append({"index": index, "delta": {}, "finish_reason": choice["finish_reason"]})
    events = [{**content, "choices": [piece], "usage": None} for piece in pieces]
    return [*events, *[{**content, "choices": []}] * has_usage, "[DONE]"]


def costing(usd):
    """An `answer` that gives the prompt in capitals, and states its own cost as a gateway does."""
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "cost": usd}
    return lambda body: reply(str(body["messages"][-1]["content"]).upper(), usage=usage)


def post(url, prompt, model="m"):
    """Ask a model with urllib, as a script that knows nothing of evalckpt does."""
    body = {"model": model, "messages": [{"role": "user", "content": str(prompt)}]}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def ask(url, prompt, model="m"):
    return post(url, prompt, model)["choices"][0]["message"]["content"]


def by_chat(url, prompt):
    return Chat("m", base_url=url).complete(prompt)["content"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append({**body, "key": self.headers["Authorization"]})
        self.server.times.append(time.monotonic())
        replies = self.server.replies
        planned = replies.pop(0) if replies else self.server.answer(body)
        if body.get("stream") and type(planned) is tuple and planned[0] == 200:
            has_usage = body.get("stream_options", {}).get("include_usage", False)
            if type(planned[1]) is dict and planned[1].get("choices") and self.server.streams:
                planned = events_of(planned[1], has_usage)
        return (
            self.send(planned) if planned is CUT or type(planned) is tuple else self.stream(planned)
        )

    def stream(self, events):
        """Send each event as it is made. At `CUT`, hang up in the middle of the body."""
        self.protocol_version = "HTTP/1.1"
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        with suppress(ConnectionError):
            for event in events:
                if event is CUT:
                    return
                text = event if type(event) is str else json.dumps(event, ensure_ascii=False)
                data = f": keep-alive\n\ndata: {text}\n\n".encode()
                self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

    def send(self, planned):
        status, content, headers = reply("cut") if planned is CUT else planned
        data = content.encode() if isinstance(content, str) else json.dumps(content).encode()
        self.send_response(status)
        usual = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data[:20] if planned is CUT else data)

    def log_message(self, *_):
        pass


class Endpoint(ThreadingHTTPServer):
    """It gives the `replies` in turn, and after them what `answer` makes of the request.

    A reply is a status with a body and headers, or the events of a stream.
    """

    request_queue_size = 256
    streams = True  # whether it heeds a request for a stream

    def __init__(self, handler=Handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.replies, self.requests, self.times = [], [], []
        self.answer = lambda body: reply(str(body["messages"][-1]["content"]).upper())
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def taken(self):
        """The requests since the last time."""
        requests, self.requests = self.requests, []
        return requests

    def prompts(self):
        """The last message of each request since the last time."""
        return [request["messages"][-1]["content"] for request in self.taken()]


def tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return reply(None, "tool_calls", [{"id": "c1", "type": "function", "function": function}])


class Limited:
    """An `answer` that takes so many requests a second and refuses the rest, with no headers."""

    def __init__(self, per_second, burst):
        self.refusals = 0
        self._per_second, self._burst = per_second, burst
        self._left, self._time, self._lock = burst, time.monotonic(), threading.Lock()

    def __call__(self, body):
        with self._lock:
            before, self._time = self._time, time.monotonic()
            self._left = min(self._left + (self._time - before) * self._per_second, self._burst)
            if self._left < 1:
                self.refusals += 1
                return 429, {"error": {"message": "Too many requests."}}, {}
            self._left -= 1
        time.sleep(0.05)
        return reply("ok")
