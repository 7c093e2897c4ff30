"""The result table: filled as jobs finish, saved beside the work, and polled for changes."""

import io
import threading

import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.fs import open_storage
from evalckpt.records import schema
from evalckpt.store.index import index
from evalckpt.store.index.slots import SlotEntries
from evalckpt.store.index.snapshot import SnapshotWriter
from evalckpt.store.read.replays import Replays, Work
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.write import recorder, snapshots
from tests.rigs.evals import is_correct, outputs, rows
from tests.rigs.processes import wait_until
from tests.rigs.readings import check_snapshot

PATIENCE = 120  # seconds, after which a wait counts as a deadlock


@pytest.fixture
def decoded(monkeypatch):
    """The lines of outputs and scores that have been decoded for the index."""
    lines, decode = [], schema.decode_entry

    def counting(line):
        if b'"kind":"output"' in line or b'"kind":"score"' in line:
            lines.append(line)
        return decode(line)

    monkeypatch.setattr(schema, "decode_entry", counting)
    return lines


@pytest.fixture
def unloads_at_once(monkeypatch):
    monkeypatch.setattr(recorder, "FINISHED_AT_ONCE", 1)


class HeldSnapshot:
    """Makes a snapshot due early, and holds it up until `may_go_on` is set. `data` is its file."""

    def __init__(self, monkeypatch):
        self.has_begun, self.may_go_on = threading.Event(), threading.Event()
        self.data = None
        write = SnapshotWriter.write

        def held(writer, file):
            if self.has_begun.is_set():
                return write(writer, file)
            self.has_begun.set()
            if self.may_go_on.wait(PATIENCE):
                write(writer, copy := io.BytesIO())
                self.data = copy.getvalue()
                file.write(self.data)

        monkeypatch.setattr(SnapshotWriter, "write", held)
        monkeypatch.setattr(snapshots, "LEAST_SECONDS", 0)
        monkeypatch.setattr(snapshots, "LEAST_RECORDS", 10)


@pytest.mark.parametrize("source", [list, iter])
@pytest.mark.parametrize("keywords", [{}, {"workers": 4, "repeats": 2}])
def test_work_goes_on_while_a_snapshot_is_held_up(path, monkeypatch, source, keywords):
    def task(example):
        if example["id"] == 80:
            assert held.has_begun.wait(PATIENCE)
        return evalckpt.step("answer", str.upper, example["question"])

    def on_result(result):
        if result.key == 199:
            held.may_go_on.set()

    held = HeldSnapshot(monkeypatch)
    held.has_begun.set()
    scorers = {"correct": is_correct, "size": lambda example, output: len(output)}
    keywords = {"key": "id", "version": 1, "scorers": scorers, **keywords}
    evalckpt.evaluate(path, rows(20), task, **keywords)
    held.has_begun.clear()
    run = evalckpt.evaluate(path, source(rows(200)), task, on_result=on_result, **keywords)
    assert held.data, "the work waited for the snapshot"
    assert run.summary()["correct"].mean == 1 and not run.counts.pending
    (path / "snapshot").write_bytes(held.data)  # It was written while its rows were changing.
    check_snapshot(path)


def test_saves_and_look_ups_go_on_while_a_snapshot_is_held_up(path, monkeypatch, unloads_at_once):
    held = HeldSnapshot(monkeypatch)
    with evalckpt.PerExampleCheckpointer(path) as checkpointer:
        for key in range(20):
            checkpointer.save(key, "first", input=key, scores={"size": key})
        assert held.has_begun.wait(PATIENCE)
        for key in range(0, 40, 2):
            checkpointer.save(key, "second", input=key, scores={"size": -key})
        assert [checkpointer[key].output for key in (2, 3)] == ["second", "first"]
        held.may_go_on.set()
    assert held.data, "a save waited for the snapshot"
    (path / "snapshot").write_bytes(held.data)
    check_snapshot(path)


@pytest.mark.parametrize("source", [list, iter])
def test_no_record_is_read_back_to_end_a_run_or_to_add_an_example(
    attempt, path, decoded, unloads_at_once, source
):
    seen = []
    run = attempt(source(rows(50)), repeats=2, on_result=lambda result: seen.append(result.input))
    assert run.summary()["correct"].n == len(seen) == 100
    examples = rows(51)[::-1]
    assert attempt(source(examples), repeats=2).counts.done == 102
    assert attempt.calls == ["é50?"] * 2 and decoded == []
    assert outputs(run) == {row["id"]: row["answer"] for row in rows(50)}
    check_snapshot(path)


def test_an_edited_example_does_not_keep_its_row(attempt, path):
    attempt(rows(5))
    examples = rows(5)
    examples[2]["answer"] = "other"
    run = attempt(examples, inputs=["question"], limit=1)
    assert run.summary()["correct"].n == run.counts.done == 1
    check_snapshot(path)
    assert attempt(examples, inputs=["question"]).summary()["correct"].mean == 0.8
    assert attempt(rows(5), inputs=["question"], limit=1).summary()["correct"].unscored == 1
    check_snapshot(path)


def test_finished_examples_leave_memory(path, monkeypatch, unloads_at_once):
    entries, most = [], 0
    init = SlotEntries.__init__
    monkeypatch.setattr(
        SlotEntries, "__init__", lambda *args: entries.append(args[0]) or init(*args)
    )

    def on_result(result):
        nonlocal most
        tables = [table for one in entries for table in (one.results, one.steps, one.blobs)]
        most = max(most, *map(len, tables))

    def task(n):
        return evalckpt.step("long", str, f"{n} " * 10_000)

    evalckpt.evaluate(path, range(30), task, key=int, version=1, repeats=2, on_result=on_result)
    assert 0 < most <= 4


def test_a_bucket_keeps_entries_until_their_lines_are_uploaded(bucket, unloads_at_once):
    url, options = bucket.url(), {"storage_options": bucket.options}
    with evalckpt.PerExampleCheckpointer(url, **options) as checkpointer:
        for key in range(3):
            checkpointer.save(key, "long " * 5000 + str(key), input=key)
        assert [checkpointer[key].output[-1] for key in range(3)] == list("012")

    def task(n):
        return evalckpt.step("call", str, n)

    run = evalckpt.evaluate(bucket.url(), range(300), task, key=int, repeats=2, **options)
    assert [result.steps[0].output for result in run.values()] == list(map(str, range(300)))


def test_a_writer_on_a_bucket_loads_every_key_while_its_last_lines_wait(bucket, monkeypatch):
    def fail(n):
        raise ValueError(n)

    url, keywords = bucket.url(), {"key": int, "version": 1, "storage_options": bucket.options}
    evalckpt.evaluate(url, range(30), fail, max_errors=100, **keywords)
    monkeypatch.setattr(index, "_FEW_KEYS", 0)
    assert evalckpt.evaluate(url, iter(range(30)), str, **keywords).counts.done == 30


@pytest.mark.parametrize("source", ["list", "iter"])
def test_a_reader_in_another_process_learns_which_rows_have_changed(script, source):
    script.write(f"""
        def task(n):
            note(n)
            while n in (2, 5) and not os.path.exists(f"go-{{n}}"):
                time.sleep(0.01)
            return n

        evalckpt.evaluate("run", {source}(range(6)), task, key=int, version=1)
    """)

    process = script.start()
    wait_until(lambda: "2" in script.calls)
    reader = RunReader(open_storage(script.folder / "run"))
    cursor = reader.view().result_table.cursor
    assert reader.view().result_table.changed_since(cursor) == []
    (script.folder / "go-2").touch()
    wait_until(lambda: "5" in script.calls)
    table = reader.view().result_table
    assert table.changed_since(cursor) == [2, 3, 4]
    (script.folder / "go-5").touch()
    assert process.wait(PATIENCE) == 0
    assert reader.view().result_table.changed_since(table.cursor) == [5]
    assert reader.view().result_table.changed_since(cursor) == [2, 3, 4, 5]


def test_rows_that_move_or_come_under_other_rules_count_as_changed(attempt, path):
    attempt(examples := rows(4))
    reader = RunReader(open_storage(path))
    cursor = reader.view().result_table.cursor
    attempt([examples[n] for n in (0, 2, 1, 3)])
    assert reader.view().result_table.changed_since(cursor) == [1, 2]
    attempt(examples, scorers={"long": lambda example, output: len(output)})
    assert reader.view().result_table.changed_since(cursor) == [0, 1, 2, 3]


def test_a_step_that_cannot_be_replayed_says_why(path):
    def task(example):
        evalckpt.step("call", str, 1)
        if example == "stops":
            raise KeyboardInterrupt

    def reasons(key, input_hash=None):
        view = RunReader(open_storage(path)).view()
        work = Work(key, input_hash or view.rows[key].hash)
        return [reason for _, reason in Replays(view.rules).rejected(work)]

    examples, keywords = ["ends", "stops"], {"version": 1}
    with pytest.raises(KeyboardInterrupt):
        evalckpt.evaluate(path, examples, task, key=examples.index, **keywords)
    assert reasons(0) == ["the attempt that made it failed or finished"]
    assert reasons(1) == [] and reasons(1, "other") == ["made for other input"]
    evalckpt.evaluate(path, examples, str, key=examples.index, rerun=True, **keywords)
    assert reasons(1) == ["discarded by a rerun"]
    evalckpt.evaluate(path, examples, str, key=examples.index, version=2, on_change="restart")
    assert reasons(1) == ["made with other settings"]


def test_rows_of_a_stream_that_was_killed_do_not_pass_for_the_earlier_dataset(script):
    script.write("""
        from evalckpt.store.write import snapshots

        def saved():
            return os.stat("run/snapshot").st_mtime_ns

        def task(example):
            if example == {"id": 399, "value": 1}:
                while saved() == before:
                    time.sleep(0.01)
                os._exit(3)
            return example["value"]

        examples = [{"id": n, "value": int(sys.argv[1])} for n in range(400)]
        if sys.argv[1] == "1":
            snapshots.LEAST_RECORDS, snapshots.LEAST_SECONDS = 600, 0
            examples, before = iter(examples), saved()
        scorers = {"value": lambda example, output: output}
        run = evalckpt.evaluate("run", examples, task, key="id", scorers=scorers, version=1)
        assert run.summary()["value"].mean == 0
    """)
    script.run("0")
    script.run("1", status=3)
    script.run("0")
    check_snapshot(script.folder / "run")


def test_a_merged_run_is_summarised_from_its_snapshot(path, decoded):
    evalckpt.evaluate(path, range(20), str, scorers={"short": lambda n, text: len(text) == 1})
    assert main(["merge", str(merged := path.with_name("merged")), str(path)]) == 0
    decoded.clear()
    assert evalckpt.open_run(merged).summary()["short"].mean == 0.5 and decoded == []
