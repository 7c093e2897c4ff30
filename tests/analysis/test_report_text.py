"""The report shows every character that a model wrote, and names that differ look different."""

import json
import re
from html import unescape
from random import Random

import pytest

import evalckpt
from evalckpt import text
from evalckpt.analysis.report import markup
from evalckpt.cli.main import main
from tests.rigs import needs
from tests.rigs.browser import opened, settle

slow = pytest.mark.slow

LEFT_ALONE = [
    "2**3 + 3**2",
    "2*3*4 = <<2*3*4=24>>24\n#### 24",
    "class A:\n    # a comment\n    def __init__(self, *args, **kwargs):\n        f(**a, **b)",
    "# a comment\nx = fns[0](x)  *  b * c",
    r"$a_1 *b* c_2$ and \(x *y* \& z\) in C:\new\_dir\*.txt",
    "$$\n- a *b* c\n$$\n\\[\n+ x\n\\]",
    "&lt; &amp; &#42; <b>x</b> <!-- y --> <http://h>",
    '[a](http://h "title") ![b](c)\n\n[1]: http://h/ref',
    ">>> 1 + 1\n2\n---\n~~x~~\n===",
    "rm *.py *.txt src/**/a/** b",
    "a   b  \n\n\n\tc\\\nd",
    "    x = a[0] / b\n        ~~~~~^~~",
]
STYLED = [
    "--- a.py\n+++ b.py\n@@ -1 +1 @@\n- old\n+ new\n  same",
    "3. a\n7. b\n12. c",
    "```python title=a.py\n\nx = 2**3\n```",
    "```\ncut off",
    "| a | b |\n|---|---|\n| 1 | 2 | extra |",
    "# Title\n\n> **Note:** use `a  b`, *not* ***this***.\n\n## 二\n这是**重点**内容",
]
PIECES = [
    *"* ** *** ` `` ``` ~~~ _ __ # ## | - + > $ $$ \\ \\( \\) \\[ \\] [ ]( ) &lt; & <b>".split(),
    *"</td> </pre> a x1 7. é שלום 😀".split(),
    *[" ", " ", "  ", "\t", "\n", "\n", "\n\n", "\n- ", "\n## ", "\n> ", "\n```\n", "\xa0"],
    *[" **a** ", " *a b* ", " `a` ", " | ", "\n| a | b |", "\na|b\n-|-\n", "\n|a|\n|-|\n"],
]
PARSED = """pages => pages.map((html) => {
  const block = document.createElement("div");
  block.innerHTML = html;
  return block.textContent;
})"""
LONG = "organisation/" + "a-very-long-name-" * 7


def random_texts(number):
    random = Random(0)
    return ["".join(random.choices(PIECES, k=random.randint(1, 40))) for _ in range(number)]


def strings_in(value):
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [one for member in members for one in strings_in(member)]
    return [value] if isinstance(value, str) else []


def assert_nothing_changes(texts):
    """Returns the HTML of the texts that are styled."""
    styled = {one: html for one in texts if (html := markup.rendered(one))}
    for one, html in styled.items():
        assert unescape(re.sub(r'</?\w+( class="\w+")?>', "", html)) == one
    return styled


@pytest.fixture
def file(tmp_path, chromium):
    return tmp_path / "report.html"


def write_report(path, file, output):
    evalckpt.evaluate(path, [0], lambda _: output, key=int, version=1).export(file)


@pytest.mark.parametrize("written", LEFT_ALONE)
def test_code_and_formulas_are_not_taken_for_markdown(written):
    assert markup.rendered(written) is None


@pytest.mark.parametrize(
    "name",
    ["gsm8k/example_model_solutions.jsonl", "pandalm/testset-v1.json", "llmbar/natural-gpt-4.json"],
)
def test_styling_changes_no_real_output(name):
    content = needs.data(name).read_text("utf-8")
    documents = content.splitlines() if name.endswith("l") else [content]
    styled = assert_nothing_changes(strings_in(list(map(json.loads, documents))))
    assert bool(styled) == ("gsm8k" not in name)  # Its stars are all multiplications.


@slow
def test_styling_changes_no_random_text_even_after_a_browser_has_parsed_it(path, file):
    styled = assert_nothing_changes(random_texts(4000))
    for tag in ("<table>", "<pre>", "<h4>", "<strong>", "<em>", "<code>", "<blockquote>"):
        assert sum(tag in html for html in styled.values()) > 100
    write_report(path, file, "")
    with opened(file) as page:
        assert page.evaluate(PARSED, list(styled.values())) == list(styled)


@slow
def test_outputs_and_tool_results_are_seen_as_they_were_written(path, file):
    texts = [*LEFT_ALONE, *STYLED, *(f"**So**\n{one}" for one in LEFT_ALONE)]
    texts += [one for one in random_texts(200) if "<table>" not in (markup.rendered(one) or "")]
    results = [{"role": "tool", "content": one} for one in texts]
    write_report(path, file, {"results": results} | dict(enumerate(texts)))
    with opened(file, address="#key=0") as page:
        assert page.locator("dialog dd .text").all_inner_texts() == texts * 2


@slow
def test_tables_arguments_lists_and_reasoning_keep_their_text_and_are_searched(path, file):
    arguments = '{"price": 1.10, "price": 1e400}'
    output = {
        "table": "| what | **value** |\n|---|--:|\n| P(A|B) | 0.5 |",
        "call": [{"type": "function_call", "name": "f", "arguments": arguments}],
        "choices": [r"\frac{1}{2}", 'a "b"'],
        "thought": "<think>\nhm\n</think>\n    indented",
    }
    write_report(path, file, output)
    with opened(file, address="#key=0&q=P(A|B)+value+hm") as page:
        cells = page.locator(".markdown tr:last-child td").all_inner_texts()
        assert cells == ["| P(A|B) ", "| 0.5 |"]
        assert page.locator("dialog mark").all_inner_texts() == ["value", "P(A|B)", "hm"]
        seen = page.inner_text("dialog")
        for part in (arguments, *output["choices"], "<think>\nhm\n</think>", "\n    indented"):
            assert part in seen


def test_a_shortened_name_keeps_its_end_and_never_looks_like_another():
    assert text.brief("abcdefghij" * 500 + "-v2", 15) == "abcdefg...ij-v2"
    alike = [f"{LONG}{n}{LONG}" for n in (1, 2, 1)]
    assert text.briefs([*alike, f"{LONG}v2"], 12) == [*alike, "organ...e-v2"]


def test_a_terminal_tells_long_names_apart_and_shows_every_change(path, capsys):
    names = [f"{LONG}{n}{LONG}" for n in "AB"]
    for folder, name in zip("ab", names, strict=True):
        rows = [{"kind": one} for one in names]
        scorers = {f"{LONG}{n}": lambda *_: True for n in "XY"}
        evalckpt.evaluate(path / folder, rows, str, config={"model": name}, scorers=scorers)
    for command in (["table", path], ["status", path], ["status", path / "a", "--by", "kind"]):
        main(list(map(str, command)))
        printed = capsys.readouterr().out
        assert all(name in printed for name in names)
    assert "name-X" in evalckpt.compare(path / "a", path / "b").verdict


@slow
def test_a_page_shows_long_names_and_every_change_of_a_revision(path, file):
    for n in "AB":
        config = {f"setting_{number}": f"{LONG}{n}" for number in range(3)}
        keywords = {"custom": {"note": f"{LONG}note{n}"}, "on_change": "update"}
        scorers = {f"{LONG}{end}": lambda *_: True for end in "XY"}
        run = evalckpt.evaluate(path, [0], str, config=config, scorers=scorers, **keywords)
    changes = "; ".join(run.history()[1].changes)
    assert len(changes) > 200 and changes in repr(run.history())
    run.export(file)
    for width in (360, 1280):
        with opened(file, width) as page:
            page.evaluate("for (const one of document.querySelectorAll('details')) one.open = true")
            cells = settle(page).locator(".report :is(th, td)")
            wanted = {changes, f"{LONG}noteA", f"{LONG}noteB", f"{LONG}X", f"{LONG}Y"}
            assert wanted <= set(cells.all_inner_texts())
            assert cells.evaluate_all("all => all.every((c) => c.scrollWidth <= c.clientWidth + 1)")
            assert [one[-1] for one in page.locator("figcaption").all_inner_texts()[:2]] == [*"XY"]
