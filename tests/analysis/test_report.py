"""The report, in a real browser: finding examples, addresses and figures."""

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.browser import choose, keys, opened, search, settle
from tests.rigs.evals import rows

pytestmark = pytest.mark.slow


@pytest.fixture
def file(tmp_path, chromium):
    return tmp_path / "report.html"


def test_a_report_can_be_searched_filtered_sorted_and_opened(tmp_path, file, made_up):
    run = made_up.replay(tmp_path / "run", "175b_verification")
    assert main(["export", run.path, str(file)]) == 0
    with opened(file) as page:
        assert "700 of 1,319 (53.1%)" in page.inner_text(
            ".cards"
        ) and "0.5307" in page.text_content("header")
        assert (
            page.locator("#count").bounding_box()["y"]
            < page.locator("#examples").bounding_box()["y"]
        )
        assert choose(page, show="correct: yes").inner_text("#count") == "1 to 50 of 700 examples"
        page.click("#next")
        assert settle(page).inner_text("#count") == "51 to 100 of 700 examples"
        choose(page, show="length: in a range").fill("#least", "700")
        long = run.filter(lambda result: result.scores["length"] >= 700)
        choose(page, sort="length, lowest first")
        assert keys(page) == [str(k) for k in sorted(long, key=lambda k: len(long[k].output))]
        assert keys(choose(page, sort="in the dataset's order")) == list(map(str, long))
        page.click("text=see the 619 examples")
        assert settle(page).inner_text("#count") == "1 to 50 of 619 examples"
        page.click("#clear")
        assert keys(search(page, "PEARS 1007 shop")) == ["1007"]
        assert page.locator("#examples .input mark").all_inner_texts() == [
            "Shop",
            "1007",
            "1007",
            "pears",
        ]
        page.click("#examples tbody td.input")
        assert run[1007].output in settle(page).inner_text("dialog")


def test_every_view_has_an_address_that_reload_back_and_forward_agree_with(attempt, file):
    attempt([row | {"level": row["id"] % 3} for row in rows(200)]).export(file)

    def state(page):
        settle(page)
        controls = [page.input_value(f"#{name}") for name in ("search", "show", "by", "is", "sort")]
        example = page.is_visible("dialog") and page.inner_text("#opened")
        return page.url, controls, page.inner_text("#count"), keys(page), example

    with opened(file, address="#key=170") as page:
        seen = [state(page)]
        assert seen[0][2:] == ("151 to 200 of 200 examples", list(map(str, range(150, 200))), "170")
        for act in (
            lambda: page.keyboard.press("j"),
            lambda: page.keyboard.press("Escape"),
            lambda: page.locator("#search").press_sequentially("é1"),
            lambda: choose(page, by="by level"),
            lambda: page.click("#breakdown a >> nth=1"),
            lambda: choose(page, sort="key, highest first"),
            lambda: page.locator("#examples tbody a").first.press("Enter"),
            lambda: page.keyboard.press("ArrowRight"),
        ):
            act()
            seen.append(state(page))
        assert [one[4] for one in seen[1:3] + seen[-2:]] == ["171", False, "199", "196"]
        assert seen[2][2] == "151 to 200 of 200 examples"
        page.reload()
        assert state(page) == seen[-1]
        for expected in seen[-2::-1]:
            page.go_back()
            assert state(page) == expected
        page.go_forward()
        assert state(page) == seen[1]
        page.goto(f"{file.as_uri()}#key=gone&show=nothing&page=99")
        assert "no example with that key" in settle(page).inner_text("dialog")


def test_each_kind_of_trouble_has_a_filter_and_a_field_breaks_the_scores_down(path, file):
    def task(example):
        n, repeat = example["id"], evalckpt.current().repeat
        if n == 1:
            raise ValueError("no")
        ending = {"finish_reason": "length" if n == 2 else "stop"}
        return evalckpt.Output(
            "It’s “fine”" if n == 5 else str(n + (n == 3) * repeat), metadata=ending
        )

    scorers = {
        "ok": lambda e, output: output == str(e["id"]),
        "judge": lambda e, _: 1 / (e["id"] - 4),
    }
    examples = [{"id": n, "about": {"topic": "ab"[n % 2]}} for n in range(8)]
    run = evalckpt.evaluate(path, examples, task, key="id", scorers=scorers, repeats=2, limit=7)
    run.export(file)
    with opened(file) as page:
        for label, wanted in {
            "the task failed (1 example)": "1",
            "the output was cut off (1 example)": "2",
            "repeats disagree on ok (1 example)": "3",
            "a scorer failed (1 example)": "4",
            "pending (1 example)": "7",
            "ok: no": "35",
        }.items():
            assert keys(choose(page, show=label)) == list(wanted)
        choose(page, show="all examples", by="by about.topic")
        assert "8 of 8 (100.0%)" in page.inner_text(
            "#breakdown"
        ) and "1 of 4 (25.0%)" in page.inner_text("#breakdown")
        assert keys(search(page, '"fine" it\'s')) == ["5"]
        assert page.locator("mark").all_inner_texts() == ["It’s", "“fine”"]


def test_long_keys_stay_tellable_and_one_and_text_one_have_two_addresses(path, file):
    names = [1, "1", "", *(f"{'a' * 90}{n}{'z' * 90}{m}" for n in range(3) for m in range(2))]
    evalckpt.evaluate(path, names, repr, key=lambda name: name).export(file)
    with opened(file) as page:
        assert len(set(keys(page))) == len(names) and max(map(len, keys(page))) < 50
        for number, name in enumerate(names):
            page.locator("#examples tbody a").nth(number).click()
            settle(page).reload()
            assert settle(page).inner_text("dialog .sides").endswith(repr(name))


@pytest.mark.parametrize("width", [360, 1280])
def test_the_output_stays_in_view_with_six_scores(attempt, file, width):
    scorers = {f"a rather long name for score {n}": lambda e, o: 0.5 for n in range(6)}
    attempt(rows(3), scorers=scorers).export(file)
    with opened(file, width) as page:
        box = page.locator("#examples tbody tr:first-child td:last-child").bounding_box()
        assert box["width"] > 250 and box["x"] + box["width"] <= width


def test_figures_have_no_false_digit_and_a_true_median(path, file):
    values = {"even": [1, 1, 5, 5], "large": [12345.6] * 4, "near": [0.99996] * 4}
    scorers = {"s": lambda n, _: {name: some[n] for name, some in values.items()}}
    run = evalckpt.evaluate(path, range(4), str, scorers=scorers, metrics={"size": len})
    run.export(file)
    with opened(file) as page:
        assert page.locator(".big").all_inner_texts() == ["3", "12,345.6", "0.99996", "4"]
        assert "median 3" in page.inner_text(".cards") and "0.99996" in repr(run)
        assert page.locator("tbody tr:first-child .chip").all_inner_texts() == [
            "s.even 1",
            "s.large 12,345.6",
            "s.near 0.99996",
        ]


def test_a_selection_cost_and_revisions_are_shown(path, file):
    for config in (1, 2):
        run = evalckpt.evaluate(
            path,
            range(9),
            lambda n: evalckpt.Output(n, usage={"usd": 1}),
            config=config,
            on_change="restart",
        )
    run.filter(lambda result: result.output < 2).export(file)
    with opened(file) as page:
        assert "a selection of 2 of its 9 results" in page.inner_text("h1")
        assert "$18.00" in page.inner_text("header") and "config: 1 -> 2" in page.text_content(
            "details:has-text('Revisions')"
        )


def test_a_comparison_shows_outputs_side_by_side(tmp_path, file, made_up):
    a, b = (
        made_up.replay(tmp_path / "a", "6b_finetuning"),
        made_up.replay(tmp_path / "b", "175b_verification"),
    )
    assert main(["compare", a.path, b.path, str(file)]) == 0
    compared = evalckpt.compare(a, b)
    worse = compared.scores["correct"].worse
    with opened(file) as page:
        assert page.inner_text(".verdict") == compared.verdict
        page.click(f"text={len(worse)} examples got worse")
        assert keys(page) == list(map(str, worse[:50]))
        page.click("#examples tbody tr")
        left, right = settle(page).locator(".sides > div").all()
        assert a[worse[0]].output in left.inner_text() and b[worse[0]].output in right.inner_text()
        assert left.bounding_box()["y"] == right.bounding_box()["y"]


@pytest.mark.parametrize(
    ("keywords", "failed", "said"),
    [({"limit": 100}, None, "10.0% ~ → 20.0% ~"), ({}, 0, "55.0% → 10.0%")],
)
def test_a_comparisons_chart_has_the_numbers_of_its_table(tmp_path, file, keywords, failed, said):
    scorers = {"ok": lambda n, output: output}
    a = evalckpt.evaluate(tmp_path / "a", range(200), lambda n: not 10 <= n < 100, scorers=scorers)
    b = evalckpt.evaluate(
        tmp_path / "b",
        range(200),
        lambda n: n < 20 if n < 100 else 1 / 0,
        scorers=scorers,
        max_errors=999,
        **keywords,
    )
    evalckpt.compare(a, b, failed=failed).export(file)
    with opened(file) as page:
        cells = page.locator("details table td").all_text_contents()[1:3]
        figures = (cell.partition(" ") for cell in cells)  # An unfinished run's have a mark.
        shares = [f"{float(number):.1%}{space}{mark}" for number, space, mark in figures]
        assert page.inner_text(".big") == said == " → ".join(shares)


def test_what_got_worse_is_counted_in_examples_and_an_edited_one_shows_both_inputs(tmp_path, file):
    def make(name, target, is_right):
        examples = [{"id": n, "target": target if n == 0 else "same"} for n in range(20)]
        scorers = {"ok": lambda e, _: is_right(e["id"], evalckpt.current().repeat)}
        return evalckpt.evaluate(
            tmp_path / name, examples, lambda _: "", key="id", scorers=scorers, repeats=3
        )

    a, b = (
        make("a", "typo", lambda n, repeat: repeat < 2),
        make("b", "mended", lambda n, repeat: repeat > (n < 5)),
    )
    evalckpt.compare(a, b).export(file)
    with opened(file, address="#show=worse:ok&key=0") as page:
        assert keys(page) == list("01234")
        assert all(words in page.inner_text("dialog") for words in ("was edited", "typo", "mended"))
        page.click("text=repeat 1 >> nth=0")
        assert settle(page).locator(".judgement").all_inner_texts() == ["ok: yes", "ok: no"]


def test_a_suites_page_leads_from_each_cell_to_its_run(tmp_path, file):
    for root in ("old", "new"):
        for model, task in (("m", "t"), ("m", "u & v"), ("n", "t")):
            config = {"model": model, "task": task}
            evalckpt.evaluate(
                tmp_path / root / f"{model}#{task}",
                [f"{model}/{task}"],
                str,
                config=config,
                scorers={"s": lambda *_: True},
            )
    assert main(["export", str(tmp_path / "new"), str(file)]) == 0
    with opened(file) as page:
        for number, wanted in enumerate(["m/t", "m/u & v", "n/t"]):
            page.locator("#front a").nth(number).click()
            assert wanted in settle(page).inner_text("#examples tbody") and not page.is_visible(
                "#front"
            )
            page.click("#back")
    assert main(["compare", str(tmp_path / "old"), str(tmp_path / "new"), str(file)]) == 0
    with opened(file) as page:
        page.locator("#front a").nth(1).click()
        assert settle(page).inner_text("#examples tbody").count("m/u & v") == 3
