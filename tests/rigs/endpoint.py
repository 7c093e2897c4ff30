"""A chat endpoint on loopback that misbehaves as it is told to."""

import json
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evalckpt import Chat

CUT = object()


def reply(content, finish_reason="stop", tool_calls=None, **members):
    message = {"role": "assistant", "content": content, "tool_calls": tool_calls, "refusal": None}
    choice = {"message": message, "finish_reason": finish_reason}
    usage = {"prompt_tokens": 5, "completion_tokens": 2, "completion_tokens_details": {"audio": 0}}
    return 200, {"model": "served", "choices": [choice], "usage": usage, **members}, {}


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
        self.send(planned)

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
    """It gives the `replies` in turn, and after them what `answer` makes of the request."""

    request_queue_size = 256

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

    def __init__(self, per_second, burst, seconds=0.05):
        self.refusals = 0
        self._per_second, self._burst, self._seconds = per_second, burst, seconds
        self._left, self._time, self._lock = burst, time.monotonic(), threading.Lock()

    def __call__(self, body):
        with self._lock:
            before, self._time = self._time, time.monotonic()
            self._left = min(self._left + (self._time - before) * self._per_second, self._burst)
            if self._left < 1:
                self.refusals += 1
                return 429, {"error": {"message": "Too many requests."}}, {}
            self._left -= 1
        time.sleep(self._seconds)
        return reply("ok")
