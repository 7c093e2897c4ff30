"""A 50 ms task on a local Dask cluster: through its bare executor, and through `evaluate`."""

import time
from concurrent.futures import FIRST_COMPLETED, wait
from itertools import islice

from distributed import Client
from workload import Example, Workload, is_correct

import evalckpt


def task(example: Example) -> str:
    time.sleep(0.05)
    return example["solution"]


def bare() -> int:
    """With as many calls in flight as `evaluate` has."""
    waiting, running, correct = iter(work.examples), {}, 0
    while True:
        for example in islice(waiting, case.workers - len(running)):
            running[executor.submit(task, example)] = example
        if not running:
            return correct
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            correct += is_correct(running.pop(future), future.result())


def evaluate() -> int:
    keywords = {"scorers": {"correct": is_correct}, "executor": executor, "workers": case.workers}
    run = evalckpt.evaluate(case.folder, work.examples, task, key="id", version=1, **keywords)
    return run.summary()["correct"].yes


if __name__ == "__main__":
    work = Workload()
    case = work.case
    size = {"n_workers": 2, "threads_per_worker": case.workers // 2}
    with Client(**size, host="127.0.0.1", dashboard_address=None) as client:
        executor = client.get_executor(pure=False)
        client.run(lambda: evalckpt.__name__)  # Imports are outside the times.
        work.measure(globals()[case.do])
