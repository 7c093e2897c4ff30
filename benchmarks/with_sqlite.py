"""A hand-made checkpoint: SQLite in WAL mode, with one synced commit for each example."""

import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
from workload import Example, Workload, is_correct

work = Workload()
case = work.case


def evaluate(examples: list[Example] = work.examples) -> int:
    os.makedirs(case.folder, exist_ok=True)
    database = sqlite3.connect(f"{case.folder}/results.db", check_same_thread=False)
    database.execute("PRAGMA journal_mode=WAL")
    database.execute("PRAGMA synchronous=FULL")
    database.execute("CREATE TABLE IF NOT EXISTS results (key PRIMARY KEY, correct, record)")
    done = {key for (key,) in database.execute("SELECT key FROM results")}
    left = [example for example in examples if example["id"] not in done]
    lock = threading.Lock()  # Faster than letting connections wait for SQLite's own.

    def save_part(start: int) -> None:
        for example in left[start :: case.workers]:
            output = work.task(example)
            record = msgspec.json.encode({"input": example, "output": output})
            row = example["id"], is_correct(example, output), record
            with lock, database:
                database.execute("INSERT INTO results VALUES (?, ?, ?)", row)

    with ThreadPoolExecutor(case.workers) as pool:
        list(pool.map(save_part, range(case.workers)))
    (correct,) = database.execute("SELECT sum(correct) FROM results").fetchone()
    database.close()
    return correct


def begin() -> int:
    return evaluate(work.examples[: case.examples * 9 // 10])


def audit() -> None:
    evaluate()
    rows = sqlite3.connect(f"{case.folder}/results.db").execute("SELECT key, record FROM results")
    work.audit({key: msgspec.json.decode(record)["output"] for key, record in rows})


work.measure(globals()[case.do])
