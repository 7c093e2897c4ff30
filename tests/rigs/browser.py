"""A real Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.rigs import needs

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


_browsers = []  # the Chromium that is running, if any


@contextmanager
def running():
    """Keep one Chromium running for all pages that are opened within the block."""
    if _browsers:
        yield _browsers[0]
        return
    program = needs.program("chromium", "chromium-browser", "google-chrome")
    flags = [*QUIET, "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        _browsers.append(playwright.chromium.launch(executable_path=program, args=flags))
        try:
            yield _browsers[0]
        finally:
            _browsers.pop().close()


@contextmanager
def opened(file, width=1280, height=900, scheme="light", address=""):
    """The page. Any console message, error, dialog or request fails the block."""
    size = {"width": width, "height": height}
    with running() as browser, browser.new_context(viewport=size, color_scheme=scheme) as context:
        page = context.new_page()
        noise, requests = [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda happening: noise.append(happening))
        page.on("request", lambda request: requests.append(request.url))
        page.set_default_timeout(20_000)
        page.goto(file.as_uri() + address)
        settle(page)
        yield page
    assert noise == []
    assert {url.partition("#")[0] for url in requests if not url.startswith("data:")} == {
        file.as_uri()
    }


# Playwright's own waits look less and less often, up to half a second apart.
_UNTIL_IDLE = """async () => {
  const deadline = Date.now() + 20_000;
  do {
    if (Date.now() > deadline) throw new Error("The page is still busy.");
    await new Promise((done) => setTimeout(done, 5));
  } while (document.querySelector("[aria-busy=true]"));
}"""


def settle(page):
    """Wait until the page has drawn what its address asks for."""
    page.evaluate(_UNTIL_IDLE)
    return page


def keys(page):
    return settle(page).locator("#examples tbody td:first-child").all_inner_texts()


def choose(page, **labels):
    for name, label in labels.items():
        settle(page).select_option(f"#{name}", label=label)
    return settle(page)


def search(page, words):
    settle(page).fill("#search", words)
    return settle(page)
