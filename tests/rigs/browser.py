"""A real Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.rigs import needs

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def opened(file, width=1280, height=900):
    """The page. Any console message, error, dialog or request fails the block."""
    program = needs.program("chromium", "chromium-browser", "google-chrome")
    flags = [*QUIET, "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(viewport={"width": width, "height": height})
        noise, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: noise.append(happening))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        yield page
        browser.close()
    assert noise == []
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
