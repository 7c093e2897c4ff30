"""Steps as a column and as a table, and a folder of runs as one table."""

import json
from random import Random

import pandas
import pytest

import evalckpt
from evalckpt import Output, step
from evalckpt.cli.main import main
from tests.analysis.test_tables import read
from tests.rigs.endpoint import by_chat, costing
from tests.rigs.needs import ROOT


@pytest.fixture
def start(path, endpoint):
    """Runs a task of two calls with a judge of one. Each call costs $0.25."""
    endpoint.answer, url = costing(0.25), endpoint.url

    def start(ending="!", **keywords):
        return evalckpt.evaluate(
            path,
            ["a", "b"],
            lambda text: by_chat(url, by_chat(url, text) + ending),
            scorers={"judge": lambda text, output: bool(by_chat(url, f"judge {output}"))},
            key=str,
            **keywords,
        )

    return start


def test_each_call_of_the_task_and_the_scorers_is_a_row(start):
    run = start(repeats=2)
    calls = run.steps_to_pandas()
    assert list(zip(calls.key, calls["repeat"], calls.step, strict=True)) == [
        (key, repeat, number) for key in "ab" for repeat in (0, 1) for number in (0, 1, 0)
    ]
    assert list(calls.scorer.fillna("task")) == ["task", "task", "judge"] * 4
    assert set(calls.model) == {"m"} and set(calls["usage.prompt_tokens"]) == {5}
    assert calls["usage.usd"].sum() == run.usage["usd"] == 3 and not calls.replayed.any()
    assert calls.seconds[1] == run["a"].steps[1].seconds > 0
    assert (calls.messages[1][0]["content"], calls.output[1]["content"]) == ("A!", "A!")
    assert set(run.filter(lambda result: result.key == "b").steps_to_pandas().key) == {"b"}


def test_a_replayed_call_is_marked_even_after_a_merge(start, path, tmp_path):
    start()
    start("?", on_change="update")
    assert main(["merge", str(tmp_path / "merged"), str(path)]) == 0
    for run in map(evalckpt.open_run, (path, tmp_path / "merged")):
        marks = [list(one.steps_to_pandas().replayed) for one in run.revisions]
        assert marks == [[False] * 6, [True, False, False] * 2]


def test_a_released_run_shows_which_calls_its_update_replayed():
    run = evalckpt.open_run(ROOT / "tests/golden/format-2/agent-run")
    assert [one.steps_to_pandas().replayed.sum() for one in run.revisions] == [0, 4]


def test_a_call_that_is_reused_from_another_run_is_marked(tmp_path, endpoint):
    chat = evalckpt.Chat("m", "{q}", base_url=endpoint.url)
    evalckpt.evaluate(tmp_path / "smoke", [{"q": "a"}], chat)
    run = evalckpt.evaluate(
        tmp_path / "full", [{"q": "a"}, {"q": "b"}], chat, reuse=[tmp_path / "smoke"]
    )
    assert list(run.steps_to_pandas().replayed) == [True, False]


def test_a_row_whose_step_is_damaged_says_so(path):
    evalckpt.evaluate(path, [1], lambda n: len(step("big", Random(n).randbytes, 200_000)))
    for blob in (path / "blobs").rglob("*"):
        if blob.is_file():
            blob.write_bytes(b"damage")
    run = evalckpt.open_run(path)
    assert list(run.to_pandas(["status", "steps"]).status) == ["damaged"]
    with pytest.raises(evalckpt.Damaged):
        run.steps_to_pandas()


def test_an_outer_step_has_only_its_own_usage(path):
    def inner(n):
        return Output(n, usage={"usd": 0.1})

    def outer(n):
        return Output([step("inner", inner, m) for m in range(3)], usage={"usd": n})

    run = evalckpt.evaluate(path, [0, 2], lambda n: step("outer", outer, n), key=int)
    calls = run.steps_to_pandas()
    assert list(calls.depth) == [0, 1, 1, 1] * 2
    assert list(calls["usage.usd"]) == pytest.approx([0, 0.1, 0.1, 0.1, 2, 0.1, 0.1, 0.1])


def test_a_run_with_no_steps_has_an_empty_table_with_the_usual_columns(path):
    run = evalckpt.evaluate(path, [1], lambda n: Output(n, metadata={"steps": 7}))
    calls = run.steps_to_pandas()
    assert calls[~calls.replayed]["usage.usd"].sum() == len(calls) == 0
    assert list(run.to_pandas(["steps"]).steps) == [[]] and list(run.summary(by="steps")) == [7]


@pytest.mark.parametrize("suffix", ["pandas", "jsonl", "csv", "parquet"])
def test_steps_are_a_column_that_can_be_asked_for(start, tmp_path, suffix):
    run, columns = start(), ["key", "steps", "score_steps"]
    assert "steps" not in run.to_pandas()
    if suffix != "pandas":
        run.export(tmp_path / f"out.{suffix}", columns=columns)
    frame = run.to_pandas(columns) if suffix == "pandas" else read(tmp_path / f"out.{suffix}")
    cells = frame["steps"][1], frame["score_steps.judge"][1]
    task, judge = map(json.loads, cells) if suffix in ("csv", "parquet") else cells
    assert [one["messages"][0]["content"] for one in task + judge] == ["b", "B!", "judge B!"]
    assert task[0]["output"]["content"] == "B" and task[0]["usage"]["usd"] == 0.25


@pytest.fixture
def folder(tmp_path):
    """Two runs that differ in their keys, scores and configs."""
    root = tmp_path / "runs"
    scorers = {"odd": lambda n, output: n % 2 == 1}
    evalckpt.evaluate(root / "a", [1, 2], str, key=int, config={"model": "x"}, scorers=scorers)
    config = {"model": "y", "sampling": {"top_p": 0.5}}
    evalckpt.evaluate(root / "deep/b", ["k"], lambda k: step("ask", len, k), key=str, config=config)
    return root


@pytest.mark.parametrize("suffix", ["pandas", "jsonl", "csv", "parquet"])
def test_a_folder_of_runs_is_one_table(folder, tmp_path, suffix):
    out = tmp_path / f"out.{suffix}"
    assert suffix == "pandas" or main(["export", str(folder), str(out)]) == 0
    frame = evalckpt.find_runs(folder).results_to_pandas() if suffix == "pandas" else read(out)
    assert list(frame)[:4] == ["run", "config.model", "config.sampling.top_p", "key"]
    assert list(frame.run) == ["a", "a", "deep/b"] and list(frame["config.model"]) == list("xxy")
    assert list(frame["score.odd"][:2]) == [True, False] and pandas.isna(frame["score.odd"][2])


def test_a_folders_table_always_names_the_run(folder):
    runs = evalckpt.find_runs(folder)
    assert list(runs.results_to_pandas(["output"])) == ["run", "output"]
    calls = runs.steps_to_pandas()
    assert calls[["run", "config.model", "name"]].values.tolist() == [["deep/b", "y", "ask"]]
    with pytest.raises(evalckpt.BadInput, match="holds the run's own records"):
        runs.export(folder / "a/log/out.jsonl")


def test_a_folders_export_names_a_run_that_does_not_open(folder, tmp_path, capsys):
    (folder / "a/evalckpt.json").write_text('{"format": 99, "tool": "evalckpt"}')
    assert main(["export", str(folder), str(tmp_path / "out.csv")]) == 1
    assert "a does not open" in capsys.readouterr().out
    assert list(read(tmp_path / "out.csv").run) == ["deep/b"]
