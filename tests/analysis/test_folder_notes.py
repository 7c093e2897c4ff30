"""What a folder's table and `status` say of stray runs and of decisions that no longer hold."""

import pytest

import evalckpt
from evalckpt.analysis.run import Run, view_of
from evalckpt.analysis.run_summary import summary_of
from evalckpt.store.index.index import Index

SCORERS = {"ok": lambda n, output: output}


def make(path, right, config=None, **keywords):
    keywords = {"scorers": SCORERS, "key": int, "config": config, "version": 1} | keywords
    return evalckpt.evaluate(path, range(40), lambda n: n < right, **keywords)


def make_suite(path):
    for model, right in (("large", 38), ("small", 8)):
        for task in "ab":
            make(path / f"{model}-{task}", right, {"model": model, "task": task})


@pytest.mark.parametrize("config", [None, {"model": "small"}, {"model": "new", "task": "other"}])
def test_a_stray_run_is_named_and_leaves_the_verdict_as_it_was(path, tmp_path, config):
    make_suite(path)
    before = evalckpt.find_runs(path).table()
    make(path / "scratch", 40, config)
    after = evalckpt.find_runs(path).table()
    assert (after.verdict, after.best) == (before.verdict, ["large"])
    assert repr(after).startswith(repr(before)) and "scratch is left out" in repr(after)
    after.export(page := tmp_path / "all.html")
    html = page.read_text("utf-8")
    assert "#run=scratch" in html and 'data-name="scratch"' in html


def test_a_run_that_is_alone_in_its_column_is_named(path):
    make_suite(path)
    make(path / "extra", 40, {"model": "small", "task": "c"})
    assert "Alone in its column: extra in c." in repr(evalckpt.find_runs(path).table())


def test_a_column_that_every_row_has_stays_although_it_has_no_value(path):
    for model in "xy":
        make(path / model, 9, {"model": model})
        make(path / f"{model}-hot", 9, {"model": model, "heat": 1})
    assert "left out" not in repr(evalckpt.find_runs(path).table(columns="heat"))


def test_in_a_table_of_one_column_a_run_without_a_config_goes_by_its_name(path):
    make(path / "a", 8, {"model": "small"})
    make(path / "scratch", 40)
    assert evalckpt.find_runs(path).table().best == ["scratch"]


def test_a_withdrawn_decision_is_explained_until_it_is_made_again(path):
    def notes():
        runs = evalckpt.find_runs(path)
        return [repr(one) for one in (evalckpt.open_run(path / "new"), runs, runs.table())]

    make(path / "old", 0)
    run = make(path / "new", 40, until=(until := evalckpt.Until(against=path / "old")))
    assert not any("no longer" in one for one in notes())
    evalckpt.label(path / "new", "ok", dict.fromkeys(run.sample(1), False))
    assert all("no longer has a decision" in one and "Run again" in one for one in notes())
    assert make(path / "new", 40, until=until).decision
    assert not any("no longer" in one for one in notes())


def test_a_summary_loads_no_record_and_equals_one_that_does(path, monkeypatch):
    make(path, 9, repeats=2, limit=7)
    view = view_of(evalckpt.open_run(path))
    loaded = summary_of(Run(view, view.rows))
    monkeypatch.setattr(Index, "load_all", lambda _: pytest.fail("Every record was loaded."))
    quick = summary_of(evalckpt.open_run(path))
    assert (quick.dataset, quick.tried) == (loaded.dataset, loaded.tried) and quick.tried[0] == 7
