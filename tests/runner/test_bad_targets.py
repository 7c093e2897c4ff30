"""A few malformed targets leave their examples unscored, and a run with mostly those is refused."""

import itertools
import json

import pytest

import evalckpt
from evalckpt import BadInput, Match
from evalckpt.cli.main import main
from evalckpt.store.examples import in_shard
from tests.rigs.evals import records
from tests.rigs.readings import check_snapshot

forms = pytest.mark.parametrize("form", [list, iter])


def rows(size, bad=()):
    return [{"id": n, "t": "n/a" if n in bad else n} for n in range(size)]


@pytest.fixture
def calls():
    return []


@pytest.fixture
def start(path, calls):
    def task(example):
        calls.append(example["id"])
        return f"The answer is {example['id']}."

    def start(examples, folder=path, **keywords):
        usual = {"scorers": {"m": Match("number", "t")}, "key": "id", "inputs": ["id"]}
        return evalckpt.evaluate(folder, examples, task, version=1, **usual | keywords)

    return start


@forms
def test_two_of_250_are_unscored_and_named_until_they_are_mended(start, path, calls, form, capsys):
    scorers = {"m": Match("number", "t"), "id": Match("number", "id")}
    run = start(form(rows(250, {0, 77})), scorers=scorers, max_errors=1, repeats=2)
    score = run.summary()["m"]
    assert (score.mean, score.n, score.unscored, score.not_applicable) == (1, 496, 4, 0)
    assert score.majority.mean == 1 and run.summary()["id"].n == 500
    assert (run.bad_targets, run.state, run.errors()) == ({"m": [0, 77]}, "complete", {})
    for note in (capsys.readouterr().err, repr(run)):
        assert "m: 2 examples are unscored" in note and "keys 0, 77." in note and "'n/a'" in note
    check_snapshot(path)
    start(form(rows(250, {0, 77})), scorers=scorers, repeats=2)
    assert len(records(path, "score")) == 1000
    run = start(form(rows(250, {77})), scorers=scorers, repeats=2)
    assert run.bad_targets == {"m": [77]} and run[0].scores["m"] is True and len(calls) == 500


@forms
def test_many_in_a_row_neither_stop_nor_refuse_a_run_whose_other_targets_are_good(start, form):
    run = start(form(rows(301, range(150))))
    assert (run.summary()["m"].n, list(run)) == (151, list(range(301)))
    assert "and 140 more" in repr(run)


def test_rows_that_were_read_ahead_are_kept_apart_from_a_dict_that_is_refilled(start):
    def refilled():
        shared = {}
        for row in rows(5, {0}):
            shared.update(row)
            yield shared

    assert [result.input for result in start(refilled()).values()] == rows(5, {0})


@forms
@pytest.mark.parametrize("selection", [{"limit": 1}, {"only": [9]}, {"shard": (0, 3)}])
def test_a_selection_of_only_bad_targets_is_not_refused(start, form, selection):
    bad = {0, 9, *(n for n in range(30) if in_shard(n, (0, 3)))}
    score = start(form(rows(30, bad)), **selection).summary()["m"]
    assert score.n == 0 and score.unscored > 0
    assert start(form(rows(30, bad)), rescore=True, **selection).summary()["m"] == score


@forms
def test_a_selection_of_good_targets_runs_however_bad_the_others_are(start, form):
    examples = [{"id": 0, "t": {"text": ["0"]}}, *rows(10, range(9))[1:]]
    assert start(form(examples), only=[9]).summary()["m"].mean == 1


@forms
@pytest.mark.parametrize("more", [{}, {"limit": 1}, {"shard": (1, 4)}, {"dry_run": True}])
@pytest.mark.parametrize(
    ("row", "message"),
    [({"t": "few"}, "of the 40 targets"), ({}, "no field 't'"), ({"t": {"a": 1}}, "is a record")],
)
def test_a_wrong_field_is_refused_before_any_call(start, calls, form, more, row, message):
    with pytest.raises(BadInput, match=message):
        start(form([{"id": n} | row for n in range(40)]), **more)
    assert calls == []


def test_a_stream_that_never_ends_is_refused_too(start, calls):
    with pytest.raises(BadInput, match="1,000 of the 1,000"):
        start({"id": n} for n in itertools.count())
    assert calls == []


def test_a_list_is_judged_by_all_its_rows(start, calls):
    with pytest.raises(BadInput, match="1,001 of the 2,001"):
        start(rows(2001, range(1000, 2001)))
    start(rows(2001, range(1000)), dry_run=True)
    assert calls == []


@forms
def test_a_dry_run_names_them(start, form, capsys):
    start(form(rows(5, {3})), dry_run=True)
    assert "malformed target is mended: key 3." in capsys.readouterr().out


def test_the_gate_fails_only_if_a_verdict_was_lost(start, tmp_path):
    good, bad = start(rows(9), tmp_path / "a"), start(rows(9, {3}), tmp_path / "b")
    assert (
        evalckpt.compare(bad, bad).regressions() == evalckpt.compare(bad, good).regressions() == []
    )
    assert len(evalckpt.compare(good, bad).regressions()) == 1


def test_the_command_succeeds_and_a_resume_scores_the_mended_example(
    path, tmp_path, endpoint, capsys
):
    def write(bad):
        lines = (json.dumps(row | {"q": "say"}) for row in rows(4, bad))
        (tmp_path / "data.jsonl").write_text("\n".join(lines))

    write({2})
    flags = ["--data", str(tmp_path / "data.jsonl"), "--key", "id", "--prompt", "{q} {id}"]
    flags += ["--model", "m", "--base-url", endpoint.url, "--scorer", "number", "--target", "t"]
    assert main(["run", str(path), *flags, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bad_targets"] == {"number": [2]}
    assert main(["resume", str(path)]) == main(["status", str(path)]) == 0
    write(())
    assert main(["resume", str(path)]) == 0 and len(endpoint.requests) == 4
    assert evalckpt.open_run(path).summary()["number"].n == 4
