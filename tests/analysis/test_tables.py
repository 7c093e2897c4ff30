import csv
import datetime
import json
import math
import sys

import fsspec
import numpy
import pandas
import pytest
from PIL import Image

import evalckpt
from evalckpt import Output
from tests.records.test_values import VALUES
from tests.rigs.evals import counts, rows
from tests.rigs.processes import wait_until

READERS = {
    "jsonl": lambda file: pandas.DataFrame(map(json.loads, file), dtype=object),
    "csv": pandas.read_csv,
    "parquet": pandas.read_parquet,
}


def read(url):
    with fsspec.open(str(url)) as file:
        return READERS[str(url).rpartition(".")[2]](file)


def echo(path, values):
    return evalckpt.evaluate(path, range(len(values)), lambda n: values[n], key=int)


def test_a_run_is_a_mapping_and_a_filter_keeps_its_attributes(attempt):
    run = attempt(rows(4), config={"m": 1}, custom="note", repeats=2)
    assert (list(run), len(run), 3 in run, "3" in run, run.get(9)) == (
        [0, 1, 2, 3],
        4,
        True,
        False,
        None,
    )
    second = run.filter(lambda result: result.repeat == 1 and result.key > 1)
    assert (list(second), second[2].repeat, counts(second)) == ([2, 3], 1, (2, 2, 0, 0))
    assert (second.config, second.custom, second.summary()["correct"].n) == ({"m": 1}, "note", 2)


def test_the_frame_has_the_documented_columns_with_proper_dtypes(path):
    def task(example):
        return Output(
            {"text": "a", "ratio": 1 / example["id"]}, usage={"tokens": 3}, metadata={"m": 1}
        )

    run = evalckpt.evaluate(path, rows(3), task, key="id", scorers={"ok": lambda e, o: True})
    frame = run.to_pandas()
    kinds = {
        name: "text" if pandas.api.types.is_string_dtype(kind) else str(kind)
        for name, kind in frame.dtypes.items()
    }
    assert list(kinds.items()) == [
        *[("key", "int64"), ("repeat", "int64"), ("status", "category"), ("input.id", "int64")],
        *[("input.question", "text"), ("input.answer", "text"), ("output.text", "text")],
        *[("output.ratio", "float64"), ("score.ok", "boolean"), ("error", "text")],
        *[("seconds", "float64"), ("usage.tokens", "Int64")],
    ]
    assert frame["error"][0] == "ZeroDivisionError: division by zero"
    chosen = run.to_pandas(["output.ratio", "metadata", "key", "started"])
    assert list(chosen) == ["output.ratio", "metadata.m", "key", "started"]
    assert chosen["started"].dt.year.min() > 2020


def test_numpy_numbers_and_times_get_columns_of_their_kind(path, tmp_path):
    moment = datetime.datetime(2024, 1, 2, tzinfo=datetime.timezone.utc)
    numbers = {"f": numpy.float32(-0.5), "i": numpy.int8(3), "b": numpy.True_}
    times = {"at": moment, "took": datetime.timedelta(1), "mixed": moment}
    other = {"f": 1.0, "i": 4, "b": False, "mixed": datetime.datetime.min}
    run = echo(path, [numbers | times, other])
    assert [kind.kind for kind in run.to_pandas(["output"]).dtypes] == list("fibMmO")
    assert run.to_pandas()["output.at"][0] == moment
    run.export(tmp_path / "out.parquet", columns=["output.f", "output.i", "output.b"])
    assert read(tmp_path / "out.parquet").values.tolist() == [[-0.5, 3, True], [1.0, 4, False]]


def test_only_the_columns_asked_for_are_decoded(path):
    run = echo(path, [{"small": 1, "large": "x" * 50_000}])
    next(path.glob("blobs/*")).unlink()
    assert run.to_pandas(["key", "output.small"]).values.tolist() == [[0, 1]]
    assert run.to_pandas()["status"][0] == "damaged"
    with pytest.raises(evalckpt.EvalckptError, match="blob is missing"):
        run.to_pandas(["output"])


@pytest.mark.parametrize("suffix", READERS)
@pytest.mark.parametrize("folder", ["{}", "file://{}", "memory://{}"])
def test_an_export_has_each_repeat_in_dataset_order_with_failures(
    attempt, tmp_path, folder, suffix
):
    attempt.faults = {"é1?": ValueError("no")}
    url = f"{folder.format(tmp_path)}/out.{suffix}"
    attempt(rows(3)[::-1], repeats=2, workers=4).export(url)
    frame = read(url)
    assert list(frame["key"]) == [2, 2, 1, 1, 0, 0] and list(frame["repeat"]) == [0, 1] * 3
    assert list(frame["status"][1:3]) == ["done", "failed"]
    assert (frame["output"][0], frame["error"][2]) == ("É2?", "ValueError: no")


@pytest.mark.parametrize("suffix", READERS)
def test_every_export_takes_outputs_of_mixed_and_odd_types(tmp_path, suffix):
    values = [
        1,
        {"a": 1},
        {"a": "x"},
        10**5000,
        Image.new("RGB", (2, 2)),
        numpy.longdouble(1),
        *VALUES,
    ]
    run = echo(tmp_path / "run", values)
    run.export(tmp_path / f"out.{suffix}")
    frame = read(tmp_path / f"out.{suffix}")
    assert len(frame) == len(run.to_pandas()) == len(values)
    assert (str(frame["output"][0]), frame["output.a"][2]) == ("1", "x")


@pytest.mark.parametrize("suffix", READERS)
def test_an_empty_run_exports(tmp_path, suffix):
    echo(tmp_path / "run", []).export(tmp_path / f"out.{suffix}")
    assert len(read(tmp_path / f"out.{suffix}")) == 0


def test_json_lines_are_strict_and_lose_no_number(tmp_path):
    echo(tmp_path / "run", [math.nan, 2**80, "a\u2028b", {1: 0, "1": 1}]).export(
        tmp_path / "o.jsonl"
    )
    lines = (tmp_path / "o.jsonl").read_text(encoding="utf-8").splitlines()
    found = [json.loads(line, parse_constant=pytest.fail)["output"] for line in lines]
    assert found == ["NaN", 2**80, "a\u2028b", [[1, 0], ["1", 1]]]


def test_text_stays_text_in_a_spreadsheet(tmp_path):
    values = ["=1+1", "+A1", "-2+3", "@x", "\t=1", " =1", "-5", -5, 'a,"b"\r\nc', "007"]
    echo(tmp_path / "run", values).export(tmp_path / "out.csv")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        found = [row["output"] for row in csv.DictReader(file)]
    assert found == [*(f"'{text}" for text in values[:6]), "-5", "-5", *values[8:]]


def test_text_stays_text_on_a_terminal_and_in_a_notebook(attempt):
    attempt.faults = {"é0?": ValueError("<script>\x1b[2J $a$")}
    run = attempt(rows(2), scorers={"<b>\x1b": lambda e, o: 1})
    assert "\x1b" not in repr(run) + repr(run[0]) + run._repr_html_()
    assert "<script>" not in run._repr_html_() and "&lt;script&gt;" in run._repr_html_()


@pytest.mark.slow
def test_an_export_that_is_killed_leaves_the_earlier_file(script):
    echo(script.folder / "run", ["x" * 2000] * 20_000)
    (script.folder / "out.csv").write_text("earlier")
    child = script.spawn(sys.executable, "-m", "evalckpt", "export", "run", "out.csv")
    wait_until(lambda: any(p.stat().st_size for p in script.folder.glob(".evalckpt-tmp-*")))
    script.kill_at(child, 0)
    assert (script.folder / "out.csv").read_text() == "earlier"
