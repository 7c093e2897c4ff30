"""The served page, in a real browser: labelling by keyboard, reviews and redrawing in place."""

from unittest.mock import ANY

import pytest

import evalckpt
from evalckpt.store.sampling import sample_rank
from tests.rigs.browser import keys, settle
from tests.rigs.endpoint import reply
from tests.rigs.viewer import HeldRequests, Viewer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("chromium")]


def judge(n, output):
    evalckpt.step("ponder", str, "secret step")
    return evalckpt.Score((n + evalckpt.current().repeat) % 2 == 0, "secret reason")


def judged(path, size=60, **keywords):
    scorers = {"ok": judge, "mark": lambda n, _: n % 5 + 1}
    return evalckpt.evaluate(
        path, range(size), "answer {}".format, key=int, scorers=scorers, version=1, **keywords
    )


def labels(path, score="ok"):
    results = evalckpt.open_run(path).values()
    return {one.key: one.labels[score] for one in results if score in one.labels}


def press(page, keys):
    """Press keys with no pause between them, and return the message that they lead to."""
    page.keyboard.type(keys)
    return settle(page).inner_text("#label-status")


def test_a_person_labels_by_keyboard(path, script):
    judged(path, 57)
    with Viewer(script, path).page("#key=48") as page:
        press(page, "ynny")
        assert page.inner_text("#opened") == "52"
        wanted = {48: True, 49: False, 50: False, 51: True}
        assert labels(path) == wanted

        assert "scorer disagrees: it gave yes" in press(page, "tnot any good\nn")
        assert evalckpt.open_run(path)[52].label_notes == {"ok": "not any good"}
        press(page, "tmeant for 53\njy")
        assert evalckpt.open_run(path)[54].label_notes == {}
        assert page.inner_text("#unsaved-notes") == 'Unsaved note for 53: "meant for 53".'
        assert press(page, "u") == "Undone for 54: it has no label, as before."
        assert page.inner_text("#opened") == "54"
        press(page, "ky")
        assert evalckpt.open_run(path)[53].label_notes == {"ok": "meant for 53"}
        assert page.inner_text("#unsaved-notes") == ""
        press(page, "uk")
        assert "note: not any good" in page.inner_text(".judgement")
        press(page, "x")
        assert labels(path) == wanted
        assert "not a value of ok" in press(page, "7") and labels(path) == wanted

        page.select_option("#score", "mark")
        press(settle(page), "40v7,5\n")
        assert labels(path, "mark") == {52: 4, 53: 0, 54: 7.5}
        page.select_option("#score", label="a new score…")
        page.keyboard.type("polite\n")
        settle(page).click("#label-values button:has-text('yes')")
        assert "That was the last" in press(settle(page), "ny")
        assert labels(path, "polite") == {55: True, 56: False} and labels(path) == wanted


def test_undo_keeps_a_colleagues_later_label_and_escape_waits_for_keys_typed_ahead(path, script):
    judged(path, 10)
    with Viewer(script, path).page("#key=0") as page:
        press(page, "yy")
        evalckpt.label(path, "ok", {1: True}, notes={1: "theirs"})
        assert "has been labelled again since" in press(page, "u")
        assert press(page, "u") == "Undone for 0: it has no label, as before."
        assert labels(path) == {1: True}
        assert evalckpt.open_run(path)[1].label_notes == {"ok": "theirs"}

        with HeldRequests(page, "label"):
            page.keyboard.type("nynyn")
            page.keyboard.press("Escape")
        assert not settle(page).is_visible("#detail")
        assert labels(path) == {0: False, 1: True, 2: False, 3: True, 4: False}


def test_a_label_shows_only_once_confirmed_and_an_error_stops_the_move(path, script):
    judged(path, 5)
    with Viewer(script, path).page("#key=0") as page:
        with HeldRequests(page, "label") as held:
            page.keyboard.type("tmy note\nntnext note\ny")
            held.wait_for_one()
            assert page.inner_text("#label-status") == "Saving…"
            assert "label" not in page.inner_text("#detail") + page.inner_text("#examples")
            # The output is no longer the one that was on the screen.
            held.change_bodies(output_hash="0")
        message = settle(page).inner_text("#label-status")
        assert "was not saved" in message and "2 later keys had no effect" in message
        assert 'The note "next note" was not saved' in message
        assert page.inner_text("#opened") == "0" and labels(path) == {}

        with HeldRequests(page, "label") as held:
            page.keyboard.type("ny")
            held.wait_for_one()
            page.click("#examples tbody a >> nth=3")
        settle(page)
        assert labels(path) == {0: False} and page.inner_text("#opened") == "3"
        assert evalckpt.open_run(path)[0].label_notes == {"ok": "my note"}

        # The reader clicks elsewhere before the example that a key waits for is on the screen.
        with HeldRequests(page, "page") as held:
            page.keyboard.type("kn")
            held.wait_for_one()
            page.click("#examples tbody a >> nth=1")
        assert settle(page).inner_text("#opened") == "1" and labels(path) == {0: False}

        # The reader presses a key while the example that was clicked is not yet on the screen.
        with HeldRequests(page, "page"):
            page.click("#examples tbody a >> nth=4")
            page.keyboard.type("n")
        assert "no effect" in settle(page).inner_text("#label-status")
        assert labels(path) == {0: False}

        # A note that the page shows with escapes stays as it is.
        evalckpt.label(path, "ok", {4: True}, notes={4: "a\x1b\r\nb"})
        page.wait_for_selector("#detail :text('note:')")
        press(page, "xun")
        result = evalckpt.open_run(path)[4]
        assert (result.labels, result.label_notes) == ({"ok": False}, {"ok": "a\x1b\r\nb"})


def test_a_key_that_is_pressed_again_for_a_slow_server_labels_no_other_example(path, script):
    judged(path, 5)
    with Viewer(script, path).page("#key=0") as page:
        with HeldRequests(page, "label") as held:
            page.keyboard.type("n")
            held.wait_for_one()
            page.evaluate("window.elapsed += 2000")
            page.keyboard.type("n")
            assert "The server is slow" in page.inner_text("#label-status")
        assert settle(page).inner_text("#opened") == "1" and labels(path) == {0: False}


@pytest.mark.parametrize("bursts", [["3.25"], ["3", ",", "2", "5"]], ids=["quickly", "slowly"])
def test_the_digits_after_a_decimal_point_label_no_other_example(path, script, bursts):
    judged(path, 5)
    with Viewer(script, path).page("#key=0&score=mark") as page:
        messages = [press(page, burst) for burst in bursts]
        assert "Press v before a number" in messages[-1] and labels(path, "mark") == {0: 3}
        press(page, "uv3.25\n4")
        assert labels(path, "mark") == {0: 3.25, 1: 4}


def test_a_review_goes_in_sample_order_and_hides_the_verdict_until_the_label(path, script):
    judged(path, 6, repeats=2)
    order = sorted(range(6), key=sample_rank)
    evalckpt.label(path, "ok", {(order[0], 0): True, (order[3], 0): True, (order[2], 1): True})
    with Viewer(script, path).page("#show=no:ok&q=answer") as page:
        page.click("#review")
        assert keys(page) == list(map(str, order))
        for key in (order[1], order[2], order[4]):
            assert page.inner_text("#opened") == str(key)
            assert page.locator(".repeats button").all_inner_texts() == ["repeat 0", ANY]
            assert page.inner_text(".repeats [aria-pressed=true]") == "repeat 0"
            assert "secret" not in page.text_content("#detail")
            # A later repeat of `order[2]` has a label, which is shown.
            for part in ("#detail", "#examples [aria-current]") if key != order[2] else ():
                assert page.locator(f"{part} :is(.chip, .good, .bad)").count() == 0
            assert not page.is_visible("header") and not page.is_visible("#controls")
            assert ("disagrees" if key % 2 else "scorer agrees") in press(page, "y")
        press(page, "k")
        assert "secret reason" in page.inner_text("#detail")
        assert "That was the last" in press(page, "jn")
        assert "no effect" in press(page, "y")
        assert labels(path)[order[5]] is False
        page.keyboard.press("Escape")
        assert settle(page).is_visible("header") and not page.is_visible("dialog")
        page.click("#review")
        assert "No finished example is left" in settle(page).inner_text("#reviewing")


def test_a_judge_is_labelled_on_its_own_scale_and_never_for_an_unread_output(
    path, script, endpoint
):
    endpoint.answer = lambda _: reply("secret reason\nVerdict: A")
    examples = [{"id": key, "question": "Why?", "answer": 104} for key in (7, " 7", "b", "c")]
    evalckpt.evaluate(path / "old", examples, lambda _: "the old words", key="id")
    scorers = {
        "five": evalckpt.Judge(lambda _: "Verdict: 2", "Good?", scale=(1, 5)),
        "ten": evalckpt.Judge(lambda _: "Verdict: 2", "Good?", scale=(0, 10)),
        "wins": evalckpt.Judge(
            evalckpt.Chat("m", base_url=endpoint.url), "Better?", against=path / "old"
        ),
    }

    def run(output, **keywords):
        keywords |= {"key": "id", "scorers": scorers, "version": output}
        return evalckpt.evaluate(path / "new", examples, lambda _: output, **keywords)

    def buttons():
        return page.locator("#label-values button").all_inner_texts()

    run("read **this** now")
    with Viewer(script, path).page("#run=new&key=7&score=five&q=**this**") as page:
        assert keys(page) == ["7", '" 7"', "b", "c"]
        assert page.locator("#detail mark").all_inner_texts()[:3] == ["**", "this", "**"]
        assert buttons() == ["1", "2", "3", "4", "5"]
        for typed in ("0", "v0,5\n", "v1,000\n", "v3,5,1\n", "-3\n"):
            assert "from 1 to 5" in press(page, typed)
        press(page, "v3,5\n")
        page.select_option("#score", "ten")
        press(settle(page), "10\n1\n")
        assert labels(path / "new", "five") == {7: 3.5}
        assert labels(path / "new", "ten") == {" 7": 10, "b": 1}

        # The reader leaves for the front page while a label is being saved.
        with HeldRequests(page, "label") as held:
            page.keyboard.type("9\n")
            held.wait_for_one()
            page.click("#back")
            page.wait_for_selector("main", state="hidden")
        settle(page).evaluate("location.hash = 'run=new&review=wins&key=b'")
        assert "the old words" in settle(page).inner_text("#detail")
        assert buttons() == ["w win", "= tie", "l loss"]
        assert "secret" not in page.text_content("#detail")
        assert "Reference, from the inputanswer: 104" in page.text_content("#detail")

        press(page, "tabout the first output\n")
        run("another output", on_change="update")
        page.wait_for_selector("section:has-text('the old words'):has-text('another output')")
        assert "just changed b" in page.inner_text("#label-status")
        assert "no effect" in press(page, "l") and labels(path / "new", "wins") == {}
        assert "press t and Enter" in page.inner_text("#unsaved-notes")
        assert "wins loss. The scorer disagrees: it gave tie" in press(page, "l")
        result = evalckpt.open_run(path / "new")["b"]
        assert (result.labels, result.label_notes) == ({"wins": 0}, {})


WHAT_THE_READER_SEES = """() => [
  document.querySelector("#examples [aria-current]").getBoundingClientRect().top,
  document.querySelector("#detail details").getBoundingClientRect().top,
  document.querySelector("#detail details").open,
  document.querySelector("header details").open,
  getSelection().toString(),
  document.activeElement.outerHTML,
  note.value,
].map((value) => typeof value === "number" ? Math.round(value / 3) : value)"""


def test_a_change_appears_without_moving_what_the_reader_looks_at(path, script):
    def task(n):
        evalckpt.step("first", str, "<think>a plan</think>" + "line\n" * 20)
        evalckpt.step("second", str, "more\n" * 90)
        if n == 20 and not may_finish:
            raise KeyboardInterrupt
        return "the end"

    def run():
        scorers = {"ok": lambda n, _: evalckpt.Score(True, "why\n" * 9)}
        evalckpt.evaluate(path, range(40), task, key=int, scorers=scorers, version=1)

    may_finish = False
    with pytest.raises(KeyboardInterrupt):
        run()
    with Viewer(script, path).page("#key=20") as page:
        assert "so far: " in page.inner_text("#examples [aria-current]")
        assert "a plan" in page.text_content("#detail")
        page.evaluate("document.querySelector('header details').open = true")
        page.fill("#note", "half a thou")
        page.click("#detail summary")
        page.locator("#detail details .text").select_text()
        page.evaluate("detail.scrollTop = 100")
        page.locator("#examples [aria-current]").evaluate("row => row.scrollIntoView()")
        before, heading = page.evaluate(WHAT_THE_READER_SEES), page.inner_text("header")
        assert before[2:4] == [True, True] and "a plan" in before[4]
        may_finish = True
        run()
        page.wait_for_selector("#examples tbody tr:last-child :text('the end')")
        page.wait_for_selector("header :text('40 of 40')")
        assert page.evaluate(WHAT_THE_READER_SEES) == before
        assert "the end" in page.inner_text("#detail") and page.inner_text("header") != heading

        page.click("#close")
        settle(page).click("#show")
        options = page.inner_text("#show")
        evalckpt.label(path, "ok", {0: False})
        page.wait_for_selector(".chip:text('label')")
        assert page.evaluate("show.matches(':open')") and page.inner_text("#show") == options
        page.keyboard.press("Escape")
        page.focus("#search")
        assert "has a label" in page.inner_text("#show")

        page.context.set_offline(True)
        page.wait_for_selector("#notice:text('does not answer')")
        evalckpt.label(path, "ok", {0: None})
        page.context.set_offline(False)
        page.wait_for_selector(".chip:text('label')", state="detached")
        assert not page.is_visible("#notice")
