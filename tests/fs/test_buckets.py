"""Runs at a URL: on fsspec's `memory://`, and on a real S3 server where there is one."""

import itertools

import evalckpt
from evalckpt.cli.main import main
from evalckpt.log import writer
from tests.rigs.evals import Eval, counts, rows


def test_an_interrupted_eval_resumes_from_a_bucket(bucket):
    attempt, options = Eval(bucket.url()), {"storage_options": bucket.options}
    attempt.interrupted(rows(9), "é4?", **options)
    assert counts(evalckpt.open_run(attempt.path, **options)) == (9, 4, 0, 5)
    run = attempt(rows(9), workers=3, **options)
    assert sorted(attempt.calls) == [f"é{n}?" for n in range(4, 9)]
    assert run.summary()["correct"].mean == 1 and run.state == "complete"


def test_shards_in_memory_are_merged_and_verified():
    for index in range(2):
        Eval(f"memory://shards/{index}")(rows(20), shard=(index, 2))
    assert main(["merge", "memory://shards/all", "memory://shards/0", "memory://shards/1"]) == 0
    assert main(["verify", "memory://shards/all"]) == 0
    assert counts(evalckpt.open_run("memory://shards/all")) == (20, 20, 0, 0)


def test_a_result_is_announced_only_once_another_client_can_read_it(bucket):
    url, options, seen = bucket.url(), {"storage_options": bucket.options}, []

    def look(result):
        seen.append(evalckpt.open_run(url, **options)[result.key].scores)

    Eval(url)(rows(3), on_result=look, **options)
    with evalckpt.PerExampleCheckpointer(url := bucket.url(), **options) as saver:
        for key in range(2):
            saver.save(key, "x", scores={"correct": True})
            look(saver[key])
    assert seen == [{"correct": True}] * 5


def test_a_run_is_copied_between_a_disk_and_a_bucket(attempt, tmp_path, bucket, monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 2000)
    examples = [{**row, "image": bytes([row["id"] % 3]) * 20_000} for row in rows(60)]
    attempt(examples, limit=20)
    remote = Eval(bucket.url())
    bucket.fs.put(str(attempt.path), remote.path, recursive=True)
    expected = list(remote(examples, limit=40, storage_options=bucket.options).results())
    assert len(remote.calls) == 20 and len(bucket.fs.ls(f"{remote.path}/log")) > 5
    bucket.fs.get(remote.path, str(tmp_path / "back"), recursive=True)
    run = evalckpt.open_run(tmp_path / "back")
    assert list(run.results()) == expected and run.recovery.damaged == []
    sorted((tmp_path / "back").glob("log/*.*.jsonl"))[2].unlink()
    assert "missing" in evalckpt.open_run(tmp_path / "back").recovery.damaged[0].reason


def test_steps_replay_from_a_bucket_within_one_call_of_evaluate(bucket, short_pauses):
    calls = itertools.count()

    def task(example):
        first = evalckpt.step("a", lambda: next(calls))
        return first, evalckpt.step("b", lambda: 1 / (next(calls) - 1))

    options = {"storage_options": bucket.options}
    run = evalckpt.evaluate(bucket.url(), [0], task, key=int, retries=1, **options)
    assert counts(run) == (1, 1, 0, 0) and run[0].output == (0, 1)
