import pytest
from PIL import Image

import evalckpt
from evalckpt.analysis.report import rows as report_rows
from evalckpt.cli.main import main
from tests.rigs.browser import opened
from tests.rigs.evals import Eval, rows

pytestmark = pytest.mark.slow


HOSTILE = '</script><script>alert(1)</script><img src="x.png" onerror="alert(2)"><!-- $data'


def keys(page):
    return page.locator("#examples tbody td:first-child").all_inner_texts()


def test_a_report_can_be_searched_filtered_sorted_and_opened(tmp_path, made_up):
    made_up.replay(tmp_path / "run", "175b_verification")
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "report.html")]) == 0
    run = evalckpt.open_run(tmp_path / "run")
    with opened(tmp_path / "report.html") as page:
        assert "53.1%" in page.inner_text("#charts") and "0.5307" in page.inner_text("#summary")
        page.select_option("#score", label="correct: yes")
        assert page.inner_text("#count") == "1 to 50 of 700"
        page.click("#next")
        assert page.inner_text("#count") == "51 to 100 of 700"
        page.select_option("#score", label="length: in a range")
        page.fill("#least", "700")
        long = run.filter(lambda result: result.scores["length"] >= 700)
        page.click("#examples th:has-text('length')")
        assert keys(page) == [str(k) for k in sorted(long, key=lambda k: len(long[k].output))]
        page.select_option("#score", index=0)
        page.fill("#search", run[7].input["question"][:20].upper())
        assert keys(page) == ["7"]
        page.click("#examples tbody tr")
        assert run[7].output in page.inner_text("dialog")


@pytest.mark.parametrize("width", [360, 1280])
def test_hostile_text_stays_text_and_the_page_fits(tmp_path, width):
    def task(example):
        if example["id"] == 1:
            raise ValueError(HOSTILE)
        return {HOSTILE: HOSTILE + "\x1b\ud800", "picture": Image.new("RGB", (9, 9))}

    scorers = {HOSTILE: lambda e, o: evalckpt.Score(0.5, HOSTILE), "__proto__": lambda e, o: None}
    examples = [{"id": HOSTILE}, {"id": 1}, {"id": "x" * 500}]
    run = evalckpt.evaluate(
        tmp_path / "<i>", examples, task, key="id", scorers=scorers, config=HOSTILE
    )
    run.export(tmp_path / "report.html")
    with opened(tmp_path / "report.html", width) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.locator("#examples tbody tr").first.press("Enter")
        assert HOSTILE + "\\x1b\\ud800" in page.inner_text("dialog")
        assert page.locator("img").count() == page.locator("dialog img[src^=data]").count() == 1
        page.click("#close")
        page.select_option("#status", "failed")
        assert keys(page) == ["1"] and HOSTILE in page.inner_text("#examples tbody")


def test_a_comparison_shows_outputs_side_by_side(tmp_path, made_up):
    a, b = (
        made_up.replay(tmp_path / "a", "6b_finetuning"),
        made_up.replay(tmp_path / "b", "175b_verification"),
    )
    assert main(["compare", a.path, b.path, str(tmp_path / "report.html")]) == 0
    worse = evalckpt.compare(a, b).scores["correct"].worse
    with opened(tmp_path / "report.html") as page:
        page.select_option("#score", label="correct got worse")
        assert keys(page) == list(map(str, worse[:50]))
        page.click("#examples tbody tr")
        left, right = page.locator(".sides > div").all()
        assert a[worse[0]].output in left.inner_text() and b[worse[0]].output in right.inner_text()
        assert left.bounding_box()["y"] == right.bounding_box()["y"]


def test_ten_thousand_examples_are_all_there_and_few_are_drawn(attempt, tmp_path):
    attempt(rows(10_000)).export(tmp_path / "report.html")
    with opened(tmp_path / "report.html") as page:
        assert page.inner_text("#count") == "1 to 50 of 10,000"
        assert page.locator("*").count() < 2000 and page.locator(".omission").count() == 0
        page.fill("#search", "é9999")
        assert keys(page) == ["9999"]


def test_a_report_says_what_it_leaves_out_and_keeps_the_failures(attempt, tmp_path, monkeypatch):
    monkeypatch.setattr(report_rows, "MOST_ROWS", 3)
    monkeypatch.setattr(report_rows, "MOST_CHARACTERS", 30_000)
    attempt.faults = {"é8?": ValueError()}
    run = attempt([{**row, "long": "x" * 9000} for row in rows(10)])
    evalckpt.compare(run, Eval(tmp_path / "empty")([])).export(tmp_path / "report.html")
    with opened(tmp_path / "report.html") as page:
        assert keys(page) == ["0", "1", "8"]
        first, second = page.locator(".omission").all_inner_texts()
        assert "3 of 10 rows" in first and "3 long texts" in second
