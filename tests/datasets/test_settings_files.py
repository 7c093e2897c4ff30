"""The settings files of multiple-choice benchmarks, on made-up rows in their published layouts."""

import json
import re

import pandas
import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs import needs
from tests.rigs.endpoint import reply

TREES = ["oak", "elm", "ash", "yew", "fir", "box", "bay", "may", "teak"]


@pytest.fixture
def start(path, endpoint):
    """Runs a settings file against a model that always picks the fig."""

    def answer(body):
        return reply(f"Answer: {re.search(r'(?m)^(.)[.] fig$', body['messages'][0]['content'])[1]}")

    def start(name, data, *flags, run=path):
        settings = str(needs.ROOT / f"examples/{name}.toml")
        flags = ["--data", str(data), "--base-url", endpoint.url, *flags]
        assert main(["run", str(run), settings, *flags]) == 0
        results = evalckpt.open_run(run).items()
        return {key: (one.output, one.scores.get("choice")) for key, one in results}

    endpoint.answer = answer
    return start


def test_mmlu_pro_has_up_to_ten_options(start, tmp_path):
    rows = [
        {"question_id": 70, "options": [*TREES, "fig"], "answer": "J", "answer_index": 9},
        {"question_id": 71, "options": ["fig", "oak"], "answer": "B", "answer_index": 1},
    ]
    rows = [row | {"question": "Which?", "cot_content": "", "category": "biology"} for row in rows]
    pandas.DataFrame(rows).to_parquet(data := tmp_path / "test.parquet")
    assert start("mmlu-pro", data) == {70: ("Answer: J", True), 71: ("Answer: A", False)}


@pytest.mark.parametrize("name", ["ARC-Test.jsonl", "test.parquet"])
def test_arc_is_read_in_both_layouts_whatever_its_labels(start, tmp_path, endpoint, name):
    rows, texts, data = [], ["oak", "fig", "elm", "ash"], tmp_path / name
    for key, labels, right in (("a", "ABCD", "B"), ("b", "1234", "2"), ("c", "1234", "1")):
        choices = [{"text": t, "label": label} for t, label in zip(texts, labels, strict=True)]
        row = {"question": {"stem": f"Which {key}?", "choices": choices}}
        if name == "test.parquet":
            row = {"question": f"Which {key}?", "choices": {"text": texts, "label": list(labels)}}
        rows.append({"id": key, **row, "answerKey": right})
    if name == "test.parquet":
        pandas.DataFrame(rows).to_parquet(data)
    else:
        data.write_text("\n".join(map(json.dumps, rows)))
    results = start("arc", data)
    assert min(endpoint.prompts()).startswith("Which a?\n\nA. oak\nB. fig\nC. elm\nD. ash\n\n")
    assert [is_right for _, is_right in results.values()] == [True, True, False]


@pytest.fixture
def gpqa(tmp_path):
    rows = [
        {
            "Pre-Revision Question": "Which of all these plants is a fruit?",
            "Question": f"Which is fruit {n}?\n",
            "Correct Answer": "fig\n",
            **{f"Incorrect Answer {number}": TREES[number] for number in (1, 2, 3)},
            "Later remarks (added by the item's author)": "No change was asked for",
            "Record ID": f"rec{n}",
        }
        for n in range(12)
    ]
    pandas.DataFrame(rows).to_csv(tmp_path / "gpqa.csv", index=False)
    return tmp_path / "gpqa.csv"


def test_gpqas_order_is_the_same_under_limits_shards_and_resumes(start, gpqa, path, endpoint):
    whole = start("gpqa", gpqa, run=path.with_name("whole"))
    assert set(whole.values()) == {(f"Answer: {letter}", True) for letter in "ABCD"}
    prompts = sorted(endpoint.prompts())
    endpoint.taken()
    for flags in (["--limit", "3"], ["--shard", "1/2"]):
        start("gpqa", gpqa, *flags)
    assert main(["resume", str(path), "--all"]) == 0
    assert start("gpqa", gpqa) == whole and sorted(endpoint.prompts()) == prompts
    other = start("gpqa", gpqa, "--shuffle-seed", "1")
    assert other != whole and all(is_right for _, is_right in other.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shuffle-seed", "1"], "needs --shuffle-options"),
        (["--shuffle-options", "a,b"], "needs --target"),
        (["--shuffle-options", "a,b", "--target", "Question"], "line 2 cannot be shuffled"),
    ],
)
def test_a_slip_in_the_shuffle_is_refused_before_a_run_is_made(gpqa, path, capsys, flags, message):
    assert main(["run", str(path), "--data", str(gpqa), "--task", "builtins:str", *flags]) == 2
    assert message in capsys.readouterr().err and not path.exists()
