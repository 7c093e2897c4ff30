import csv
import gc
import json
import shutil
import tracemalloc
from random import Random

import pytest
from markdown_it import MarkdownIt
from scipy import stats

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.browser import opened

HOSTILE = "=1|<b>*x*</b> [a](http://h) 5%_&#\\{}\n@you\x1b[0m"


def make(root, model, task, right, size=40, **keywords):
    """Right on the first so many examples."""
    keywords = {"scorers": {"ok": lambda n, output: output}, "key": int} | keywords
    config = {"model": model, "task": task} | keywords.pop("config", {})
    rows, fails = keywords.pop("rows", range(size)), keywords.pop("fails", ())
    path = root / f"{len(list(root.glob('*'))):03}"
    return evalckpt.evaluate(
        path, rows, lambda n: 1 / 0 if n in fails else n < right, config=config, **keywords
    )


def test_the_mean_is_the_macro_average_and_the_best_are_marked(path):
    for model, right in {"weak": (10, 2), "near": (29, 5), "top": (30, 6)}.items():
        make(path, model, "long", right[0])
        make(path, model, "short", right[1], size=8)
    board = evalckpt.find_runs(path).table()
    frame = board.to_pandas()
    assert list(frame) == ["long", "short", "mean", "stderr"] and list(frame.index) == [
        "top",
        "near",
        "weak",
    ]
    errors = [stats.sem([n < right for n in range(size)]) for right, size in ((30, 40), (6, 8))]
    assert list(frame.loc["top"]) == pytest.approx(
        [0.75, 0.75, 0.75, (errors[0] ** 2 + errors[1] ** 2) ** 0.5 / 2]
    )
    assert board.best == ["top", "near"] and "corrected for 2 tests" in repr(board)
    assert "75.0% (30 of 40)" in repr(board) and "<table>" in board._repr_html_()
    assert list(evalckpt.find_runs(path).table("task", "model").to_pandas())[:3] == [
        "weak",
        "near",
        "top",
    ]


def test_a_lead_that_one_test_would_find_is_not_found_among_many(path):
    make(path, "top", "t", 30)
    make(path, "other", "t", 24)
    assert evalckpt.find_runs(path).table().best == ["top"]
    make(path, "third", "t", 29)
    assert evalckpt.find_runs(path).table().best == ["top", "third", "other"]


def test_doubtful_cells_are_marked_and_only_comparable_rows_get_a_mean(path):
    for model, trouble in {
        "whole": {},
        "fails": {"fails": [3]},
        "unfinished": {"limit": 5},
        "others": {"rows": range(1, 41)},
        "missing": None,
    }.items():
        make(path, model, "a", 20)
        if trouble is not None:
            make(path, model, "b", 20, **trouble)
    board = evalckpt.find_runs(path).table()
    frame = board.to_pandas()
    assert list(frame["mean"].dropna().index) == board.best == ["whole", "fails"]
    marks = {model: marks.get("b") for model, marks in frame.attrs["marks"].items() if marks}
    assert marks == {
        "fails": ["has failures"],
        "unfinished": ["unfinished"],
        "others": ["other examples"],
    }
    assert all(f"{sign}  " in repr(board) for sign in "~!?")


def test_a_trial_on_the_same_few_examples_has_means(path):
    for model in "ab":
        make(path, model, "t", 2, limit=4)
    assert list(evalckpt.find_runs(path).table().to_pandas()["mean"]) == [0.5, 0.5]


def test_tables_follow_lower_is_better_and_show_metrics(path):
    def rate(results):
        return sum(result.output for result in results) / len(results)

    keywords = {
        "scorers": {"errors": evalckpt.Scorer(lambda n, output: output, lower_is_better=True)},
        "metrics": {"rate": rate},
    }
    for model, right in {"many": 30, "few": 5, "as few": 6}.items():
        make(path, model, "t", right, **keywords)
    runs = evalckpt.find_runs(path)
    assert runs.table().best == ["few", "as few"] and runs.table(score="rate").best == ["many"]
    make(path, "few", "u", 5)
    assert "There is no mean" in repr(evalckpt.find_runs(path).table())
    for wrong in ({"score": "eror"}, {"rows": "modle"}):
        with pytest.raises(evalckpt.BadInput, match="They have: "):
            runs.table(**wrong)


def test_there_is_no_mean_over_unlike_scales_without_a_word(path):
    for model, (right, mark) in {"wordy": (12, 8), "right": (36, 7)}.items():
        make(path / "mixed", model, "sums", right)
        for root, task, scale in (("mixed", "essay", 1), ("marks", "essay", 1), ("marks", "a", 10)):
            make(path / root, model, task, 0, scorers={"ok": lambda n, o, m=mark * scale: m})
    board = evalckpt.find_runs(path / "mixed").table()
    assert board.best == [] and board.to_pandas()["mean"].isna().all()
    assert "unlike scales: all run from 0 to 1 except essay." in repr(board)
    assert "assume that the columns have the same scale" in repr(
        evalckpt.find_runs(path / "marks").table()
    )


def test_runs_that_would_share_a_cell_get_rows_of_their_own(path):
    for heat in (0, 1):
        make(path, "m", "t", 9 - heat, config={"heat": heat})
    assert list(evalckpt.find_runs(path).table().to_pandas().index) == ["m, heat=0", "m, heat=1"]
    shutil.copytree(path / "000", path / "copy")
    assert len(evalckpt.find_runs(path).table().to_pandas()) == 3


def test_names_stay_text_in_every_format(path, tmp_path, capsys):
    make(path, HOSTILE, HOSTILE, 10)
    for suffix in ("md", "tex", "csv", "html"):
        assert main(["table", str(path), str(tmp_path / f"t.{suffix}")]) == 0
    assert "\x1b" not in capsys.readouterr().out
    page = MarkdownIt("gfm-like", {"linkify": False}).render((tmp_path / "t.md").read_text())
    assert page.count("<td>") == 4 and not any(
        tag in page for tag in ("<b>", "<em>", "<a ", "@you")
    )
    latex = (tmp_path / "t.tex").read_text()
    assert r"5\%\_\&\#\textbackslash{}\{\}" in latex and r"25.0\% (10 of 40)" in latex
    with open(tmp_path / "t.csv", newline="") as file:
        assert [row[:2] for row in csv.reader(file)] == [
            ["model", f"'{HOSTILE}"],
            [f"'{HOSTILE}", "0.25"],
        ]
    assert "<b>*x*" not in (tmp_path / "t.html").read_text()
    assert (
        main(["table", str(path), str(tmp_path / "t.xlsx")])
        == main(["table", str(tmp_path / "no")])
        == 2
    )
    assert main(["table", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["rows"][0]["cells"][HOSTILE]["yes"] == 10


def test_a_listed_run_is_read_later_as_it_was_when_it_was_listed(path):
    make(path, "m", "t", 3, limit=5)
    (run,) = evalckpt.find_runs(path)
    keywords = {"config": {"model": "m", "task": "t"}, "key": int, "on_change": "restart"}
    evalckpt.evaluate(run.path, range(50), str, **keywords)
    assert [result.output for result in run.values()][2:6] == [True, False, False, None]
    assert len(run) == 40 and run.summary(failed=0) == run.summary()


@pytest.mark.slow
def test_a_table_of_many_runs_holds_only_their_summaries(path):
    random = Random(0)
    for number in range(40):
        make(path, f"m{number % 8}", f"t{number // 8}", random.randrange(2000), 2000, version=1)
    evalckpt.find_runs(path).table()  # Its imports are not to be counted.
    gc.collect()
    tracemalloc.start()
    one = evalckpt.open_run(path / "000")
    assert len(one.filter(bool)) == 2000  # All of its records are in memory now.
    size = tracemalloc.get_traced_memory()[0]
    del one
    runs = evalckpt.find_runs(path)
    board = runs.table()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(board.to_pandas()) == 8 and held < size and peak < 6 * size


LOWER = {"scorers": {"toxic": evalckpt.Scorer(lambda n, output: output, lower_is_better=True)}}


@pytest.mark.parametrize(
    ("runs", "verdict"),
    [
        (
            [(10, {}), (30, {})],
            "b (75.0%) is the best, and its lead over a (25.0%) is beyond chance.",
        ),
        (
            [(10, LOWER), (30, LOWER)],
            "a (25.0%) is the best, and its lead over b (75.0%) is beyond chance. Lower is better.",
        ),
        (
            [(29, {}), (30, {}), (2, {})],
            "There is no clear winner: b (75.0%) and a (72.5%) are statistically tied.",
        ),
        (
            [(2, {"limit": 20}), (15, {"limit": 20})],
            "b (75.0%) leads so far, ahead of a (10.0%). Some runs are unfinished, so this may "
            "change.",
        ),
        (
            [(10, {}), (30, {}), (40, {"limit": 5})],
            "b (75.0%) is the best of the rows that have a mean, and its lead over a (25.0%) is "
            "beyond chance. c has no mean. Some runs are unfinished, so this may change.",
        ),
        (
            [(20, {"fails": range(20, 40)})],
            "a (100.0%) has no rival to be compared with. Some examples failed, and are left out.",
        ),
        (
            [(9, {}), (9, {"config": {"task": "u"}})],
            "There is no overall winner, since no row has a mean.",
        ),
    ],
)
def test_the_verdict_claims_only_what_the_tests_show(path, runs, verdict):
    for model, (right, keywords) in zip("abc", runs, strict=False):
        make(path, model, "t", right, **keywords)
    board = evalckpt.find_runs(path).table()
    assert board.verdict == verdict and verdict in repr(board)


def test_the_verdict_says_when_runs_stopped_early(path):
    good = make(path, "good", "t", 270, size=300)
    make(path, "poor", "t", 30, size=300, until=evalckpt.Until(against=good))
    assert evalckpt.find_runs(path).table().verdict == (
        "good (90.0%) is the best, by the sequential test. Some runs stopped early, so their means "
        "are rough."
    )


@pytest.mark.slow
def test_a_wide_leaderboard_opens_with_who_won_and_keeps_names_in_view(path, tmp_path, chromium):
    names = [f"organisation/{'a-long-name-' * 6}{end}" for end in ("v1", "v2")]
    for name, right in zip(names, (1, 7), strict=True):
        for task in range(12):
            make(path, name, f"a_task_named_{task}", right, size=8)
    evalckpt.find_runs(path).export(file := tmp_path / "board.html")
    for width in (360, 1280):
        with opened(file, width, 700) as page:
            assert page.inner_text("#front h1 + p").startswith(f"{names[1]} (87.5%) is the best")
            name, mean, *_, last = page.locator("#front tr:nth-child(2) td").all()
            assert (name.inner_text(), mean.inner_text()) == (names[1], "87.5% *")
            box, place = mean.bounding_box(), name.bounding_box()
            assert box["x"] + box["width"] < width < last.bounding_box()["x"] and box["y"] < 600
            assert name.evaluate("cell => cell.scrollWidth <= cell.clientWidth + 1")
            page.eval_on_selector("#front .wide", "table => table.scrollTo(9999, 0)")
            assert name.bounding_box() == pytest.approx(place, abs=1)
            assert place["x"] + place["width"] <= last.bounding_box()["x"] < width
