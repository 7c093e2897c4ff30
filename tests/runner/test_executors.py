import contextlib
import json
import os
import re
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import evalckpt
from tests.rigs import needs
from tests.rigs.evals import counts, outputs, records
from tests.rigs.processes import finish, lines_of

CLUSTER = """
    import concurrent.futures, contextlib, multiprocessing

    class Task:
        def __init__(self):
            self.weights, self.model = bytes(100_000), None

        def __call__(self, n):
            if self.model is None:
                self.model = note(os.getpid(), "loads") or "loaded"
            now = evalckpt.current()
            note(f"{n}/{now.repeat}/{os.getpid()}")
            now.add_usage(tokens=1)
            now.metadata["repeat"] = now.repeat
            time.sleep(0.05)
            return n * n, now.repeat

    @contextlib.contextmanager
    def dask():
        from distributed import Client, LocalCluster
        with LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1",
            dashboard_address="127.0.0.1:0", local_directory="dask",
        ) as cluster, Client(cluster) as client:
            yield client.get_executor()

    def pool(method):
        return concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context(method))

    if __name__ == "__main__":
        with dask() if sys.argv[1] == "dask" else pool(sys.argv[1]) as executor:
            evalckpt.evaluate(
                "run", range(40), Task(), key=int, repeats=3, executor=executor,
                scorers={"even": lambda n, output: output[0] % 2 == 0},
            )
"""


@pytest.mark.parametrize("engine", ["dask", "fork", "spawn"])
@pytest.mark.slow
def test_a_worker_and_then_the_driver_are_killed(script, engine):
    script.write(CLUSTER)
    with open(script.folder / "first.log", "w") as log:
        driver = script.start(engine, start_new_session=True, stdout=log, stderr=log)
    try:
        script.wait_for_calls(driver, 20)
        os.kill(int(script.calls[-1].split("/")[2]), signal.SIGKILL)
        script.kill_at(driver, 70)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(driver.pid, signal.SIGKILL)  # The workers that it has left behind.
    assert records(script.folder / "run", "error") == []
    finish(script.start(engine))

    run = evalckpt.open_run(script.folder / "run")
    found = [(r.key, r.repeat, r.output, r.scores, r.usage, r.metadata) for r in run.results()]
    assert found == [
        (n, r, (n * n, r), {"even": n % 2 == 0}, {"tokens": 1}, {"repeat": r})
        for n in range(40)
        for r in range(3)
    ]
    calls = Counter(call.rpartition("/")[0] for call in script.calls)
    assert len(calls) == 120 and calls.total() <= 120 + 2 * 2
    assert set(Counter(lines_of(script.folder / "loads")).values()) == {1}


INTERRUPTED = """
    import concurrent.futures, multiprocessing
    import evalckpt.limits.stop

    def wait(n):
        note(n)
        while not os.path.exists("go"):
            time.sleep(0.01)

    if __name__ == "__main__":
        evalckpt.limits.stop.GRACE_SECONDS = 9999
        context = multiprocessing.get_context(sys.argv[1])
        with concurrent.futures.ProcessPoolExecutor(3, context) as pool:
            if sys.argv[2:]:
                evalckpt.evaluate("run", range(9), str, executor=pool)
                list(pool.map(wait, range(3)))
            evalckpt.evaluate("run", range(9), wait, executor=pool, workers=2)
"""


@pytest.fixture(params=["fork", "spawn"])
def at_a_terminal(script, request):
    """Starts the script in a process group, which is what a terminal's Ctrl-C is sent to."""
    script.write(INTERRUPTED)
    started = []

    def start(calls, *arguments):
        started.append(driver := script.start(request.param, *arguments, start_new_session=True))
        script.wait_for_calls(driver, calls)
        os.killpg(driver.pid, signal.SIGINT)
        return driver

    yield start
    with contextlib.suppress(ProcessLookupError):
        os.killpg(started[0].pid, signal.SIGKILL)


@pytest.mark.parametrize("done", [2, 0], ids=["once", "twice"])
@pytest.mark.slow
def test_ctrl_c_gives_a_process_pools_calls_their_grace(script, at_a_terminal, done):
    driver = at_a_terminal(2)
    assert "Stopping" in driver.stderr.readline() + driver.stderr.readline()
    if done:
        (script.folder / "go").touch()
    else:
        os.killpg(driver.pid, signal.SIGINT)
    assert finish(driver, -2).stderr.count("Traceback") == 1  # the driver's KeyboardInterrupt
    assert counts(evalckpt.open_run(script.folder / "run")) == (9, done, 0, 9 - done)
    assert len(script.calls) == 2


@pytest.mark.slow
def test_ctrl_c_still_stops_a_pools_other_work(at_a_terminal):
    assert "KeyboardInterrupt" in finish(at_a_terminal(3, "other work"), -2).stderr


def misbehave(how):
    evalckpt.current().add_usage(tokens=1)
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "panic":
        raise GeneratorExit
    if how == "hang":
        signal.pause()
    if how == "socket":
        import socket

        return {"raw": socket.socket()}
    return json.loads(how)


@pytest.mark.slow
def test_failures_in_a_process_pool_are_told_apart(path):
    examples = ["1", "die", "hang", "socket", "panic", "{", "2"]
    with ProcessPoolExecutor(2) as pool:
        run = evalckpt.evaluate(path, examples, misbehave, key=str, executor=pool, timeout=3)
    assert outputs(run) == {"1": 1, "2": 2}
    assert (run["die"].error.type, run["hang"].error.type) == ("ProcessDied", "TimeoutError")
    assert run["panic"].error.type == "GeneratorExit"
    assert "output['raw'] cannot be stored" in run["socket"].error.message
    assert "in misbehave" in run["{"].error.traceback and run["{"].usage == {"tokens": 1}


def backtrack(calls):
    file, n = calls
    with open(file, "a") as log:
        log.write(f"{n}\n")
    time.sleep(0.1)
    return bool(re.match("(a+)+$", "a" * 99 + "b")) if n in (1, 2) else n


@pytest.mark.slow
@pytest.mark.parametrize(("size", "workers"), [(1, 1), (2, 6), (4, 4)])
def test_a_call_that_holds_the_gil_times_out_and_costs_no_other(path, tmp_path, size, workers):
    examples = [(str(tmp_path / "calls"), n) for n in range(30)]
    with ProcessPoolExecutor(size) as pool:
        keywords = {"key": lambda e: e[1], "timeout": 1, "workers": workers}
        run = evalckpt.evaluate(path, examples, backtrack, executor=pool, **keywords)
    assert counts(run) == (30, 28, 2, 0) and list(run.errors()) == ["TimeoutError"]
    assert sorted(map(int, lines_of(tmp_path / "calls"))) == list(range(30))


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="max_tasks_per_child needs Python 3.11")
def test_a_pool_that_broke_is_replaced_by_one_like_it(script):
    script.write("""
        import concurrent.futures
        task = lambda n: os.getpid() if n else os._exit(1)
        if __name__ == "__main__":
            with concurrent.futures.ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
                evalckpt.evaluate("run", range(4), task, key=int, executor=pool)
    """)
    script.run()
    assert len(set(outputs(evalckpt.open_run(script.folder / "run")).values())) == 3


@pytest.mark.slow
def test_a_forking_pool_forks_before_any_thread_works_or_imports(script):
    script.write("""
        import concurrent.futures, multiprocessing, threading
        os.register_at_fork(before=lambda: note(threading.current_thread().name))
        context = multiprocessing.get_context("fork")
        for number in range(25):
            with concurrent.futures.ProcessPoolExecutor(4, context) as pool:
                run = evalckpt.evaluate(f"{number}", range(20), lambda n: n, executor=pool)
            assert run.counts.done == 20 and pool._initializer is None
    """)
    script.run()
    assert script.calls == ["MainThread"] * 100


def test_an_interpreter_pool_is_refused_before_anything_is_written(script):
    script.write("""
        import concurrent.futures
        with concurrent.futures.InterpreterPoolExecutor(2) as pool:
            evalckpt.evaluate("run", range(4), str, executor=pool)
    """)
    child = script.spawn(*needs.newest_python(), "main.py")
    assert "Use a ProcessPoolExecutor" in finish(child, 1).stderr
    assert not (script.folder / "run").exists()


def test_steps_work_on_a_thread_pool(path):
    with ThreadPoolExecutor(3) as pool:
        run = evalckpt.evaluate(path, range(9), lambda n: evalckpt.step("a", str, n), executor=pool)
    assert run.counts.done == len(records(path, "step")) == 9


def test_an_executor_that_takes_no_work_stops_the_run_and_fails_no_example(path):
    with ThreadPoolExecutor(2) as pool:
        pass
    with pytest.raises(evalckpt.RunStopped, match="takes no more work"):
        evalckpt.evaluate(path, range(9), str, executor=pool)
    assert counts(evalckpt.open_run(path)) == (9, 0, 0, 9)


def test_a_task_that_cannot_be_sent_is_refused_before_any_call(path):
    refusal = pytest.raises(evalckpt.EvalckptError, match="cannot be sent")
    with ProcessPoolExecutor(1) as pool, open(os.devnull, "w") as file, refusal:
        evalckpt.evaluate(path, [1], lambda n: file, executor=pool)
    assert records(path, "error") == []
