"""How long `reuse` delays a run's first call, in seconds of CPU: 20 runs of 10,000 results."""

import shutil
import tempfile
import time
from contextlib import redirect_stderr, suppress
from contextvars import ContextVar
from io import StringIO
from pathlib import Path
from statistics import median

import httpx

import evalckpt

RUNS, RESULTS, REPEATS = 20, 10_000, 5
REPLY = {"choices": [{"message": {"role": "assistant", "content": "An answer. " * 50}}]}
CLIENT = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200, json=REPLY)))
FIRST_CALLS: ContextVar[list[float] | None] = ContextVar("first_calls", default=None)


def task(example: dict[str, str]) -> str:
    body = {"model": "m", "messages": [{"role": "user", "content": example["question"]}]}
    text = CLIENT.post("http://127.0.0.1/v1/chat/completions", json=body).text
    if (times := FIRST_CALLS.get()) is not None:
        times.append(time.process_time())
        raise KeyboardInterrupt
    return text[:20]


def evaluate(path: Path, key: str, question: str, reuse: Path | None = None) -> None:
    examples = [{"id": f"{key}{n}", "question": f"{question} {n}"} for n in range(RESULTS)]
    evalckpt.evaluate(path, examples, task, key="id", version=1, progress=False, reuse=reuse)


def first_call(folder: Path, key: str, question: str, reuse: Path | None) -> float:
    FIRST_CALLS.set(times := [])
    began = time.process_time()
    with suppress(KeyboardInterrupt), redirect_stderr(StringIO()):
        evaluate(folder / "new", key, question, reuse)
    shutil.rmtree(folder / "new")
    return times[0] - began


def opening(runs: Path) -> float:
    began = time.process_time()
    assert sum(evalckpt.open_run(run).counts.done for run in runs.iterdir()) == RUNS * RESULTS
    return time.process_time() - began


def main(folder: Path) -> None:
    runs = folder / "runs"
    evaluate(runs / "0", "key", "Question")
    for number in range(1, RUNS):
        shutil.copytree(runs / "0", runs / str(number))
    print(f"| opening the runs | {median(opening(runs) for _ in range(REPEATS)):.2f} |")
    for label, key, question in [
        ("the first call is replayed", "key", "Question"),
        ("no run has the first call", "key", "Another question"),
        ("no run has the first call, or any of the keys", "other", "Another question"),
    ]:
        delays = (
            first_call(folder, key, question, runs) - first_call(folder, key, question, None)
            for _ in range(REPEATS)
        )
        print(f"| delay if {label} | {median(delays):.2f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
