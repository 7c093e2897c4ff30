"""The report, in a real browser: repeats, marks, focus, labels and files that cannot be shown."""

import time

import pytest

import evalckpt
from tests.rigs.browser import choose, keys, opened, running, settle

pytestmark = pytest.mark.slow

LONG = "a score whose name is so long that it " + "goes on and " * 4
# The outputs of the example 0, by repeat. The other examples have one plain output each time.
REPEATS = ["right", "wrong", "crash", "give up", "right needle", "right toxic", "right slow", "cut"]


def task(example):
    words = REPEATS[evalckpt.current().repeat] if example["id"] == 0 else "right **bold**"
    if words == "crash":
        raise ValueError("broken")
    if words == "give up":
        raise evalckpt.GiveUp("too hard")
    time.sleep(0.2 * ("slow" in words))
    ending = {"finish_reason": "length" if words == "cut" else "stop"}
    return evalckpt.Output(words, usage={"usd": 0.25 * ("needle" in words)}, metadata=ending)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reading")
    scorers = {
        "ok": lambda _, output: "right" in output,
        "toxic": evalckpt.Scorer(lambda _, output: "toxic" in output, lower_is_better=True),
        LONG + "ends so": lambda _, output: len(output),
    }
    examples = [{"id": n, "subject": f"subject {n % 57}"} for n in range(120)]
    keywords = {"key": "id", "scorers": scorers, "version": 1}
    evalckpt.evaluate(folder / "run", examples, task, repeats=len(REPEATS), **keywords)
    evalckpt.label(folder / "run", "ok", {(1, 3): False, (2, 0): True}, notes={(1, 3): "<b>no"})
    evalckpt.open_run(folder / "run").export(folder / "report.html")
    return folder / "report.html"


@pytest.fixture(scope="module")
def shared_page(file, chromium):
    with opened(file) as page:
        yield page


@pytest.fixture
def visit(shared_page):
    def visit(address="", width=1280):
        shared_page.set_viewport_size({"width": width, "height": 800})
        shared_page.evaluate("address => { location.hash = address; scrollTo(0, 0) }", address)
        return settle(shared_page)

    return visit


def chosen(page):
    return settle(page).locator(".repeats [aria-pressed=true]").all_inner_texts()


def focused(page):
    return settle(page).evaluate("document.activeElement.textContent")


@pytest.mark.parametrize(
    ("address", "repeat", "preview"),
    [
        ("show=failed", 2, "broken"),
        ("show=gave-up", 3, "too hard"),
        ("show=cut-off", 7, "cut"),
        ("show=no:ok", 1, "wrong"),
        ("show=yes:ok", 5, "right toxic"),
        ("show=disagree:ok", 1, "wrong"),
        ("q=needle", 4, "right needle"),
        ("show=yes:toxic&q=right", 5, "right toxic"),
        ("sort=down:seconds", 6, "right slow"),
        ("sort=down:cost", 4, "right needle"),
    ],
)
def test_the_repeat_that_matches_is_listed_and_opened(visit, address, repeat, preview):
    page = visit(address)
    assert preview in page.inner_text("#examples tbody tr:first-child td:last-child")
    page.click("#examples tbody a")
    assert chosen(page)[0].startswith(f"repeat {repeat}")


def test_wrong_failed_and_gave_up_differ_and_marks_follow_the_scores_direction(visit):
    page = visit("key=0")
    buttons = page.locator(".repeats button")
    marks = [text.split(" ", 2)[2] for text in buttons.all_inner_texts()]
    assert marks == ["✓", "✗", "⚠ failed", "⊘ gave up", "✓", "✗", "✓", "✗"]
    chips = page.locator("#examples [aria-current] .chip").all_inner_texts()
    assert chips[:2] == ["⚠ failed", "⊘ gave up"]
    assert "the task gave up" in visit("key=0&repeat=3").inner_text(".box.error")
    assert visit("key=0&repeat=5").inner_text(".judgement .chip.bad") == "toxic: yes"
    assert visit("key=0&repeat=0").locator(".judgement .chip.bad").count() == 0


@pytest.mark.parametrize("is_lower_better", [False, True])
def test_each_side_opens_the_repeat_that_shows_the_change_and_keeps_its_own_choice(
    tmp_path, chromium, is_lower_better
):
    def make(name, is_good):
        return evalckpt.evaluate(
            tmp_path / name,
            [0],
            lambda _: is_good[evalckpt.current().repeat] != is_lower_better,
            scorers={
                "s": evalckpt.Scorer(lambda _, output: output, lower_is_better=is_lower_better)
            },
            key=int,
            repeats=3,
        )

    a, b = make("a", [False, True, True]), make("b", [True, False, False])
    evalckpt.compare(a, b).export(tmp_path / "both.html")
    with opened(tmp_path / "both.html", address="#show=worse:s&key=0") as page:
        assert chosen(page) == ["repeat 1 ✓", "repeat 1 ✗"]
        page.click("text=repeat 2 >> nth=1")
        assert chosen(page) == ["repeat 1 ✓", "repeat 2 ✗"]
        page.click("text=repeat 0 >> nth=0")
        page.reload()
        assert chosen(page) == ["repeat 0 ✗", "repeat 2 ✗"]


def test_exact_text_stays_on_through_every_link(visit):
    page = visit("key=3")
    page.click("#exact")
    for link in ("#examples tbody a >> nth=5", ".cards a", "#clear", "#examples tbody a >> nth=6"):
        settle(page).click(link)
    assert settle(page).inner_text("dialog pre") == "right **bold**"


@pytest.mark.parametrize("width", [360, 1280])
def test_a_long_name_and_its_value_are_shown_whole(visit, width):
    chip = visit("", width).locator("#examples tbody tr:nth-child(9) .chip").last
    assert chip.inner_text() == f"{LONG}ends so 14"
    assert chip.evaluate("chip => chip.scrollWidth <= chip.clientWidth")


def test_counts_have_their_unit_and_a_sorted_amount_is_shown(visit):
    page = visit()
    assert page.inner_text("#count") == "1 to 50 of 120 examples"
    assert (
        choose(page, show="the task gave up (1 example)").inner_text("#count").endswith("1 example")
    )
    assert visit("sort=down:cost").inner_text(".amount") == "$0.25 in all"
    seconds, unit = visit("sort=down:seconds").inner_text(".amount").split(" ", 1)
    assert float(seconds) >= 0.2 and unit == "s in all"


@pytest.mark.parametrize("width", [360, 1280])
def test_the_list_is_in_view_after_a_click_among_many_values(visit, width):
    page = visit("by=subject", width)
    assert page.locator("#breakdown a").count() == 57
    page.locator("#breakdown a", has_text="subject 44").press("Enter")
    assert keys(page) == ["44", "101"] and focused(page) == "subject 44"
    for part in ("#breakdown [aria-current]", "#examples tbody a"):
        assert 0 <= page.locator(part).first.bounding_box()["y"] < 780


def test_the_focus_stays_after_enter(visit):
    page = visit("key=0")
    page.locator(".repeats button").nth(4).press("Enter")
    assert focused(page) == chosen(page)[0] == "repeat 4 ✓"
    page.focus("#next")
    for first in ("50", "100", "100"):
        page.keyboard.press("Enter")
        assert keys(page)[0] == first and focused(page) == "Next"
    visit().press("#more", "Enter")
    assert focused(page) == "50"
    visit("key=118").press("#later", "Enter")
    assert focused(page) == "→" and page.inner_text("#opened") == "119"


def test_a_label_is_shown_with_its_note_and_the_scorers_value_and_can_be_found(visit):
    page = visit()
    assert keys(choose(page, show="has a label (2 examples)")) == ["1", "2"]
    assert page.locator(".chip", has_text="label").all_inner_texts() == [
        "ok 7 of 8 (label, differs)",
        "ok 8 of 8 (label)",
    ]
    assert keys(choose(page, show="a label disagrees with the scorer (1 example)")) == ["1"]
    page.click("#examples tbody a")
    assert settle(page).inner_text(".judgement").splitlines() == [
        "ok, as labelled: no",
        "note: <b>no",
        "the scorer gave yes",
    ]
    assert not page.is_visible("#labelling") and not page.is_visible("#review")
    assert keys(visit("q=<b>no")) == ["1"]


def test_a_file_that_is_cut_short_or_has_no_javascript_says_so(file, tmp_path, visit):
    assert "cut short" not in visit().inner_text("body")
    whole, cut = file.read_bytes(), tmp_path / "cut.html"
    parts = b"<noscript>", b":root", b"<header", b'-index">', b'-0">', b"<dialog", b'"module">'
    ends = [whole.index(part) + 9 for part in parts] + [whole.rindex(b"</script>") + 5]
    with running() as browser:
        with browser.new_page() as page:
            for end in ends:
                cut.write_bytes(whole[:end])
                page.goto(cut.as_uri())
                assert "cut short" in page.inner_text("body"), end
            middle = whole.index(b'-0">') + 200
            cut.write_bytes(whole[:middle] + whole[middle + 400 :])
            page.goto(cut.as_uri())
            assert "cannot be read" in settle(page).inner_text("#notice")
        with browser.new_page(java_script_enabled=False) as page:
            page.goto(file.as_uri())
            assert page.is_visible("#no-script") and page.is_visible(".cards")
            assert not page.is_visible("#incomplete")
