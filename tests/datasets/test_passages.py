import json

import pandas
import pytest

import evalckpt
from evalckpt import read_dataset
from evalckpt.cli.main import main

pytestmark = pytest.mark.filterwarnings("error:.*holds passages")


def drop_answer(number="", spans=(), **date):
    return {
        "number": number,
        "date": {"day": "", "month": "", "year": ""} | date,
        "spans": [*spans],
    }


DROP = {
    "game_1": {
        "passage": "Ann and Bo scored twice in May 1850.",
        "qa_pairs": [
            {"question": "How often?", "answer": drop_answer("2"), "query_id": "a"},
            {
                "question": "Who?",
                "answer": drop_answer(spans=["Ann", "Bo"]),
                "validated_answers": [drop_answer(spans=["Bo", "Ann"]), drop_answer()],
                "query_id": "b",
            },
        ],
    },
    "game_2": {
        "passage": "It ended in May 1850.",
        "qa_pairs": [{"question": "When?", "answer": drop_answer(month="May", year="1850")}],
    },
}
RACE = {
    "answers": ["B", "A"],
    "options": [["oak", "fig"], ["red", "blue"]],
    "questions": ["Which fruit?", "Which colour?"],
    "article": "A red fig.",
    "id": "high1.txt",
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="data.json", split_questions=True):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return read_dataset(tmp_path / name, split_questions=split_questions)

    return read


def test_drop_gives_a_row_for_each_question_with_its_answers_as_texts(read):
    rows = read(DROP)
    assert [(row["id"], row["passage_id"], row["question"], row["answers"]) for row in rows] == [
        ("game_1-1", "game_1", "How often?", ["2"]),
        ("game_1-2", "game_1", "Who?", ["Ann, Bo", "Bo, Ann"]),
        ("game_2-1", "game_2", "When?", ["May 1850"]),
    ]
    assert [row["passage"][:3] for row in rows] == ["Ann", "Ann", "It "]
    assert [row["passage"][:3] for row in read(DROP["game_1"])] == ["Ann", "Ann"]


def test_races_folder_of_text_files_gives_each_question_its_own_options(tmp_path):
    (tmp_path / "1.txt").write_text(json.dumps(RACE))
    (tmp_path / "README.txt").write_text("About this")
    assert read_dataset(tmp_path, split_questions=True)[1] == {
        "article": "A red fig.",
        "question": "Which colour?",
        "options": ["red", "blue"],
        "answer": "A",
        "id": "high1.txt-2",
        "passage_id": "high1.txt",
        "file": "1.txt",
    }


def test_coqa_gives_each_question_the_turns_before_it(read, tmp_path):
    def turns(*texts):
        return [{"input_text": text, "turn_id": n} for n, text in enumerate(texts, 1)]

    story = {"story": "Ann ran home.", "questions": turns("Who?", "Where?")}
    story |= {"answers": turns("Ann", "home"), "additional_answers": {"0": turns("Ann", "to it")}}
    first, second = read({"version": "1.0", "data": [story]})
    assert (first["history"], first["answers"]) == ([], ["Ann"])
    assert (second["question"], second["answers"]) == ("Where?", ["home", "to it"])
    assert second["history"] == [{"question": "Who?", "answer": "Ann"}]
    story = {"story": "", "questions": ["Who?", "Where?"], "answers": {"input_text": ["a", "b"]}}
    pandas.DataFrame([story]).to_parquet(tmp_path / "a.parquet")
    rows = read_dataset(tmp_path / "a.parquet", split_questions=True)
    assert [row["answers"] for row in rows] == [["a"], ["b"]]


def test_multirc_and_mrqa_give_a_row_for_each_question(read):
    asked = [{"question": "Who?", "answers": [{"text": "Ann", "label": 1}], "idx": 7}]
    line = json.dumps({"idx": 0, "passage": {"text": "Ann ran.", "questions": asked}})
    assert read(line, "a.jsonl") == [{"passage_idx": 0, "passage": "Ann ran.", **asked[0]}]
    line = json.dumps({"context": "Ann ran.", "qas": asked})
    assert read(f'{{"header": {{}}}}\n{line}', "a.jsonl") == [{"context": "Ann ran.", **asked[0]}]


@pytest.mark.parametrize(
    "rows",
    [
        [{"topic": "a", "questions": ["Why?", "How?"]}],
        [{"context": "a", "question": "Why?", "questions": ["How?"]}],
        [{"text": "a", "problems": [{"kind": "typo"}]}],
        [{"text": "a", "problems": ["flu", "cough"]}],
        [{"text": "a", "questions": 3}],
    ],
)
def test_other_rows_with_lists_stay_whole(read, rows):
    assert read(rows, split_questions=None) == rows


def test_one_row_that_is_no_passage_is_named(read):
    with pytest.warns(UserWarning, match="line 2 is not a passage"):
        assert read(f'{json.dumps(RACE)}\n{{"id": 2}}', "a.jsonl") == [RACE, {"id": 2}]


def test_python_warns_until_the_user_chooses(read):
    with pytest.warns(UserWarning, match="split_questions=False"):
        assert len(read(DROP, split_questions=None)) == 3
    assert read(DROP, split_questions=False) == [{"id": n, **row} for n, row in DROP.items()]


def test_a_run_that_began_on_passages_keeps_them_until_asked(tmp_path, path, endpoint, capsys):
    data = tmp_path / "drop.json"
    flags = ["--data", str(data), "--model", "m", "--base-url", endpoint.url, "--key", "id"]
    data.write_text(json.dumps({"game_0": {"passage": "Nothing."}}))  # records no choice
    assert main(["run", str(path), *flags, "--prompt", "{passage}"]) == 0
    data.write_text(json.dumps({"game_0": {"passage": "Nothing.", "qa_pairs": []}} | DROP))
    for calls in (3, 0):
        assert main(["resume", str(path)]) == 0 and len(endpoint.taken()) == calls
    assert list(evalckpt.open_run(path)) == ["game_0", "game_1", "game_2"]
    assert "started with a row for each passage" in capsys.readouterr().err
    assert main(["resume", str(path), "--split-questions"]) == 0
    assert main(["run", str(path), *flags, "--prompt", "{passage}"]) == 0
    assert list(evalckpt.open_run(path)) == ["game_1-1", "game_1-2", "game_2-1"]


def test_a_new_run_has_questions_and_an_error_says_so(tmp_path, path, endpoint, capsys):
    (tmp_path / "drop.json").write_text(json.dumps(DROP))
    start = ["run", str(path), "--data", str(tmp_path / "drop.json"), "--model", "m"]
    start += ["--base-url", endpoint.url, "--prompt"]
    assert main([*start, "{qa_pairs}"]) == 2 and "--no-split-questions" in capsys.readouterr().err
    for calls in (3, 0):
        assert main([*start, "{passage} {question}"]) == 0 and len(endpoint.taken()) == calls
