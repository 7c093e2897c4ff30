import json
import shutil
import subprocess

import jsonlines
import pytest

import evalckpt
from evalckpt.errors import NotARun, UnsupportedFormat
from evalckpt.log.lines import frame
from tests.rigs import needs
from tests.rigs.evals import counts, outputs, records, rows, snapshot


def edit(file, old, new):
    data = file.read_bytes()
    assert old in data
    file.write_bytes(data.replace(old, new, 1))


def drop(file, text):
    lines = file.read_bytes().splitlines(keepends=True)
    assert any(text in line for line in lines)
    file.write_bytes(b"".join(line for line in lines if text not in line))


def test_a_log_cut_at_any_byte_restores_every_whole_output(attempt):
    expected = outputs(attempt(rows(3)))
    log = attempt.log()
    data = log.read_bytes()
    saved = [line for line in data.splitlines() if b'"kind":"output"' in line]
    for size in range(len(data)):
        log.write_bytes(data[:size])
        run = evalckpt.open_run(attempt.path)
        assert outputs(run) == {n: expected[n] for n in range(3) if saved[n] in data[:size]}
        assert not run.recovery.damaged


@pytest.mark.slow
def test_no_flipped_bit_gives_a_wrong_value(attempt):
    expected = outputs(attempt(rows(2), config={"t": 0}))
    log = attempt.log()
    data = log.read_bytes()
    for bit in range(len(data) * 8):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        log.unlink()  # Some file systems sync a file that is truncated and written again.
        log.write_bytes(flipped)
        run = evalckpt.open_run(attempt.path)
        assert outputs(run).items() <= expected.items()
        assert run.counts.done >= 1 and run.config == {"t": 0}
        assert all(result.scores in ({}, {"correct": True}) for result in run.values())
        assert run.recovery.damaged or run.recovery.torn


def test_torn_tail_costs_only_the_last_record(attempt):
    attempt(rows(5), scorers=None)
    data = attempt.log().read_bytes()
    attempt.log().write_bytes(data[: data.rindex("É".encode()) + 1])
    recovery = evalckpt.open_run(attempt.path).recovery
    assert (recovery.restored, recovery.damaged, len(recovery.torn)) == (4, [], 1)
    assert counts(attempt(rows(5))) == (5, 5, 0, 0)
    assert attempt.calls == ["é4?"]


def test_a_tail_of_nuls_and_an_empty_file_are_torn_and_cost_nothing(attempt):
    attempt(rows(5))
    attempt.log().write_bytes(attempt.log().read_bytes() + b"\0" * 5000)
    (attempt.path / "log/00000002-000000000000.jsonl").touch()
    recovery = attempt(rows(5)).recovery
    assert (recovery.restored, recovery.damaged, len(recovery.torn)) == (5, [], 2)
    assert attempt.calls == []


def test_a_changed_digit_is_reported_never_returned_and_run_again(attempt):
    attempt(rows(5))
    edit(attempt.log(), '"output":"É3'.encode(), '"output":"É8'.encode())
    run = evalckpt.open_run(attempt.path)
    (damage,) = run.recovery.damaged
    assert (damage.file, damage.reason) == (f"log/{attempt.log().name}", "checksum mismatch")
    assert "É8".encode() in attempt.log().read_bytes()[damage.offset :].split(b"\n")[0]
    assert (run[3].status, run[3].output, run[3].scores) == ("pending", None, {})
    assert attempt(rows(5))[3].output == "É3?"
    assert attempt.calls == ["é3?"]


def test_overwritten_newlines_lose_no_record(attempt):
    attempt(rows(5))
    attempt.log().write_bytes(attempt.log().read_bytes().replace(b"\n", b"x"))
    assert attempt(rows(5)).recovery.damaged
    assert attempt.calls == []


def test_a_zeroed_block_costs_only_the_records_that_it_touched(attempt):
    attempt(rows(200))
    data = attempt.log().read_bytes()
    middle = len(data) // 2
    damaged = data[:middle] + bytes(4096) + data[middle + 4096 :]
    attempt.log().write_bytes(damaged)
    touched = [json.loads(line) for line in data.splitlines() if line not in damaged]
    run = attempt(rows(200))
    assert attempt.calls == [r["input"]["question"] for r in touched if r["kind"] == "output"]
    assert run.recovery.damaged and run.summary()["correct"].n == 200


def test_a_deleted_line_is_reported_and_run_again(attempt):
    attempt(rows(5))
    drop(attempt.log(), '"output":"É2'.encode())
    assert "missing" in attempt(rows(5)).recovery.damaged[0].reason
    assert attempt.calls == ["é2?"]


@pytest.mark.parametrize("kind", [b'"kind":"run"', b'"kind":"chunk"', b'"kind":"dataset"'])
@pytest.mark.parametrize("both_copies", [False, True])
def test_a_lost_header_or_dataset_record_loses_no_result(attempt, kind, both_copies):
    expected = outputs(attempt(rows(5), config={"t": 0}))
    for file in attempt.path.glob("*/*.jsonl" if both_copies else "log/*"):
        drop(file, kind)
    run = evalckpt.open_run(attempt.path)
    assert outputs(run) == expected and run.recovery.damaged
    with pytest.raises(evalckpt.ConfigMismatch):
        attempt(rows(5), config={"t": 1})
    assert counts(attempt(rows(5), config={"t": 0})) == (5, 5, 0, 0)
    assert attempt.calls == []


@pytest.mark.parametrize("content", [None, b"", b"\xff{", b"[]", b'{"format":"1"}'])
def test_a_run_opens_without_its_marker_and_still_refuses_another_config(attempt, content):
    attempt(rows(3), config={"t": 0})
    marker = attempt.path / "evalckpt.json"
    sound = marker.read_bytes()
    marker.unlink() if content is None else marker.write_bytes(content)
    assert evalckpt.open_run(attempt.path).counts.done == 3
    with pytest.raises(evalckpt.ConfigMismatch, match="t: 0 -> 1"):
        attempt(rows(3), config={"t": 1})
    attempt(rows(3), config={"t": 0})
    assert attempt.calls == [] and marker.read_bytes() == sound


@pytest.mark.parametrize(
    "harm", [lambda b: b.unlink(), lambda b: b.write_bytes(b.read_bytes()[:-1])]
)
def test_a_damaged_blob_runs_its_example_again_once(path, harm):
    calls = []

    def task(n):
        calls.append(n)
        return f"{n} {len(calls)}" * 10_000

    evalckpt.evaluate(path, [1], task, key=int)
    harm(next(path.glob("blobs/*")))
    with pytest.raises(evalckpt.EvalckptError, match="blob is"):
        _ = evalckpt.open_run(path)[1].output
    assert evalckpt.evaluate(path, [1], task, key=int).recovery.damaged
    assert evalckpt.evaluate(path, [1], task, key=int)[1].output.startswith("1 2")
    assert calls == [1, 1]


def test_a_damaged_blob_of_an_input_is_written_again_with_no_call(attempt):
    examples = [{**row, "image": b"\1" * 50_000} for row in rows(3)]
    attempt(examples)
    next(attempt.path.glob("blobs/*")).write_bytes(b"junk")
    attempt(examples)
    assert attempt.calls == []
    assert [result.input for result in evalckpt.open_run(attempt.path).values()] == examples


@pytest.mark.parametrize("folder", ["log", "copies"])
@pytest.mark.parametrize("again", [{"rerun": True}, {"config": 2, "on_change": "restart"}])
def test_replaced_outputs_stay_away_when_a_whole_file_is_zeroed(attempt, folder, again):
    attempt(rows(4))
    attempt.interrupted(rows(4), "é0?", **again)
    newest = max(attempt.path.glob(f"{folder}/*"))
    newest.write_bytes(bytes(newest.stat().st_size))
    assert counts(evalckpt.open_run(attempt.path)) == (4, 0, 0, 4)


def test_a_run_copied_with_crlf_opens_whole(attempt):
    expected = attempt(rows(5)).to_pandas()
    for file in attempt.path.rglob("*.json*"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    run = attempt(rows(5))
    assert run.to_pandas().equals(expected)
    assert attempt.calls == run.recovery.damaged == run.recovery.torn == []


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("evalckpt.json", b'{"format": 99}', "format 99"),
        ("log/00000009-000000000000.jsonl", frame(0, b'{"kind":"run","format":99}'), "format 99"),
        ("log/00000009-000000000000.jsonl", frame(0, b'{"kind":"undo"}'), "kind 'undo'"),
    ],
)
def test_a_later_format_is_refused_by_name_and_untouched(attempt, name, content, named):
    attempt(rows(2))
    (attempt.path / name).write_bytes(content)
    before = snapshot(attempt.path)
    for opening in (lambda: attempt(rows(3)), lambda: evalckpt.open_run(attempt.path)):
        with pytest.raises(UnsupportedFormat, match=named):
            opening()
    assert snapshot(attempt.path) == before


def test_a_skippable_kind_is_passed_over(attempt):
    attempt(rows(2))
    (attempt.path / "log/00000009-000000000000.jsonl").write_bytes(frame(0, b'{"kind":"x-note"}'))
    run = evalckpt.open_run(attempt.path)
    assert (run.counts.done, run.recovery.damaged) == (2, [])


def test_a_folder_that_is_not_a_run_is_left_alone(attempt):
    (attempt.path / "log").mkdir(parents=True)
    (attempt.path / "log/thesis.jsonl").write_text("mine")
    before = snapshot(attempt.path)
    for opening in (lambda: attempt(rows(1)), lambda: evalckpt.open_run(attempt.path)):
        with pytest.raises(NotARun):
            opening()
    assert snapshot(attempt.path) == before and attempt.calls == []


def test_reading_and_a_resume_with_nothing_to_do_write_nothing(attempt):
    attempt(rows(5))
    before = snapshot(attempt.path)
    attempt(rows(5), workers=4, timeout=9, progress=False)
    attempt(iter(rows(5)))
    assert evalckpt.open_run(attempt.path).state == "complete"
    assert snapshot(attempt.path) == before


def test_a_run_can_be_moved(attempt, tmp_path):
    expected = outputs(attempt(rows(3)))
    assert outputs(evalckpt.open_run(shutil.move(attempt.path, tmp_path / "moved"))) == expected


@pytest.mark.posix
def test_jq_and_jsonlines_read_a_sequence_file_as_it_is(path):
    evalckpt.evaluate(path, ["a\u2028", "\ud800", float("nan")], lambda example: example)
    (log,) = path.glob("log/*")
    with jsonlines.open(log) as reader:
        assert list(reader) == records(path)
    command = [needs.program("jq"), "-c", 'select(.kind == "output") | .output', log]
    printed = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    assert list(map(json.loads, printed)) == [r["output"] for r in records(path, "output")]


def test_a_folder_that_a_power_cut_left_with_only_its_locks_can_be_used(attempt, path):
    (path / "locks").mkdir(parents=True)
    assert attempt(rows(2)).counts.done == 2
