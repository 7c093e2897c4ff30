"""Each of these fails if one line that guards the data is taken out."""

import gzip
import os
import pickle
import sys

import pytest

import evalckpt
from evalckpt import Damaged, Output, Score
from tests.rigs.evals import rows


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS syncs files with F_FULLFSYNC")
def test_the_system_is_asked_to_sync_a_saved_record_and_its_files_name(path, monkeypatch):
    synced, fsync = set(), os.fsync

    def spy(descriptor):
        status = os.fstat(descriptor)
        fsync(descriptor)
        synced.add((status.st_ino, status.st_size))

    monkeypatch.setattr(os, "fsync", spy)
    with evalckpt.PerExampleCheckpointer(path) as checkpointer:
        checkpointer.save("a", "x" * 20_000)
        for saved in [*path.glob("log/*"), *path.glob("blobs/*"), path / "log", path / "blobs"]:
            assert (saved.stat().st_ino, saved.stat().st_size) in synced, saved


def test_a_record_that_changes_after_the_run_was_opened_is_never_returned(attempt):
    run = attempt(rows(2))
    attempt.log().write_bytes(attempt.log().read_bytes().replace("É1".encode(), "É7".encode()))
    with pytest.raises(Damaged, match="has changed since"):
        _ = run[1].output


def test_a_blob_that_unpacks_to_other_content_is_never_returned(path):
    evalckpt.evaluate(path, [1], lambda _: "a" * 20_000, key=int)
    next(path.glob("blobs/*")).write_bytes(gzip.compress(b"b" * 20_000))
    with pytest.raises(Damaged, match="altered"):
        _ = evalckpt.open_run(path)[1].output


def test_a_pickled_result_needs_no_run(path, tmp_path):
    def task(example):
        return Output(
            "x" * 20_000 * example["id"], usage={"n": 1 / example["id"]}, metadata={"a": 1}
        )

    examples = [{"id": n, "image": bytes(20_000)} for n in range(3)]
    scorers = {"s": lambda e, o: Score(1, "why"), "broken": lambda e, o: 1 / 0}
    run = evalckpt.evaluate(path, examples, task, key="id", scorers=scorers, limit=2)
    names = "key repeat status input output error scores explanations score_errors started"
    names = [*names.split(), "seconds", "usage", "metadata"]
    expected = [[getattr(result, name) for name in names] for result in run.values()]
    data = pickle.dumps(list(run.values()))
    path.rename(tmp_path / "gone")
    results = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert [[getattr(result, name) for name in names] for result in results] == expected
    assert [result.status for result in results] == ["failed", "done", "pending"]
