"""A real browser watches a run that is at work."""

import pytest
from playwright.sync_api import expect

from tests.rigs import browser
from tests.rigs.processes import finish
from tests.rigs.viewer import Viewer

# Each example makes one step, and then waits for a file such as `up to 30` that lets it finish.
PROGRAM = """
    def think(n):
        return f"thought {n}"

    def task(n):
        evalckpt.step("think", think, n)
        while not any(n < int(name[6:]) for name in os.listdir() if name.startswith("up to ")):
            time.sleep(0.01)
        return "\\n\\n".join(f"paragraph {line} of answer {n}" for line in range(80))

    evalckpt.evaluate("run", range(60), task, key=int, scorers={"ok": lambda n, _: n % 4 > 0})
"""
PLACE = """() => [
    location.hash,
    getSelection().toString(),
    document.activeElement.id,
    ...[document.querySelector('#examples tr[data-key="20"]'), window.read].map(
        (element) => element.isConnected && Math.round(element.getBoundingClientRect().top)
    ),
]"""


@pytest.mark.slow
def test_a_page_follows_a_kill_and_a_resume_and_keeps_the_readers_place(script, chromium):
    def heading_has(words):
        expect(page.locator("body > header")).to_contain_text(words, timeout=20_000)

    script.write(PROGRAM)
    with Viewer(script, "run").page() as page:
        heading_has("There is no run at run yet")
        (script.folder / "up to 30").touch()
        child = script.start()
        heading_has("30 of 60 done")
        heading_has("running")
        page.evaluate("location.hash = 'key=30'")
        expect(page.locator("#detail")).to_contain_text("thought 30")

        page.evaluate("location.hash = 'key=20'")
        paragraph = page.locator("#detail").get_by_text("paragraph 50 of answer 20")
        paragraph.evaluate(
            "(p) => { window.read = p; p.scrollIntoView(); getSelection().selectAllChildren(p); }"
        )
        place = browser.settle(page).evaluate(PLACE)
        assert "paragraph 50" in place[1] and page.evaluate("scrollY") > 0

        (script.folder / "up to 40").touch()
        heading_has("40 of 60 done")
        child.kill()
        heading_has("interrupted")
        assert browser.settle(page).evaluate(PLACE) == place

        (script.folder / "up to 60").touch()
        finish(script.start())
        heading_has("45 of 60 (75.0%)")
        expect(page.locator('#examples tr[data-key="49"]')).to_contain_text("of answer 49")
        assert browser.settle(page).evaluate(PLACE) == place
