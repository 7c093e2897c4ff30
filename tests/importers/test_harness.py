"""lm-evaluation-harness's perplexities, file names and old logs, on made-up logs."""

import json
import math

import pytest

import evalckpt
from evalckpt.cli.main import main

TIME = "2026-01-02T03-04-05.678"


def write(folder, lines, totals, results="results"):
    folder.mkdir()
    lines = [{"doc": {"q": line["doc_id"]}, "resps": [["r"]], **line} for line in lines]
    (folder / f"samples_t_{TIME}.jsonl").write_text("".join(json.dumps(n) + "\n" for n in lines))
    if totals:
        (folder / f"{results}_{TIME}.json").write_text(json.dumps(totals))
    return folder


def bring(source, out):
    assert main(["import", str(source), str(out)]) == 0
    return evalckpt.open_run(out)


@pytest.mark.parametrize(
    ("metric", "aggregation", "length"),
    [
        ("perplexity", "perplexity", None),
        ("word_perplexity", "weighted_perplexity", 2),
        ("byte_perplexity", None, 9),
        ("bits_per_byte", None, 9),
        ("own", "perplexity", None),
    ],
)
def test_a_lower_perplexity_is_better(tmp_path, metric, aggregation, length):
    runs = []
    for name, perplexity in (("old", 27.9), ("new", 4.0)):
        values = [-math.log(perplexity) + (n - 10) * perplexity / 1000 for n in range(21)]
        lines = [
            {
                "doc_id": n,
                "filter": "none",
                "metrics": [metric],
                metric: [v, length] if length else v,
            }
            for n, v in enumerate(values)
        ]
        totals = {
            "results": {"t": {f"{metric},none": perplexity}},
            "configs": {"t": {"metric_list": [{"metric": metric, "aggregation": aggregation}]}},
        }
        runs.append(run := bring(write(tmp_path / name, lines, totals), tmp_path / f"{name}-run"))
        assert list(run.summary()) == ["log_likelihood"]
        assert run.summary()["log_likelihood"].mean == pytest.approx(-math.log(perplexity))
        assert (run.metrics[metric].value, run.metrics[metric].lower_is_better) == (
            perplexity,
            True,
        )
    assert "new-run is better than" in repr(evalckpt.compare(*runs))


def test_errors_are_lower_is_better_whatever_the_log_says(tmp_path, path):
    lines = [{"doc_id": 0, "perplexity": 4.0, "ter": ["a", "b"]}]
    totals = {"results": {"t": {"ter,none": 30}}, "higher_is_better": {"t": {"ter": True}}}
    run = bring(write(tmp_path / "log", lines, totals), path)
    assert run.metrics["ter"].lower_is_better
    assert "Lower is better for perplexity" in repr(evalckpt.compare(run, run))


@pytest.mark.parametrize("source", ["", f"x_{TIME}.json", f"samples_t_{TIME}.jsonl"])
def test_a_results_file_is_found_by_its_time_whatever_its_name(tmp_path, path, source):
    totals = {"results": {"t": {"f1,none": 0.25}}, "model_name": "mine"}
    folder = write(tmp_path / "log", [{"doc_id": 0, "acc": 1}], totals, results="x")
    (folder / f"notes_{TIME}.json").write_text("{}")
    (folder / "a_2025-01-02T03-04-05.json").write_text(json.dumps(totals | {"model_name": "other"}))
    run = bring(folder / source, path)
    assert (run.config["model"], run.metrics["f1"].value) == ("mine", 0.25)


def test_a_results_file_alone_says_how_to_get_samples(tmp_path, path, capsys):
    (tmp_path / f"x_{TIME}.json").write_text('{"results": {}}')
    assert main(["import", str(tmp_path / f"x_{TIME}.json"), str(path)]) == 2
    assert "--log_samples" in capsys.readouterr().err


FILTERS = {"t": {"filter_list": [{"name": "strict"}, {"name": "loose"}]}}


@pytest.mark.parametrize(
    ("totals", "names"),
    [
        ({"results": {"t": {"em,strict": 0.5, "em,loose": 1}}}, ["strict", "loose"]),
        ({"results": {"t": {"em,loose": 1}}, "configs": FILTERS}, ["strict", "loose"]),
        (None, ["filter-1", "filter-2"]),
    ],
)
def test_an_old_log_keeps_both_of_its_unnamed_filters(tmp_path, path, totals, names):
    lines = [{"doc_id": n % 2, "em": int(n > 0), "doc_hash": "123"} for n in range(4)]
    run = bring(write(tmp_path / "log", lines, totals), path)
    means = {name: score.mean for name, score in run.summary().items()}
    assert means == {f"em,{names[0]}": 0.5, f"em,{names[1]}": 1} and not run.metrics
