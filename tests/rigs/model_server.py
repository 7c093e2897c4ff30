"""A stand-in on loopback for every API that is recorded.

No two replies are the same, so a replayed reply can be told from a new one.
"""

import json
import re
import threading
import uuid
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.rigs.model_replies import Answer, reply_to, whole

SECRET_HEADER = "made-up-secret-of-the-server"
_TOOL_RESULT = re.compile(
    '"role": ?"tool"|tool_result|function_call_output|function_?[rR]esponse|toolResult'
)


class ModelServer(ThreadingHTTPServer):
    """`requests` has the body of each request, and `replies` the body that was meant for it."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.replies, self.answers, self.headers = [], [], [], []
        self.connections = 0
        self.thought, self.is_cut_off = "", False
        self.calls_tool = False  # whether it does so even if no tool is offered
        self.status = 200
        self.body = None  # a `Body` to send in place of an answer
        self.compresses = False  # for a client that accepts gzip
        self.cut_after = None  # how many chunks it sends before it hangs up; 0 for not even a head
        self.gate = None  # an event that a stream waits for after its first chunk
        self.has_waited_in_vain = False
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        if self.gate:
            self.gate.set()
        self.shutdown()
        self.server_close()

    def reply(self, path, sent):
        if self.status != 200:
            return whole({"error": {"message": "It went wrong."}, "message": "It went wrong."})
        if self.body:
            return self.body
        try:
            self.answers.append(answer := self._answer_to(sent.decode()))
            return reply_to(path, json.loads(sent), answer)
        except (AttributeError, LookupError, RecursionError, StopIteration, ValueError):
            return whole({"other": uuid.uuid4().hex})

    def _answer_to(self, sent):
        """It calls the tool `search` once, if that is offered."""
        text = f"Answer é {uuid.uuid4().hex[:8]}"
        if "<answer>" in sent:  # DSPy asks for its fields between tags.
            text = f"<answer>\n{text}\n</answer>"
        is_offered = '"search"' in sent and not _TOOL_RESULT.search(sent)
        tool = "search" if is_offered or self.calls_tool else ""
        return Answer(text, self.thought, tool, self.is_cut_off)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections += 1
        with suppress(ConnectionError):
            super().handle()

    def _received(self):
        if self.headers["transfer-encoding"] != "chunked":
            return self.rfile.read(int(self.headers["content-length"] or 0))
        data = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            data += chunk
        return data

    def do_POST(self):
        server, sent = self.server, self._received()
        content_type, chunks = server.reply(self.path, sent)
        server.requests.append(sent)
        server.headers.append(self.headers)
        server.replies.append(b"".join(chunks))
        if server.cut_after is not None:
            self.close_connection = True
        if server.cut_after == 0:
            return
        self.send_response(server.status)
        self.send_header("content-type", content_type)
        self.send_header("set-cookie", f"session={SECRET_HEADER}")
        if server.compresses and "gzip" in self.headers.get("accept-encoding", ""):
            self.send_header("content-encoding", "gzip")
            packer = zlib.compressobj(wbits=31)
            chunks = [packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH) for chunk in chunks]
            chunks[-1] += packer.flush()
        if len(chunks) == 1:
            self.send_header("content-length", str(len(chunks[0])))
            self.end_headers()
            self.wfile.write(chunks[0][:-9] if server.cut_after else chunks[0])
        else:
            self.send_header("transfer-encoding", "chunked")
            self.end_headers()
            self._stream([*chunks, b""][: server.cut_after])

    do_GET = do_PUT = do_POST

    def _stream(self, chunks):
        server = self.server
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            if server.gate and not server.gate.wait(20):
                server.has_waited_in_vain = True
                server.gate.set()
