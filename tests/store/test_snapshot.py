"""A snapshot saves time, and changes nothing that a reader finds."""

import shutil
from random import Random

import pytest

import evalckpt
from evalckpt.records import schema
from evalckpt.store.index import snapshot as snapshot_file
from evalckpt.store.write import snapshots
from tests.golden import make
from tests.rigs import evals
from tests.rigs.evals import outputs, records, rows
from tests.rigs.needs import ROOT
from tests.rigs.readings import check_snapshot, from_the_log, reading


@pytest.fixture
def decoded(monkeypatch):
    """The lines whose records have been decoded."""
    lines, decode = [], schema.decode_entry
    monkeypatch.setattr(schema, "decode_entry", lambda line: lines.append(line) or decode(line))
    return lines


def lines_for_a_summary(path, decoded, **keywords):
    decoded.clear()
    evalckpt.open_run(path, **keywords).summary()
    return len(decoded)


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :]


def test_a_summary_decodes_no_record_and_a_look_up_only_its_own(attempt, path, decoded):
    attempt(rows(3000))
    assert lines_for_a_summary(path, decoded) == 0
    result = evalckpt.open_run(path)[2900]
    assert (result.output, result.scores) == ("É2900?", {"correct": True})
    assert len(decoded) <= 3
    check_snapshot(path)


def test_any_changed_byte_or_cut_of_the_snapshot_changes_nothing(attempt, path):
    attempt.faults["é1?"] = ValueError("no")
    # Without a version, the header would hash each file of this checkout that pytest has imported.
    attempt(rows(3), limit=2, version=1)
    whole, wanted = (path / "snapshot").read_bytes(), from_the_log(path)
    for position in range(len(whole)):
        for data in [flipped(whole, position), *[whole[:position]] * (position % 7 == 0)]:
            (path / "snapshot").unlink()  # Truncating a file makes some file systems sync it.
            (path / "snapshot").write_bytes(data)
            assert reading(path) == wanted


def test_damage_under_a_snapshot_is_reported_and_made_good(attempt, path):
    attempt(rows(5))
    random = Random(0)
    for file in [attempt.log(), *path.glob("copies/*")]:
        whole = file.read_bytes()
        for position in random.sample(range(len(whole) - 1), 40):
            file.write_bytes(flipped(whole, position))
            assert evalckpt.open_run(path).recovery.damaged
            check_snapshot(path)
        file.write_bytes(whole)
    attempt.log().write_bytes(attempt.log().read_bytes().replace("É3?".encode(), b"oops"))
    run = attempt(rows(5))
    assert attempt.calls == ["é3?"] and run.counts.done == 5
    assert len(evalckpt.open_run(path).recovery.damaged) == 1
    check_snapshot(path)


def test_an_old_snapshot_serves_for_its_part(attempt, path, decoded):
    attempt(rows(200), limit=190)
    old = (path / "snapshot").read_bytes()
    attempt(rows(200))
    (path / "snapshot").write_bytes(old)
    assert 20 <= lines_for_a_summary(path, decoded) < 40
    check_snapshot(path)
    for keywords in [
        {"only": [3], "rerun": True},
        {"scorers": {"long": lambda _, output: len(output)}},
        {"config": "new", "on_change": "restart", "limit": 5},
    ]:
        attempt(rows(201), **keywords)
        (path / "snapshot").write_bytes(old)
        check_snapshot(path)


def test_a_snapshot_of_other_bytes_or_another_version_is_passed_over(
    attempt, path, tmp_path, decoded, monkeypatch
):
    attempt(rows(20), limit=10)
    shutil.copytree(path, tmp_path / "earlier")
    attempt(rows(20))
    evalckpt.evaluate(tmp_path / "other", range(4), str)
    for folder, done in [("earlier", 10), ("other", 4)]:
        shutil.copy(path / "snapshot", tmp_path / folder)
        assert evalckpt.open_run(tmp_path / folder).counts.done == done
        check_snapshot(tmp_path / folder)
    monkeypatch.setattr(snapshot_file, "_KIND", b"evalckpt 99 snapshot 1 little\n")
    assert lines_for_a_summary(path, decoded) > 40


def test_readers_write_no_snapshot_and_a_resume_does(attempt, path, decoded):
    attempt(rows(9))
    (path / "snapshot").unlink()
    before = evals.snapshot(path)
    reading(path)
    assert evals.snapshot(path) == before
    attempt(rows(9))
    assert attempt.calls == [] and lines_for_a_summary(path, decoded) == 0


def test_a_run_of_the_first_format_gets_one_at_its_next_resume(path, decoded):
    shutil.copytree(ROOT / "tests/golden/format-1/every-record", path)
    make.evaluate(path, make.load_task(), make.examples("B"))
    assert lines_for_a_summary(path, decoded) == 0
    check_snapshot(path)


@pytest.mark.slow
def test_a_killed_writer_leaves_a_recent_one(script, decoded):
    script.write("""
        from evalckpt.store.write import snapshots

        snapshots.LEAST_SECONDS = snapshots._PATIENCE = 0

        def task(n):
            if n == 5000 and sys.argv[1:]:
                os.kill(os.getpid(), 9)
            note(n)
            return n * n

        evalckpt.evaluate("run", range(6000), task, key=int, version=1)
    """)
    script.run("die", status=None)
    path = script.folder / "run"
    assert lines_for_a_summary(path, decoded) <= 2 * snapshots.LEAST_RECORDS
    check_snapshot(path)
    script.run()
    assert script.calls == [str(n) for n in range(6000)]
    check_snapshot(path)


@pytest.mark.parametrize("size", [50, pytest.param(40_000, marks=pytest.mark.slow)])
def test_a_shard_decodes_few_records_of_the_others(attempt, path, decoded, size):
    attempt(rows(size), limit=size * 9 // 10)
    decoded.clear()
    attempt(rows(size), shard=(1, 10))
    assert attempt.calls and len(decoded) < size
    check_snapshot(path)
    (path / "snapshot").unlink()
    attempt(rows(size), shard=(2, 10))
    check_snapshot(path)
    run = attempt(rows(size))
    assert outputs(run) == {row["id"]: row["answer"] for row in rows(size)}
    assert len(records(path, "output")) == size
    check_snapshot(path)


def test_it_serves_on_a_bucket(bucket, decoded):
    url, options = bucket.url(), {"storage_options": bucket.options}
    evalckpt.evaluate(url, range(50), str, limit=30, key=int, **options)
    assert lines_for_a_summary(url, decoded, **options) == 0
    assert evalckpt.evaluate(url, range(50), str, key=int, **options).recovery.restored == 30
    check_snapshot(url, **options)


def test_a_shuffled_dataset_is_not_recorded_whole_again(attempt, path):
    examples = rows(3000)
    attempt(examples)
    chunks = len(records(path, "chunk"))
    for seed in range(3):
        Random(seed).shuffle(examples)
        attempt(examples)
        assert attempt.calls == [] and len(records(path, "chunk")) == chunks
        assert list(evalckpt.open_run(path)) == [row["id"] for row in examples]
    check_snapshot(path)


def large(n):
    return f"{n} " + "long " * 20_000


def test_large_values_share_one_file(path):
    run = evalckpt.evaluate(path, range(40), large, key=int, workers=4)
    assert len(list(path.glob("blobs/*"))) == 1
    assert outputs(evalckpt.open_run(path)) == outputs(run) == {n: large(n) for n in range(40)}


def test_large_values_share_a_buckets_requests(bucket):
    url, options = bucket.url(), {"storage_options": bucket.options}
    evalckpt.evaluate(url, range(200), large, key=int, **options)
    assert len(bucket.fs.ls(f"{url}/blobs")) < 20
    assert outputs(evalckpt.open_run(url, **options)) == {n: large(n) for n in range(200)}


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl"])
def test_an_export_has_a_column_that_only_its_last_row_has(path, suffix):
    import pandas

    def task(n):
        return {"n": n} if n < 5000 else {"n": "many", "late": True}

    evalckpt.evaluate(path, range(5001), task, key=int).export(f"{path}.{suffix}")
    read = {"csv": pandas.read_csv, "parquet": pandas.read_parquet}.get(suffix)
    frame = read(f"{path}.{suffix}") if read else pandas.read_json(f"{path}.jsonl", lines=True)
    assert list(frame["key"]) == list(range(5001))
    assert [str(value) for value in frame["output.n"].iloc[[0, -1]]] == ["0", "many"]
    assert frame["output.late"].notna().sum() == 1
