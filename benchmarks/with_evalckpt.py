"""evalckpt, with its defaults."""

import asyncio
import contextlib
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from workload import Example, Workload, is_correct

import evalckpt
from evalckpt.cli.main import main
from evalckpt.fs import disk

work = Workload()
case = work.case
options = json.loads(case.option) if "://" in case.folder else None


def correct_in(run: evalckpt.Run) -> int:
    score = run.summary()["correct"]
    return round((score.mean or 0) * score.n)


def evaluate(task: Any = work.task, scorers: Any = None, **keywords: Any) -> int:
    run = evalckpt.evaluate(
        case.folder,
        work.examples,
        task,
        scorers={"correct": is_correct, **(scorers or {})},
        key="id",
        version=None if case.option == "followed" else 1,
        workers=case.workers,
        storage_options=options,
        **keywords,
    )
    return correct_in(run)


def begin() -> int:
    return evaluate(limit=case.examples * 9 // 10)


def evaluate_step() -> int:
    return evaluate(lambda example: evalckpt.step("answer", work.answer, example))


def resume() -> int:
    def task(example: Example) -> str:
        work.note_first_call()
        return work.answer(example)

    return evaluate(task)


def shard() -> int:
    return evaluate(shard=(int(case.option), 100))


def score_ten_times() -> int:
    """Five scores are yes or no, and five are numbers."""
    scorers = {f"has {n}": lambda _, output, n=n: str(n) in output for n in range(4)}
    scorers |= {f"share {n}": lambda _, out, n=n: out.count(str(n)) / len(out) for n in range(5)}
    return evaluate(scorers=scorers)


def status() -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        main(["status", case.folder])


def to_pandas() -> int:
    return len(evalckpt.open_run(case.folder).to_pandas())


def audit() -> None:
    evaluate()
    work.audit({str(key): result.output for key, result in evalckpt.open_run(case.folder).items()})


def evaluate_async() -> int:
    async def task(example: Example) -> str:
        await asyncio.sleep(case.task_seconds)
        return work.answer(example)

    return evaluate(task)


def save() -> int:
    def save_part(start: int) -> int:
        correct = 0
        for example in work.examples[start :: case.workers]:
            output = work.answer(example)
            correct += (score := is_correct(example, output))
            checkpointer.save(example["id"], output, input=example, scores={"correct": score})
        return correct

    with (
        evalckpt.PerExampleCheckpointer(case.folder) as checkpointer,
        ThreadPoolExecutor(case.workers) as pool,
    ):
        return sum(pool.map(save_part, range(case.workers)))


def summarise() -> int:
    return correct_in(evalckpt.open_run(case.folder))


def export() -> None:
    evalckpt.open_run(case.folder).export(f"{case.folder}.{case.option}")


def slow_sync(descriptor: int, sync: Any = disk.sync) -> None:
    time.sleep(case.sync_seconds)
    sync(descriptor)


def count_requests() -> None:
    from aiobotocore.httpsession import AIOHTTPSession

    def send(session: Any, request: Any, original: Any = AIOHTTPSession.send) -> Any:
        work.notes["requests"] = work.notes.get("requests", 0) + 1
        return original(session, request)

    AIOHTTPSession.send = send


if case.do == "to_pandas" or case.option == "parquet":
    import pandas  # noqa: F401
    import pyarrow.parquet  # noqa: F401
if options:
    count_requests()
if case.sync_seconds:
    disk.sync = slow_sync
work.measure(globals()[case.do])
