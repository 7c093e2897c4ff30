import csv
import json

import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.formats.spreadsheets import is_saved_as

pytestmark = pytest.mark.usefixtures("no_syncs")

KEYS = ["a", "007", "=sum", "8", "true"]


def run_of(path, keys=KEYS, task=lambda row: f"=say {row['id']}\nété", **keywords):
    scorers = {"correct": lambda row, output: True, "style": lambda row, output: 3}
    rows = [{"id": key, "answer": 4} for key in keys]
    return evalckpt.evaluate(path, rows, task, key="id", scorers=scorers, **keywords)


@pytest.fixture
def give(path, tmp_path, capsys):
    """Run the command on a table, and return what it printed."""

    def give(table, *options, status=0, encoding="utf-8", name="labels.csv"):
        if table is not None:
            (tmp_path / name).write_bytes(table.encode(encoding))
        capsys.readouterr()
        assert main(["label", str(path), str(tmp_path / name), *options]) == status
        return "".join(capsys.readouterr())

    return give


def labels(path, score="correct"):
    results = evalckpt.open_run(path).results()
    return {result.key: result.labels[score] for result in results if score in result.labels}


def export(path, *options):
    assert main(["export", str(path), str(path.parent / "labels.csv"), *options]) == 0


def fill(path, column, cells):
    """Put cells in a column of the exported table, from the top."""
    with open(path.parent / "labels.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for row, cell in zip(rows, cells, strict=False):
        row[column] = cell
    with open(path.parent / "labels.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_is_read_as_a_spreadsheet_saves_it(path, give, encoding):
    run_of(path)
    table = " Key ;CORRECT;Style ;Helpful;Answer;Notes\r\na;WAHR;2,5;y;4;süß\r\n7;0;;;4;\r\n"
    printed = give(table + "'=sum;No;4;N;4;\r\n8,0;;1;;4;\r\nTRUE;Sí;;;4;\r\n", encoding=encoding)
    assert labels(path) == {"a": True, "007": False, "=sum": False, "true": True}
    assert labels(path, "style") == {"a": 2.5, "=sum": 4, "8": 1}
    assert labels(path, "Helpful") == {"a": True, "=sum": False}
    assert evalckpt.open_run(path)["a"].label_notes["correct"] == "süß"
    assert "4 new" in printed and "agrees with 2 of 4" in printed and "not read: Answer" in printed


def test_labels_are_kept_changed_and_taken_back(path, give):
    run_of(path)
    give("a,no,why\n8,no,\n007,wrong,\ntrue,no,\n", "--columns", "key,correct,note")
    printed = give("id,human\na,no\n8,yes\n007,remove\ntrue,\n", "--score", "correct", "--json")
    counts = {"new": 0, "changed": 1, "removed": 1, "unchanged": 1}
    assert json.loads(printed)["labels"] == {"correct": counts}
    assert json.loads(printed)["changed"] == {"correct": ["8"]}
    assert labels(path) == {"a": False, "8": True, "true": False}
    assert evalckpt.open_run(path)["a"].label_notes == {"correct": "why"}
    give(None, "--score", "correct", "--remove")
    assert labels(path) == {"true": False}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("8,maybe,", "'maybe' in the column correct. Write yes or no."),
        ("8,2,", "Write yes or no."),
        ("8,,yes", "Write a number."),
        ("8,,1e999", "Write a number."),
        ('8,,"1,000"', "may separate thousands"),
        ("b,yes,", "has no such example"),
        (",yes,", "has no key"),
        ("a,no,", "than line 2 does"),
        ("true,no,", "its status is pending"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_saved(path, give, row, message):
    run_of(path, limit=4)
    printed = give(f"key,correct,style\na,yes,1\n{row}\n", status=2)
    assert "labels.csv, line 3 " in printed and message in printed
    assert labels(path) == labels(path, "style") == {}


def test_an_export_gives_no_labels_until_a_column_is_added_or_named(path, give):
    run_of(path)
    export(path)
    assert "holds what the scorer gave" in give(None, status=2)
    assert "holds what the scorer gave" in give(None, "--score", "correct", status=2)
    fill(path, "correct", ["no", "", "yes"])
    give(None)
    assert labels(path) == {"a": False, "=sum": True} and labels(path, "style") == {}
    export(path)
    fill(path, "label.correct", ["False", "no"])
    assert "1 new, 2 unchanged" in give(None)
    assert "5 new" in give(None, "--from", "score.style")


def test_an_exported_sample_comes_back_as_a_random_sample(path, give):
    run = run_of(path, range(60), lambda row: {"text": f"00{row['id']}", "n": 0.5}, repeats=2)
    export(path, "--sample", "12")
    fill(path, "label.correct", ["yes", "no"] * 12)
    assert "Corrected by 12 labelled examples, the estimate for the whole run is 50.0%" in give(
        None
    )
    assert labels(path).keys() == set(run.sample(12))
    assert "column named repeat" in give("key,correct\n1,\n1,no\n", status=2)
    assert "go from 0 to 1" in give("key,repeat,correct\n1,2,no\n", status=2)


def test_a_row_does_not_label_an_output_that_has_changed_since(path, give):
    run_of(path, task=lambda row: row["id"])
    export(path)
    fill(path, "output", ["a", "7", "'=sum", "8", "TRUE"])
    fill(path, "correct", ["no"] * 5)
    run_of(path, task=lambda row: row["id"].replace("8", "9"), on_change="update")
    assert "Skipped 1 row whose output is not the run's present output: line 5" in give(
        None, status=1
    )
    assert list(labels(path)) == ["a", "007", "=sum", "true"]


@pytest.mark.parametrize(("old", "new"), [("7", "007"), ("12345678901234567", "12345678901234599")])
def test_a_row_does_not_label_a_new_output_that_a_spreadsheet_would_show_alike(
    path, give, old, new
):
    run_of(path, ["a"], lambda row: old)
    export(path)
    run_of(path, ["a"], lambda row: new, on_change="restart")
    fill(path, "correct", ["no"])
    assert "Skipped 1 row" in give(None, status=1) and labels(path) == {}


def test_only_a_table_that_is_likely_to_be_labelled_has_a_check(path):
    def has_check(*options):
        export(path, *options)
        return "label_check" in (path.parent / "labels.csv").read_text("utf-8")

    run = run_of(path)
    assert not has_check() and has_check("--sample", "2")
    evalckpt.label(run, "correct", {"a": False})
    assert has_check() and not has_check("--columns", "key,status,output")


@pytest.mark.parametrize("edit", [{"reply": "bad"}, {"question": "Is 3 even?"}])
def test_a_samples_row_does_not_label_other_steps_or_another_question(path, give, edit):
    def evaluate(question="Is 2 even?", reply="good"):
        def task(row):
            evalckpt.step("reply", str, reply)

        evalckpt.evaluate(path, [{"id": "a", "q": question}], task, key="id", on_change="update")

    evaluate()
    export(path, "--sample", "1")
    fill(path, "label.correct", ["yes"])
    evaluate(**edit)
    assert "Skipped 1 row" in give(None, status=1) and labels(path) == {}


def test_a_samples_row_labels_its_output_however_a_spreadsheet_shows_it(path, give):
    run_of(path, ["a"], lambda row: "1/2")
    export(path, "--sample", "1")
    fill(path, "output", ["02-Jan"])
    fill(path, "input.baseline", ["7"])
    fill(path, "correct", ["no"])
    give(None)
    assert evalckpt.open_run(path)["a"].labels == {"correct": False}


def test_an_old_export_changes_only_the_labels_that_were_edited_in_it(path, give):
    keys = list("abcde")
    evalckpt.label(
        run_of(path, keys), "correct", dict.fromkeys(keys, True), notes=dict.fromkeys(keys, "old")
    )
    export(path)
    later = {"b": False, "c": True, "d": None}
    evalckpt.label(path, "correct", later, notes={"b": "new", "c": "new"})
    fill(path, "label.correct", ["no", "TRUE"])
    printed, run = give(None), evalckpt.open_run(path)
    assert labels(path) == {"a": False, "b": False, "c": True, "e": True}
    assert run["b"].label_notes == run["c"].label_notes == {"correct": "new"}
    assert "Changed: 'a'." in printed and "newer than this export: 'b', 'd'." in printed
    fill(path, "label_note.correct", ["", "", "mine"])
    give(None)
    assert evalckpt.open_run(path)["c"].label_notes == {"correct": "mine"}


def test_a_table_that_names_another_run_is_refused(path, give):
    run_of(path)
    assert "rows of the run 'other'" in give("run,key,correct\nother,a,no\n", status=2)
    assert "1 new" in give(f"run,key,correct\n{path.name},a,no\n")


def test_keys_that_differ_only_in_type_or_in_zeros_are_not_mixed_up(path, give):
    run_of(path, [7, "7", "007"])
    export(path)
    fill(path, "correct", ["yes", "no"])
    give(None)
    assert labels(path) == {7: True, "7": False}
    give('{"key": "7", "style": 1}\n{"key": 7, "style": 2}\n', name="labels.jsonl")
    assert labels(path, "style") == {7: 2, "7": 1}
    assert "could be any of" in give("key,correct\n7,\n7,no\n", status=2)


def test_a_cell_is_the_same_if_only_a_spreadsheet_can_have_changed_it():
    same = [("a\nb ", "a\r\nb"), ("1.50", "1,5"), ("123456789012", "1.23457E+11"), ("é→", "é?")]
    same += [("é", "Ã©"), ("x" * 40_000, "x" * 32_767), ("0.333333333333", "0.333333333")]
    same += [("1,000", "1000"), ("1.234", "1,234"), (f"{10**16 + 1}", f"{10**16}")]
    assert all(is_saved_as(*pair) for pair in same)
    other = [("1.54", "1.5"), ("1234567.4", "1234567"), ("a b", "a"), ("a", ""), ("true", "yes!")]
    other += [("1", "1,000"), ("1,000", "1"), ("日本", "??"), (f"{10**16 + 1}", f"{10**16 + 7}")]
    assert not any(is_saved_as(*pair) for pair in other)


def test_a_judges_scale_bounds_the_labels_and_the_interval(path, give):
    judge = evalckpt.Judge(lambda prompt: "Verdict: 5", "How clear?", scale=(1, 5))
    run = evalckpt.evaluate(path, list(range(50)), str, key=int, scorers={"clear": judge})
    assert "Write a number from 1 to 5." in give("key,clear\n1,7\n", status=2)
    give("key,clear\n" + "".join(f"{key},5\n" for key in run.sample(20)))
    corrected = evalckpt.open_run(path).agreement().corrected
    assert 4 < corrected.low < corrected.mean == corrected.high == 5


def test_a_row_with_no_repeat_labels_the_first_repeat_that_has_an_output(path, give):
    run_of(path, task=lambda row: 1 / evalckpt.current().repeat, repeats=2, max_errors=None)
    give("key,correct\na,no\n")
    labelled = [(r.key, r.repeat) for r in evalckpt.open_run(path).results() if r.labels]
    assert labelled == [("a", 1)]


def judged(path, **keywords):
    judge = evalckpt.Judge(lambda prompt: "Verdict: " + prompt.split("'")[1], **keywords)
    scorers = {"judge": judge, "correct": lambda row, output: True}
    rows = [{"id": "a", "question": "q"}]
    return evalckpt.evaluate(path, rows, lambda row: "new", key="id", scorers=scorers)


def test_a_mark_from_a_sheet_does_not_pass_to_another_scale(path, give):
    judged(path, rubric="Say '3'", scale=(1, 5))
    export(path, "--sample", "1")
    fill(path, "label.judge", ["5"])
    judged(path, rubric="Say '3'", scale=(1, 10))
    assert "the judge's scale or baseline has changed" in give(None, status=1)
    assert labels(path, "judge") == {}
    judged(path, rubric="Say '4'", scale=(1, 5))
    give(None)
    assert labels(path, "judge") == {"a": 5}


@pytest.mark.parametrize(("score", "status"), [("judge", 1), ("correct", 0)])
def test_a_new_baseline_outdates_a_sheet_only_for_its_judge(path, tmp_path, give, score, status):
    base, rows = tmp_path / "base", [{"id": "a", "question": "q"}]
    evalckpt.evaluate(base, rows, lambda row: "old", key="id")
    judged(path, rubric="Say 'tie'", against=base)
    export(path, "--sample", "1")
    fill(path, f"label.{score}", ["0"])
    evalckpt.evaluate(base, rows, lambda row: "other", key="id", on_change="update")
    judged(path, rubric="Say 'tie'", against=base)
    give(None, status=status)
    assert labels(path, score) == ({} if status else {"a": 0})


def test_a_note_with_no_label_and_a_folder_of_runs_are_named(path, give):
    run_of(path)
    assert "these rows have none: line 3." in give("key,correct,note\na,no,\n8,,hello\n")
    assert main(["label", str(path.parent), str(path.parent / "labels.csv")]) == 2
