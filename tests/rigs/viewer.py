"""`evalckpt view` in a real process on loopback."""

import json
import sys
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlencode, urlsplit

# The page ignores keys that are typed while an earlier one has waited long for the server. That
# must not depend on how busy the machine is, so its clock moves only when a test sets `elapsed`.
_STOPPED_CLOCK = "window.elapsed = 0; performance.now = () => window.elapsed;"

# Playwright's `route` is of no use here: a busy browser may send a request before it takes effect.
_HOLD_REQUESTS = """(action) => {
  const send = window.fetch;
  const { promise: released, resolve } = Promise.withResolvers();
  const hold = { count: 0, changes: {} };
  hold.release = () => {
    window.fetch = send;
    resolve();
  };
  window.fetch = async (url, options) => {
    if (!url.startsWith(`api/${action}?`)) return send(url, options);
    hold.count += 1;
    await released;
    const body = options?.body && JSON.stringify({ ...JSON.parse(options.body), ...hold.changes });
    return send(url, { ...options, body });
  };
  return hold;
}"""


class HeldRequests:
    """Holds back a page's requests for an action until the end of the `with` block."""

    def __init__(self, page, action):
        self._page, self._hold = page, page.evaluate_handle(_HOLD_REQUESTS, action)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._hold.evaluate("(hold) => hold.release()")

    def wait_for_one(self):
        self._page.wait_for_function("(hold) => hold.count", arg=self._hold)

    def change_bodies(self, **changes):
        self._hold.evaluate("(hold, changes) => { hold.changes = changes; }", changes)


class Viewer:
    """Started by the fixture `script`, which also ends it."""

    def __init__(self, script, path, *flags, **options):
        command = [sys.executable, "-m", "evalckpt", "view", path, *(flags or ["--no-browser"])]
        self.process = script.spawn(*command, **options)
        self.address = self.process.stdout.readline().removesuffix("\n")
        assert self.address, self.process.communicate()
        parts = urlsplit(self.address)
        self.port, (self.token,) = parts.port, parse_qs(parts.query)["token"]

    def request(self, target, body=None, headers=None, **parameters):
        """Return the status, the headers and the text of the answer. A `body` makes it a POST."""
        query = urlencode({"token": self.token} | parameters)
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            method = "GET" if body is None else "POST"
            connection.request(method, f"{target}?{query}", body, headers or {})
            answer = connection.getresponse()
            return answer.status, answer.headers, answer.read().decode(errors="replace")

    def ask(self, action, **parameters):
        return json.loads(self.request(f"/api/{action}", **parameters)[2])

    def label(self, run="", **fields):
        kind = {"Content-Type": "application/json"}
        status, _, text = self.request("/api/label", json.dumps(fields), kind, run=run)
        return status, json.loads(text)

    @contextmanager
    def page(self, address="", width=1280, height=900):
        """The page in Chromium. An error in its script or a request elsewhere fails the block."""
        from tests.rigs import browser  # Not every environment has Playwright.

        size, noise, requests = {"width": width, "height": height}, [], []
        with browser.running() as chromium, chromium.new_context(viewport=size) as context:
            page = context.new_page()
            for event in ("pageerror", "dialog"):
                page.on(event, lambda happening: noise.append(happening))
            page.on("request", lambda request: requests.append(request.url))
            page.set_default_timeout(20_000)
            page.add_init_script(_STOPPED_CLOCK)
            page.goto(self.address + address)
            yield browser.settle(page)
        assert noise == []
        own = f"http://127.0.0.1:{self.port}/", "data:"
        assert [url for url in requests if not url.startswith(own)] == []
