"""A label stays with its output, and with no other."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import evalckpt
from evalckpt import BadInput, label, open_run
from evalckpt.cli.main import main
from evalckpt.errors import StorageError
from evalckpt.fs import open_storage
from evalckpt.store.index import label_files
from evalckpt.store.labels import NewLabel, give_labels
from evalckpt.store.read.run_reader import RunReader
from tests.rigs.evals import snapshot, uninspected
from tests.rigs.needs import ROOT
from tests.rigs.readings import check_snapshot

pytestmark = pytest.mark.usefixtures("empty_project", "no_syncs")

ROWS = [{"id": n, "question": f"q{n}", "answer": "a"} for n in range(4)]


def evaluate(path, task=lambda row: "same", rows=ROWS, version=1, **keywords):
    keywords = {"scorers": {"ok": lambda row, output: False}, "on_change": "update"} | keywords
    task = uninspected(task)
    return evalckpt.evaluate(path, rows, task, key="id", version=version, **keywords)


def labels(run):
    run = run if isinstance(run, evalckpt.Run) else open_run(run)
    found = {(r.key, r.repeat): v for r in run.results() for v in r.labels.values()}
    assert sum(score.labels for score in run.summary().values()) == len(found)
    return found


def test_a_label_replaces_a_score_until_it_is_taken_back_and_changes_no_other_file(path):
    run, earlier = evaluate(path), open_run(path)
    before = snapshot(path)
    label(run, "ok", {1: 1, 2: False}, notes={1: "fine"})
    for shown in (run[1], open_run(path)[1], pickle.loads(pickle.dumps(run[1]))):
        assert shown.scores["ok"] is shown.labels["ok"] is True
        assert (shown.raw_scores, shown.label_notes) == ({"ok": False}, {"ok": "fine"})
        assert shown.output_hash == earlier[1].output_hash
    assert run.summary()["ok"].mean == 0.25 and labels(earlier) == {}
    label(path, "ok", {1: None})
    assert labels(path) == {(2, 0): False} and open_run(path)[1].label_notes == {}
    assert snapshot(path).items() > before.items() and open_run(path).state == "complete"
    check_snapshot(path)


@pytest.mark.parametrize(
    "output", ["same", "long " * 5000, list(range(20_000)), {"b", "a"}], ids=type
)
def test_a_label_leaves_with_its_output_and_returns_with_it(path, output):
    evaluate(path, lambda row: output, repeats=2)
    label(path, "ok", {(1, 1): True, 2: True})
    given = {(1, 1): True, (2, 0): True}
    assert labels(evaluate(path, lambda row: output, repeats=2, rerun=True)) == given
    run = evaluate(path, lambda row: "other", version=2, repeats=2)
    assert labels(run) == {} and "2 labels are not counted, since the output" in repr(run)
    assert labels(f"{path}@1") == given
    label(f"{path}@1", "ok", {3: True})
    assert labels(path) == {}
    assert labels(evaluate(path, lambda row: output, version=3, repeats=2)) == given | {(3, 0): 1}


def test_a_label_survives_new_renamed_and_removed_scorers_and_causes_no_call(path):
    calls = []
    evaluate(path, lambda row: calls.append(1) or "same")
    label(path, "ok", {1: True})
    for scorers in ({"ok": lambda r, o: 0 > 1}, {"new": lambda r, o: True}, {}):
        run = evaluate(path, calls.append, scorers=scorers, rescore=bool(scorers))
        assert labels(run) == {(1, 0): True}
    assert len(calls) == 4
    check_snapshot(path)


@pytest.mark.parametrize(
    ("inputs", "edit", "survives"),
    [
        (None, {"topic": "new"}, True),
        (None, {"question": "other"}, False),
        (None, {"answer": "b"}, False),
        (["question"], {"topic": "new"}, True),
        (["question"], {"question": "other"}, False),
        (["question"], {"answer": "b"}, True),
    ],
)
def test_a_label_needs_an_example_that_asks_the_same(path, inputs, edit, survives):
    label(evaluate(path, inputs=inputs), "ok", {1: True})
    run = evaluate(path, rows=[row | edit for row in ROWS], inputs=inputs)
    assert bool(labels(run)) == survives
    assert ("Edited since being labelled: 1." in repr(run)) == (survives and "answer" in edit)
    label(run, "ok", {1: True} if survives else {})
    assert "Edited" not in repr(run)
    assert labels(evaluate(path, inputs=inputs)) == {(1, 0): True}


def test_an_empty_output_is_known_by_its_steps(path):
    def agent(reply):
        return lambda row: evalckpt.step("ask", lambda text: text, reply) and None

    label(evaluate(path, agent("a")), "ok", {1: True})
    assert labels(evaluate(path, agent("b"), version=2)) == {}
    assert labels(evaluate(path, agent("a"), version=3)) == {(1, 0): True}


def test_a_reader_that_lacks_the_outputs_class_sees_the_label(path):
    @dataclass
    class Answer:
        text: str

    label(evaluate(path, lambda row: Answer("a")), "ok", {1: True})
    Answer.__qualname__ = Answer.__name__ = "Gone"
    assert labels(path) == {(1, 0): True}


def test_a_run_object_labels_what_it_shows_and_a_changed_output_can_be_refused(path):
    old = evaluate(path)
    evaluate(path, lambda row: "other", rerun=True)
    label(old, "ok", {1: True})
    assert labels(old) == {(1, 0): True} and labels(path) == {}
    view = RunReader(open_storage(path)).view()
    with pytest.raises(BadInput, match="has changed since it was read"):
        give_labels(view, "ok", [NewLabel(1, 0, True, output_hash=old[1].output_hash)])


def test_a_label_for_a_question_that_has_since_been_edited_is_refused(path):
    seen = evaluate(path)[1].output_hash
    evaluate(path, rows=[row | {"question": "other"} for row in ROWS])
    with pytest.raises(BadInput, match="has changed since it was read"):
        give_labels(RunReader(open_storage(path)).view(), "ok", [NewLabel(1, 0, True, "", seen)])


def test_a_note_is_kept_until_it_is_emptied_or_its_label_is_taken_back(path):
    run = evaluate(path)
    label(run, "ok", {1: True, 2: True, 3: True}, notes={1: "a", 2: "b", 3: "c"})
    label(run, "ok", {1: False, 2: True, 3: None}, notes={2: ""})
    label(run, "ok", {3: True})
    assert [run[key].label_notes for key in (1, 2, 3)] == [{"ok": "a"}, {}, {}]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"1": True}, "It has 1, which is an int"),
        ({9: True}, "no example with the key 9"),
        ({1.5: True}, "a key must be a str or an int"),
        ({(1, 1): True}, "has no repeat 1"),
        ({(1, -1): True}, "has no repeat -1"),
        ({(0, 0): False}, "two different labels"),
        ({2: True}, "its status is failed"),
        ({3: True}, "its status is pending"),
        *(({1: bad}, "A label must be") for bad in ("yes", float("nan"), float("inf"), [1], pd.NA)),
    ],
)
def test_one_bad_entry_saves_nothing(path, given, message):
    evaluate(path, lambda row: 1 / (row["id"] - 2), limit=3, retries=0)
    with pytest.raises(BadInput, match=message):
        label(path, "ok", {0: True} | given)
    assert not (path / "labels").exists()


def test_other_bad_arguments_are_named(path):
    evaluate(path)
    for arguments, keywords, message in [
        (("", {0: True}), {}, "must be a name"),
        (("ok", [True]), {}, "labels must be a dict"),
        (("ok", {0: True}), {"notes": {1: "x"}}, "notes has the key 1"),
        (("ok", {0: True}), {"notes": {0: 5}}, "A note must be a text"),
    ]:
        with pytest.raises(BadInput, match=message):
            label(path, *arguments, **keywords)


def test_numpy_values_series_and_any_text_are_taken(path):
    run, note = evaluate(path), '{"#":"0\n\u2028"}'
    notes = pd.Series({0: note, 1: np.nan})
    label(run, "ok", pd.Series({0: True, 1: False}).rename_axis("key"), notes=notes)
    label(run, "mark", {np.int64(3): np.float32(0.5)})
    assert labels(path) == {(0, 0): True, (1, 0): False, (3, 0): 0.5}
    assert open_run(path)[0].label_notes == {"ok": note}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("Correct", True, "If 'correct' was meant"),
        ("judge", True, "If 'judge.style' was meant"),
        ("style", True, "If 'judge.style' was meant"),
        ("correct", 4, "is a yes/no score"),
    ],
)
def test_a_likely_mistake_is_warned_of(path, name, value, message):
    evaluate(path, scorers={"correct": lambda r, o: True, "judge": lambda r, o: {"style": 1}})
    with pytest.warns(UserWarning, match=message):
        label(path, name, {0: value})


def test_a_reader_learns_which_rows_new_labels_have_changed(path):
    evaluate(path, repeats=2)
    reader = RunReader(open_storage(path))
    cursor = reader.view().result_table.cursor
    for value, note in [(True, "a"), (True, "b"), (None, None)]:
        label(path, "ok", {(2, 1): value}, notes={(2, 1): note})
        rows = reader.view().result_table
        assert rows.changed_since(cursor) == [4, 5] and rows.scores_of(5) == {"ok": bool(value)}
        assert reader.view().result_table.changed_since(cursor := rows.cursor) == []


def test_labels_given_from_several_threads_during_a_run_are_in_its_result(path):
    def task(row):
        if row["id"] == 3:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda key: label(path, "ok", {key: True}), range(3)))
        return "same"

    run = evaluate(path, task, metrics={"n": lambda some: sum(r.scores["ok"] for r in some)})
    assert len(labels(run)) == run.metrics["n"].value == 3 and not run.errors()


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_merge_keeps_the_later_label_and_the_take_back(tmp_path, names, capsys):
    first, second = (tmp_path / name for name in names)
    label(evaluate(first), "ok", {0: True, 1: True, 2: True})
    shutil.copytree(first, second)
    label(second, "ok", {0: None, 1: False, 3: False})
    label(first, "ok", {3: True})
    assert main(["merge", str(tmp_path / "out"), str(first), str(second)]) == 0
    assert labels(tmp_path / "out") == {(1, 0): False, (2, 0): True, (3, 0): True}
    assert "different labels for ok on 1 output: 3 keeps True." in capsys.readouterr().err


@pytest.mark.parametrize("labelled", "ab")
def test_a_merge_prefers_the_labelled_of_two_outputs(tmp_path, labelled):
    for name in "ab":
        evaluate(tmp_path / name, lambda row, name=name: name)
    label(tmp_path / labelled, "ok", {1: True})
    main(["merge", *(str(tmp_path / name) for name in ("out", "a", "b"))])
    assert labels(tmp_path / "out") == {(1, 0): True}


def test_a_prune_leaves_no_trace_of_a_forgotten_examples_labels(path, tmp_path):
    label(evaluate(path), "ok", {1: True, 2: True}, notes={1: "private", 2: "kept"})
    assert main(["prune", str(path), str(tmp_path / "out"), "--forget", "1"]) == 0
    assert labels(tmp_path / "out") == {(2, 0): True}
    assert not any(b"private" in data for data in snapshot(tmp_path / "out").values())


def test_damage_to_one_copy_loses_nothing_and_is_reported(path, capsys):
    label(evaluate(path), "ok", {1: True})
    file = next(path.glob("labels/*"))
    file.write_bytes(file.read_bytes().replace(b"true", b"1e10"))
    assert labels(path) == {(1, 0): True} and main(["verify", str(path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["damaged"][0]["file"] == f"labels/{file.name}"


def test_a_run_in_a_bucket_and_its_shards_have_labels(tmp_path):
    path = f"memory://{tmp_path.name}/run"
    key = next(k for k, r in evaluate(path, shard=(0, 2)).items() if r.status == "done")
    label(path, "ok", {key: True})
    assert labels(evaluate(path, shard=(1, 2))) == labels(path) == {(key, 0): True}


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize("name", ["every-value", "every-record"])
def test_every_stored_output_of_every_format_can_be_labelled(path, tmp_path, number, name):
    shutil.copytree(ROOT / f"tests/golden/format-{number}/{name}", path)
    given = {(r.key, r.repeat): 3 for r in open_run(path).results() if r.status == "done"}
    label(path, "mark", given)
    main(["merge", str(tmp_path / "out"), str(path)])
    assert given and labels(path) == labels(tmp_path / "out") == given


def test_a_key_alone_means_the_first_repeat_with_an_output(path):
    run = evaluate(path, lambda row: 1 / evalckpt.current().repeat, repeats=3, retries=0)
    label(run, "ok", {1: True})
    assert labels(run) == {(1, 1): True}


def test_taking_back_a_label_leaves_that_of_an_earlier_output(path):
    label(evaluate(path), "ok", {1: True})
    run = evaluate(path, lambda row: "other", version=2)
    for value in (True, None):
        label(run, "ok", {1: value})
    assert "1 label is not counted" in repr(run)


def test_a_series_with_row_numbers_is_warned_of_unless_those_are_the_runs_keys(path, recwarn):
    run = evaluate(path)
    label(run, "ok", run.to_pandas()["key"].map(bool))
    label(run, "ok", run.sample(2).to_pandas().set_index("key")["score.ok"])
    assert not recwarn.list
    with pytest.warns(UserWarning, match="row numbers 0 to 1 were labelled as keys"):
        label(run, "ok", run.sample(2).to_pandas()["key"].map(bool))


def test_a_label_whose_second_copy_fails_is_saved_with_a_warning(path, monkeypatch):
    run, kind = evaluate(path), type(open_storage(path))
    put = kind.put

    def put_once(storage, name, data):
        if any(path.glob("labels/*")):
            raise StorageError("The disk is full.")
        put(storage, name, data)

    monkeypatch.setattr(kind, "put", put_once)
    with pytest.warns(UserWarning, match="saved, but without the second copy"):
        label(run, "ok", {1: True})
    assert labels(path) == {(1, 0): True}


def test_many_label_files_are_read_from_a_cache_that_hides_no_change(path, monkeypatch):
    monkeypatch.setattr(label_files, "_MOST_UNCACHED_FILES", 4)
    evaluate(path)
    label(path, "ok", {0: True})
    oldest = list(path.glob("labels/0*"))
    for key in (1, 2, 3):
        label(path, "ok", {key: True})
    kind, names = type(open_storage(path)), []
    read = kind.read
    monkeypatch.setattr(kind, "read", lambda s, n, *a: names.append(n) or read(s, n, *a))
    assert len(labels(path)) == 4 and sum(n.startswith("labels/0") for n in names) == 2

    cache = path / "labels/.cache"
    intact = cache.read_bytes()
    cache.write_bytes(intact.replace(b"true", b"1e10"))
    assert list(labels(path).values()) == [True] * 4
    cache.write_bytes(intact)
    oldest[0].write_bytes(oldest[0].read_bytes().replace(b"true", b"1e10"))
    assert main(["verify", str(path)]) == 1
    for file in oldest:
        file.unlink()
    assert len(labels(path)) == 3


def judged(path, reply, **keywords):
    judge = evalckpt.Judge(uninspected(lambda prompt: reply), "Is it good?", **keywords)
    return evaluate(path, scorers={"ok": judge}, retries=0)


@pytest.mark.parametrize("reply", ["Verdict: A", "no verdict"])
def test_a_label_on_a_comparison_needs_the_baselines_output(path, tmp_path, reply):
    base = tmp_path / "base"
    evaluate(base, lambda row: "old")
    before = judged(path, reply, against=base)
    seen = before[1].output_hash
    label(before, "ok", {1: 1, 2: 1})
    assert len(labels(judged(path, reply, against=base))) == 2
    evaluate(base, lambda row: "new" if row["id"] == 1 else "old", version=2)
    run = judged(path, reply, against=base)
    assert labels(run) == ({(2, 0): 1} if "Verdict" in reply else {})
    assert "the baseline's output has changed" in repr(run)
    with pytest.raises(BadInput, match="has changed since it was read"):
        give_labels(RunReader(open_storage(path)).view(), "ok", [NewLabel(1, 0, 1, "", seen)])
    assert len(labels(judged(path, "Verdict: B", against=f"{base}@1"))) == 2
    main(["merge", str(tmp_path / "out"), str(path)])
    assert len(labels(tmp_path / "out")) == 2


def test_a_label_must_be_a_value_that_the_judge_can_give(path, tmp_path):
    base = evaluate(tmp_path / "base")
    for reply, keywords, bad in [
        ("Verdict: yes", {}, [4, 0.5]),
        ("Verdict: 3", {"scale": (1, 5)}, [45, 0, True]),
        ("Verdict: A", {"against": base}, [2, 0.7]),
    ]:
        run = judged(path, reply, **keywords)
        for value in bad:
            with pytest.raises(BadInput, match="but the judge 'ok' takes"):
                label(run, "ok", {1: value})


def test_a_label_does_not_count_while_the_judge_has_another_scale(path):
    label(judged(path, "Verdict: no"), "ok", {1: True, 2: 1})
    run = judged(path, "Verdict: 3", scale=(1, 5))
    assert labels(run) == {} and run.summary()["ok"].mean == 3
    assert "2 labels are not counted, since the judge ok now takes a number from 1" in repr(run)
    assert "any longer, since the judge ok now takes a number from 1" in str(run.agreement())
    label(run, "ok", {3: 1})
    assert labels(judged(path, "Verdict: no")) == {(1, 0): True, (2, 0): True}
