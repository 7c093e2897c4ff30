"""Exported tables as a side of a comparison."""

import os
from pathlib import Path

import pytest

import evalckpt
from evalckpt.cli.main import main

FORMATS = ["jsonl", "csv", "parquet"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(name, shift=0, keys=range(12), **keywords):
    def task(n):
        if n == 1 + shift:
            raise evalckpt.GiveUp("too hard")
        return 1 / (n != 3 + shift) * (n + shift + evalckpt.current().repeat)

    scorers = {
        "ok": lambda n, output: output % 2 == 0,
        "parts": lambda n, output: {"x": -output / 7} | ({"y": 3} if n % 3 else {}),
        "delay": evalckpt.Scorer(lambda n, out: None if n == 5 else out, lower_is_better=True),
    }
    return evalckpt.evaluate(
        name, range(len(keys)), task, key=keys.__getitem__, scorers=scorers, **keywords
    )


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_table_compares_as_the_run_itself_does(suffix):
    a, b = make("a", repeats=2, limit=11), make("b", 1, repeats=2)
    for name, columns in (("all", None), ("few", ["key", "score"])):
        a.export(file := f"{name}.{suffix}", columns=columns)
        for table, run in [((file, b), (a, b)), ((b, file), (b, a))]:
            assert evalckpt.compare(*table).scores == evalckpt.compare(*run).scores
        assert evalckpt.compare(file, b).regressions() == evalckpt.compare(a, b).regressions()
        assert evalckpt.compare(file, a).regressions() == []
        assert evalckpt.compare(a, file).regressions() == []
    whole = evalckpt.compare(f"all.{suffix}", b, failed=0)
    assert whole.scores == evalckpt.compare(a, b, failed=0).scores and whole.a.counts == a.counts
    assert "does not tell whether" in str(whole) and "settings are the same" not in str(whole)
    assert sorted(os.listdir()) == ["a", f"all.{suffix}", "b", f"few.{suffix}"]
    assert main(["compare", file, "b", "page.html"]) == 0


@pytest.mark.parametrize(
    "keys",
    [["7", "8", "-9"], ["007", "7", "1e3"], [1, "1", -2, "=x"], ["=1+1", "'=2", "-a", " b", '"c"']],
)
def test_keys_pair_whatever_the_format_did_to_them(keys):
    run = make("a", 20, keys)
    for suffix in FORMATS:
        run.export(f"a.{suffix}")
        compared = evalckpt.compare(f"a.{suffix}", run)
        assert compared.scores == evalckpt.compare(run, run).scores
        assert compared.only_in_a == compared.only_in_b == []


@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), ("WAHR", "FALSCH"), ("VRAI", "FAUX")])
def test_a_table_that_a_spreadsheet_saved_again_reads_like_a_clean_one(yes, no):
    run = make("a", 20, ["007", "1.50", "=x"])
    text = f"\ufeffKey;score.ok;score.delay\r\n7;{yes};20,5\r\n1.5;{no};21\r\n=x;{yes};22,125\r\n"
    Path("a.csv").write_bytes(text.encode())
    scores = evalckpt.compare("a.csv", run).scores
    assert (scores["ok"].n, scores["ok"].difference) == (3, 0)
    assert scores["delay"].better == ["007", "=x"] and scores["delay"].a == 63.625 / 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no rows"),
        ("id,correct\na,yes\n", "needs the column key"),
        ("key,score.ok\na,maybe\n", "line 2 has 'maybe' for score.ok"),
        ("key;score.ok\na;1,234\n", "line 2 has '1,234' for score.ok"),
        ("key,repeat,score.ok\na,0,True\na,0,True\n", "the same key 'a'"),
        ("key,score.ok\n,True\n", "line 2 has no key"),
        ("key,status,score.ok\na,fine,True\n", "the status 'fine'"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "There is no file a.csv"),
    ],
)
def test_a_file_that_is_no_baseline_gets_the_cause(text, cause):
    if text is not None:
        Path("a.csv").write_text(text)
    with pytest.raises(evalckpt.BadInput, match=cause):
        evalckpt.compare("a.csv", "a.csv")


def test_the_export_of_a_folder_is_the_baseline_of_a_suite(capsys):
    for task in "tu":
        make(f"old/{task}", config={"model": "m", "task": task})
        make(f"new/{task}2", task == "u", config={"model": "n", "task": task})
    evalckpt.find_runs("old").export("old.csv")
    ours, theirs = evalckpt.compare("old.csv", "new"), evalckpt.compare("old", "new")
    assert [one.scores for one in ours.runs.values()] == [o.scores for o in theirs.runs.values()]
    assert list(ours.runs) == ["t", "u"] and ours.regressions() == theirs.regressions() != []
    assert main(["export", "old", "few.jsonl", "--columns", "key,score"]) == 0
    assert main(["compare", "few.jsonl", "old", "--fail-if-worse"]) == 0


def test_a_run_may_be_named_like_a_table():
    assert evalckpt.compare(make("a.csv").path, "a.csv").scores["ok"].n == 11
