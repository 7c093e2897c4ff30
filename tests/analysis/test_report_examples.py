"""One example in the report, in a real browser: conversations, Markdown, images and room."""

import io
from base64 import b64encode
from random import Random

import numpy as np
import pytest
from PIL import Image

import evalckpt
from evalckpt.analysis.report import capacity
from tests.rigs.browser import choose, keys, opened, search, settle
from tests.rigs.endpoint import reply, tool_call
from tests.rigs.evals import Eval, rows

slow = pytest.mark.slow

HOSTILE = (
    '</script><script>alert(1)</script><img src="x.png" onerror="alert(2)"><!-- $books $script'
)
MARKDOWN = "**b** [a](javascript:alert(3)) ![i](http://example.invalid/i.png) "
MARKDOWN += f"<http://example.invalid> {HOSTILE}"
COLOURS = "node => (style => [style.color, style.backgroundColor])(getComputedStyle(node))"
GAP_AFTER_LAST_LINE = """node => {
  const range = new Range();
  range.selectNode(node.lastChild);
  return node.getBoundingClientRect().right - [...range.getClientRects()].at(-1).right;
}"""


@pytest.fixture
def file(tmp_path, chromium):
    return tmp_path / "report.html"


@pytest.fixture
def report(path, file):
    def report(*outputs):
        evalckpt.evaluate(
            path, range(len(outputs)), lambda n: outputs[n], key=int, version=1
        ).export(file)
        return opened(file, address="#key=0")

    return report


def headings(page):
    return page.locator("dialog .box > :first-child bdi").all_text_contents()


@slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("width", [360, 1280])
def test_hostile_text_stays_text_everywhere_and_the_page_fits(tmp_path, file, width, scheme):
    call = {"id": HOSTILE, "function": {"name": HOSTILE, "arguments": HOSTILE}}
    said = [
        {
            "role": HOSTILE,
            "name": HOSTILE,
            "content": MARKDOWN,
            "reasoning": HOSTILE,
            "tool_calls": [call],
        }
    ]
    svg = b'<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9">'
    svg += b"<script>alert(4)</script></svg>"

    def task(example):
        evalckpt.step(HOSTILE, str, MARKDOWN)
        if example["id"] == 1:
            raise ValueError(HOSTILE)
        value = {HOSTILE: HOSTILE + "\x1b\ud800", "said": said, "drawing": svg}
        return evalckpt.Output(value, usage={HOSTILE: 1}, metadata={HOSTILE: MARKDOWN})

    def refuse(*_):
        raise ValueError(HOSTILE)

    scorers = {
        HOSTILE: lambda e, o: evalckpt.Score(0.5, MARKDOWN),
        "__proto__": lambda e, o: None,
        "r": refuse,
    }
    examples = [
        {"id": key, "target": HOSTILE, HOSTILE: HOSTILE * (key == 1)}
        for key in (HOSTILE, 1, "x" * 500, 2)
    ]
    keywords = {"key": "id", "scorers": scorers, "metrics": {HOSTILE + "!": refuse}, "version": 1}
    run = evalckpt.evaluate(
        tmp_path / "suite/<i>'\"",
        examples,
        task,
        config={"model": HOSTILE, "task": HOSTILE},
        **keywords,
    )
    for shown in (run, evalckpt.compare(run, run), evalckpt.find_runs(tmp_path / "suite").table()):
        shown.export(file)
        with opened(file, width, scheme=scheme) as page:
            if page.is_visible("#front"):
                page.click("#front a")
            settle(page).select_option("#by", index=1)
            assert keys(choose(page, show="the task failed (1 example)")) == ["1"]
            assert HOSTILE in page.inner_text("#examples tbody")
            page.evaluate("for (const d of document.querySelectorAll('details')) d.open = true")
            search(choose(page, show="all examples"), "</script> (1)")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.locator("#examples tbody a").first.press("Enter")
            assert HOSTILE + "\\x1b\\ud800" in settle(page).inner_text("dialog")
            assert page.evaluate("detail.scrollWidth <= detail.clientWidth")
            assert (
                page.locator("dialog a, img:not([src^=data])").count()
                == 0
                < page.locator("img").count()
            )
            ink, paper = page.locator("dialog").evaluate(COLOURS)
            assert (int(ink[4:].split(",")[0]) > 200 > int(paper[4:].split(",")[0])) == (
                scheme == "dark"
            )


@slow
def test_an_agents_steps_read_as_turns_and_a_failure_shows_how_far_it_got(path, file, endpoint):
    endpoint.answer = lambda body: (
        reply("It is 4.") if body["messages"][1:] else tool_call("add", a=2)
    )
    chat = evalckpt.Chat("m", base_url=endpoint.url, price={"input": 1e5, "output": 0})

    def agent(example):
        messages = [{"role": "user", "content": "2 + 2?"}]
        messages.append(chat.complete(messages))
        total = evalckpt.step("add", lambda: 4) / example["id"]
        return chat.complete([*messages, {"role": "tool", "content": str(total)}])["content"]

    scorers = {"ok": evalckpt.Match("number", "answer"), "judge": lambda *_: {}["verdict"]}
    examples = [{"id": n, "answer": "5"} for n in (0, 1)]
    evalckpt.evaluate(path, examples, agent, key="id", scorers=scorers, version=1).export(file)
    with opened(file, address="#key=0") as page:
        assert headings(page) == ["user", "assistant", "calls add", "add", "the task failed"]
        assert "$0.50, 5 prompt_tokens" in page.inner_text(".box.assistant")
        page.click("#later")
        assert headings(settle(page)) == [
            "the scorer judge failed",
            "user",
            "assistant",
            "calls add",
            "add",
            "tool",
            "assistant",
        ]
        assert 'Read "4", and the target is "5"' in page.inner_text(".judgement")
        assert "KeyError" in page.inner_text(".box.error")


@slow
def test_the_message_shapes_of_anthropic_and_of_openais_responses_are_known(report):
    thought, text = (
        {"type": "thinking", "thinking": "a secret plan"},
        {"type": "text", "text": "Looking."},
    )
    anthropic = [
        {
            "role": "assistant",
            "content": [
                thought,
                text,
                {"type": "tool_use", "id": "t", "name": "ls", "input": {"in": "/"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": [text]}
            ],
        },
    ]
    responses = [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "function_call", "name": "ls", "arguments": "{}", "call_id": "c"},
        {"type": "function_call_output", "call_id": "c", "output": "a file"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Done."}],
        },
    ]
    with report({"transcript": anthropic}, responses, "<think>a secret plan</think>Yes.") as page:
        assert headings(page) == ["assistant", "reasoning", "calls ls", "user", "tool error"]
        assert "secret" not in page.inner_text("dialog") and '"in": "/"' in page.inner_text(
            "dialog"
        )
        page.keyboard.press("j")
        assert headings(settle(page)) == ["reasoning", "calls ls", "tool result", "assistant"]
        page.keyboard.press("j")
        assert "secret" not in settle(page).inner_text("dialog")
        search(page, "secret").click("#examples tbody tr:last-child a")
        assert settle(page).inner_text("dialog mark") == "secret"


@slow
def test_markdown_is_styled_with_the_exact_text_a_click_away_and_hebrew_runs_leftwards(report):
    text = "## Plan\n\nUse **this**:\n\n```py\nif a < b:\n    pass\n```\n\nשלום עולם."
    with report({"marked": text, "plain": "مرحبا بالعالم"}) as page:
        styled = [page.inner_text(f".markdown {tag}") for tag in ("h4", "strong", "pre code")]
        assert styled == ["## Plan", "this", "if a < b:\n    pass\n"]
        for block in page.locator("dialog dd .text").all():
            assert block.evaluate(GAP_AFTER_LAST_LINE) < 2
        page.click("#exact")
        assert settle(page).inner_text("dialog pre") == text


def encoded(kind, size=(12, 7)):
    Image.new("RGB", size, "red").save(data := io.BytesIO(), kind)
    return data.getvalue()


@slow
def test_images_show_wherever_they_stand_in_any_usual_format(report):
    jpeg = b64encode(encoded("JPEG")).decode()
    url = f"data:image/jpeg;base64,{jpeg}"
    blocks = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "image", "source": {"type": "base64", "data": jpeg}},
    ]
    value = [
        *map(encoded, ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")),
        *({"deep": [Image.new(mode, (12, 7))]} for mode in ("RGBA", "CMYK")),
        *(np.zeros((7, 12, 3), "uint8"), {"bytes": encoded("PNG"), "path": None}),
        *(jpeg, url, f"See ![it]({url}) here.", [{"role": "user", "content": blocks}]),
    ]
    with report(value) as page:
        widths = page.evaluate(
            "Promise.all([...document.images].map(i => i.decode().then(() => i.naturalWidth)))"
        )
        assert widths == [12] * 15 and jpeg[:30] not in page.inner_text("body")


@slow
def test_numbered_fields_are_shown_and_a_lost_blob_is_damage(path, file):
    run = evalckpt.evaluate(path, [{0: "first", 1: "second"}], lambda row: "x" * 99_999, key=len)
    for blob in path.glob("blobs/**/*"):
        blob.unlink()
    evalckpt.open_run(run.path).export(file)
    with opened(file, address="#key=2") as page:
        assert "second" in page.inner_text("dialog dl") and headings(page) == ["damaged"]
        assert (
            keys(choose(page, show="damaged (1 example)")) == ["2"]
            and page.inner_text(".chip") == "damaged"
        )


@slow
def test_thousands_of_examples_are_all_there_whole_and_few_are_drawn(attempt, file):
    attempt.faults = {"é7?": ValueError("long " * 1200 + "the end")}
    scorers = {"judge": lambda example, output: 1 / (example["id"] < 21_998)}
    attempt(rows(22_000), scorers=scorers).export(file)
    with opened(file, address="#key=7") as page:
        assert page.inner_text(
            "#count"
        ) == "1 to 50 of 22,000 examples" and "long " * 1200 + "the end" in page.inner_text(
            "dialog"
        )
        assert page.locator("*").count() < 2000 and page.locator(".omission").count() == 0
        assert keys(choose(page, show="a scorer failed (2 examples)")) == ["21998", "21999"]
        assert keys(search(page, "é21999")) == ["21999"]


def noise(seed, size):
    return Random(seed).randbytes(size // 2).hex()


@slow
def test_without_room_only_the_longest_texts_lose_their_middles(report, monkeypatch, path):
    monkeypatch.setattr(capacity, "PAGE_CAPACITY", capacity.Capacity(stored=30_000))
    with report(f"start {noise(0, 200_000)} end", *(noise(n, 2000) for n in range(1, 9))) as page:
        shown = page.inner_text("dialog")
        assert "start " in shown and " end" in shown and "characters are left out here" in shown
        assert len(shown) > 20_000 and f"evalckpt show --json -- {path} 0" in shown
        assert "the middle of 1 long text" in page.inner_text(".omission")


@slow
def test_without_room_images_are_made_smaller(report, monkeypatch):
    monkeypatch.setattr(capacity, "PAGE_CAPACITY", capacity.Capacity(stored=40_000))
    large = [Image.frombytes("RGB", (320, 240), Random(n).randbytes(230_400)) for n in range(4)]
    with report([large[0], Image.new("RGB", (9, 9))], *large[1:]) as page:
        assert page.locator("img[src*=jpeg]").count() == page.locator("img[src*=png]").count() == 1
        assert "4 images had to be made smaller" in page.inner_text(".omission")


@slow
@pytest.mark.parametrize("little", [{"examples": 3}, {"stored": 500}])
def test_what_must_be_left_out_is_never_a_failure(attempt, tmp_path, file, monkeypatch, little):
    monkeypatch.setattr(capacity, "PAGE_CAPACITY", capacity.Capacity(**little))
    attempt.faults = {f"é{n}?": ValueError() for n in (6, 7, 8)}
    scorers = {"judge": lambda example, output: 1 / (example["id"] - 9)}
    run = attempt([row | {"long": noise(row["id"], 9000)} for row in rows(10)], scorers=scorers)
    evalckpt.compare(run, Eval(tmp_path / "empty")([])).export(file)
    with opened(file) as page:
        assert keys(page) == list("6789") and "4 of the 10 examples" in page.inner_text(".omission")
