"""An example that has not changed is known again, however it is spelled."""

import datetime as dt
import functools
import math
from pathlib import Path

import pandas
import pydantic
import pytest

import evalckpt
from evalckpt import PerExampleCheckpointer
from evalckpt.cli.main import main
from tests.rigs.evals import counts, records, rows


def frame(as_pandas_2):
    """pandas 2 has None for a missing string, and gives zones whose names were never hashed."""
    zone = dt.timezone(dt.timedelta(hours=1)) if as_pandas_2 else "Europe/Berlin"
    moment = pandas.Timestamp("2026-01-01T12:00Z").tz_convert(zone)
    notes = pandas.Series(["a", None if as_pandas_2 else math.nan], dtype=object)
    return pandas.DataFrame({"id": [0, 1], "note": notes, "size": [1, math.nan], "at": moment})


@pytest.mark.parametrize("keywords", [{}, {"key": "id"}, {"key": "id", "inputs": ["note"]}])
def test_a_frame_is_the_same_under_the_next_pandas(path, keywords):
    for as_pandas_2 in (True, False, False):
        run = evalckpt.evaluate(
            path, frame(as_pandas_2), len, scorers={"s": lambda *_: 1}, **keywords
        )
    assert counts(run) == (2, 2, 0, 0)
    assert len(records(path, "output")) == len(records(path, "score")) == 2
    evalckpt.evaluate(path, frame(False).fillna({"note": "b"}), len, **keywords)
    assert len(records(path, "output")) == 3


class Question(pydantic.BaseModel):
    text: str

    @functools.cached_property
    def words(self):
        return self.text.split()


def test_reading_a_cached_property_changes_no_example(path):
    examples = [Question(text="a b")]
    evalckpt.evaluate(path, examples, str)
    assert examples[0].words
    evalckpt.evaluate(path, examples, str)
    assert len(records(path, "output")) == 1


def loop(path, examples, stop_after=None, **keywords):
    made = []
    with PerExampleCheckpointer(path) as checkpointer:
        for key, example in checkpointer.pending(examples, **keywords):
            if len(made) == stop_after:
                break
            made.append(key)
            output = example["question"].upper()
            checkpointer.save(key, output, scores={"correct": output == example["answer"]})
    return made


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("at_first", [None, ["question"]])
def test_a_loop_with_inputs_keeps_an_output_but_no_score_of_a_corrected_answer(
    path, form, at_first
):
    examples = rows(3)
    examples[1]["answer"] = "wrong"
    loop(path, form(examples), key="id", inputs=at_first)
    for _ in range(2):
        assert loop(path, form(rows(3)), key="id", inputs=["question"]) == []
    assert main(["merge", f"{path}-merged", str(path)]) == 0
    for run in map(evalckpt.open_run, (path, f"{path}-merged")):
        assert (run[1].output, run[1].input, run[1].scores) == ("É1?", rows(3)[1], {})
        assert (run.summary()["correct"].mean, run.summary()["correct"].n) == (1, 2)
    examples[1]["question"] = "edited"
    assert loop(path, form(examples), key="id", inputs=["question"]) == [1]


@pytest.mark.parametrize("key", [None, "id"])
def test_the_command_goes_on_with_what_a_loop_saved(path, tmp_path, endpoint, key, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text(
        "id,question,answer\n" + "".join(f"{n},q{n},Q{n}\n" for n in range(10))
    )
    loop(path, evalckpt.read_dataset("a.csv"), stop_after=8, key=key)
    flags = f"--data a.csv --model m --prompt {{question}} --base-url {endpoint.url}".split()
    assert (
        main(["run", str(path), *flags, "--on-change", "keep", *(["--key", key] if key else [])])
        == 0
    )
    assert main(["resume", str(path)]) == 0
    assert len(endpoint.requests) == 2 and counts(evalckpt.open_run(path)) == (10, 10, 0, 0)


def test_evaluate_says_that_a_loop_made_the_saved_outputs(attempt, capsys):
    loop(attempt.path, rows(4), stop_after=3, key="id")
    attempt(rows(4), scorers=None)
    assert "were made by other code" in capsys.readouterr().err and attempt.calls == ["é3?"]


def test_a_task_that_is_given_less_than_before_runs_again(attempt):
    attempt(rows(2))
    attempt(rows(2), inputs=["question"])
    assert len(attempt.calls) == 2
