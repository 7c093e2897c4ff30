import os
import signal
import sys
from collections import Counter
from itertools import pairwise
from random import Random

import pytest

import evalckpt
from evalckpt.errors import RunLocked
from tests.rigs import needs
from tests.rigs.evals import counts, outputs
from tests.rigs.gsm8k import PUBLISHED
from tests.rigs.processes import INTERRUPTED, KILLED, ON_WINDOWS, finish, lines_of, send, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("model", PUBLISHED)
def test_gsm8k_killed_five_times_gives_the_published_count(script, recordings, model):
    command = [sys.executable, needs.ROOT / "examples/gsm8k.py", recordings.file, "--model", model]
    command += ["--calls", "calls", "--seconds", "0.005", "--workers", "8"]
    kills = [0]  # how many calls had been made at each
    for point in sorted(Random(model).sample(range(1, 1100), 5)):
        script.kill_at(script.spawn(*command), max(point, kills[-1] + 1))
        kills.append(len(script.calls))
    total = f"{recordings.correct[model]} of 1,319 correct"
    assert total in finish(script.spawn(*command)).stdout
    calls = script.calls
    assert len(set(calls)) == 1319 and len(calls) <= 1319 + 5 * 8
    for start, kill in pairwise(kills):
        assert len(set(calls[start:kill]) & set(calls[kill:])) <= 8
    assert total in finish(script.spawn(*command)).stdout
    assert script.calls == calls


def test_random_kills_lose_no_finished_example(script):
    printed = finish(script.spawn(sys.executable, needs.ROOT / "scripts/kills.py", "12")).stdout
    assert "kills: 12" in printed and "finished examples lost: 0" in printed


@pytest.mark.posix
@pytest.mark.parametrize("call", range(1, 30))
def test_a_kill_while_the_folder_is_being_made_leaves_the_next_start_working(path, call):
    from evalckpt.fs import disk

    if (child := os.fork()) == 0:
        left = [call]

        def dying(function):
            def wrapper(*args):
                left[0] -= 1
                return function(*args) if left[0] else os.kill(os.getpid(), signal.SIGKILL)

            return wrapper

        try:
            for name in ("write", "rename", "make_folder", "create", "sync", "sync_path"):
                setattr(disk, name, dying(getattr(disk, name)))
            evalckpt.evaluate(path / "deep/er", range(9), str, key=int)
        finally:
            os._exit(0)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    assert counts(evalckpt.evaluate(path / "deep/er", range(9), str, key=int)) == (9, 9, 0, 0)


WAITING = """
    import asyncio
    def wait(n):
        note(n)
        while n >= 2 and not os.path.exists("go"):
            yield 0.01
    def plain(n):
        for seconds in wait(n): time.sleep(seconds)
    async def awaited(n):
        for seconds in wait(n): await asyncio.sleep(seconds)
    workers, how = int(sys.argv[1]), sys.argv[2]
    arguments = "run", range(50), plain if how == "plain" else awaited
    if how == "aevaluate":
        asyncio.run(evalckpt.aevaluate(*arguments, workers=workers))
    else:
        evalckpt.evaluate(*arguments, workers=workers)
"""
ways = pytest.mark.parametrize(
    ("workers", "how"), [(1, "plain"), (4, "plain"), (4, "async"), (4, "aevaluate")]
)


def interrupted(script, workers, how, number):
    script.write(WAITING)
    child = script.start(workers, how)
    script.wait_for_calls(child, 2 + workers)
    send(child, number)
    assert "Stopping" in child.stderr.readline() + child.stderr.readline()
    return child


@ways
@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, INTERRUPTED), pytest.param(signal.SIGTERM, 143, marks=pytest.mark.posix)],
)
def test_a_signal_stops_new_calls_and_saves_those_in_flight(script, workers, how, number, status):
    child = interrupted(script, workers, how, number)
    (script.folder / "go").touch()
    assert "To resume, run the same code again" in finish(child, status).stderr
    run = evalckpt.open_run(script.folder / "run")
    assert len(script.calls) == run.counts.done == 2 + workers
    assert run.state == "interrupted"


@ways
def test_a_second_ctrl_c_leaves_without_the_grace(script, workers, how):
    script.write("import evalckpt.limits.stop as s; s.GRACE_SECONDS = 9999", "patient.py")
    script.write("    import patient" + WAITING)
    child = script.start(workers, how)
    script.wait_for_calls(child, 2 + workers)
    send(child, signal.SIGINT)
    assert "Stopping" in child.stderr.readline() + child.stderr.readline()
    send(child, signal.SIGINT)
    assert "To resume" in finish(child, INTERRUPTED).stderr
    assert counts(evalckpt.open_run(script.folder / "run")) == (50, 2, 0, 48)


def test_ctrl_c_does_not_show_an_error_that_was_being_handled_at_that_moment(script):
    script.write("""
        def task(n):
            try:
                return {}[n]
            except KeyError:
                signal.raise_signal(signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
        evalckpt.evaluate("run", [1], task)
    """)
    told = script.run(status=INTERRUPTED).stderr
    assert "To resume" in told and told.count("Traceback") == 1 and "KeyError" not in told


@pytest.mark.parametrize("workers", [1, 4])
def test_a_call_that_outlasts_the_grace_is_left_pending(script, workers):
    number, status = (signal.SIGINT, INTERRUPTED) if ON_WINDOWS else (signal.SIGTERM, 143)
    finish(interrupted(script, workers, "plain", number), status)
    assert counts(evalckpt.open_run(script.folder / "run")) == (50, 2, 0, 48)


def test_the_programs_own_handler_is_called_after_the_save_and_put_back(script):
    script.write("""
        def mine(*_): note(evalckpt.open_run("run").counts.done)
        signal.signal(signal.SIGTERM, mine)
        try:
            evalckpt.evaluate("run", range(9), lambda n: n == 2 and signal.raise_signal(15))
        finally:
            assert signal.getsignal(signal.SIGTERM) is mine
    """)
    script.run(status=143)
    assert script.calls == ["3"]


def test_a_second_start_is_told_who_holds_the_run_and_a_kill_leaves_no_lock(script):
    script.write("""
        def task(n):
            if not hasattr(os, "fork"):
                import subprocess
                sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
                note(subprocess.Popen(sleeper, close_fds=False).pid)
            elif os.fork() == 0:
                note(os.getpid())
            time.sleep(300)
        evalckpt.evaluate("run", [1], task, version=1)
    """)
    child, path = script.start(stdout=None, stderr=None), script.folder / "run"
    script.wait_for_calls(child, 1)
    try:
        assert evalckpt.open_run(path).state == "running"
        with pytest.raises(RunLocked, match=f"process {child.pid} on"):
            evalckpt.evaluate(path, [1], str, version=1)
        script.kill_at(child, 1)
        assert evalckpt.open_run(path).state == "interrupted"
        assert evalckpt.evaluate(path, [1], str, version=1).state == "complete"
    finally:
        os.kill(int(script.calls[0]), 9)


@pytest.mark.parametrize("workers", [1, 8])
@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "sys.exit(3)"])
def test_an_example_that_kills_the_process_is_set_aside_until_a_rerun(script, workers, death):
    script.write(f"""
        def task(n):
            note(n)
            if n == 5 and not os.path.exists("mended"):
                {death}
            time.sleep(0.01)
        rerun = dict(rerun=True, only=[5]) if sys.argv[1:] else dict()
        evalckpt.evaluate("run", range(60), task, key=int, workers={workers}, **rerun)
    """)
    assert [script.run(status=None).returncode == 0 for _ in range(7)] == [False] * 5 + [True] * 2
    run = evalckpt.open_run(script.folder / "run")
    assert counts(run) == (60, 59, 1, 0) and run[5].error.type == "ProcessDied"
    assert Counter(script.calls)["5"] == 5
    (script.folder / "mended").touch()
    script.run("rerun")
    assert counts(evalckpt.open_run(script.folder / "run")) == (60, 60, 0, 0)


def test_a_scorer_that_kills_the_process_costs_no_call_and_is_set_aside(script):
    script.write("""
        def scorer(n, output):
            return n != 2 or os.kill(os.getpid(), 9)
        evalckpt.evaluate("run", range(5), lambda n: note(n) or n, key=int, scorers={"s": scorer})
    """)
    assert [script.run(status=None).returncode for _ in range(7)] == [KILLED] * 5 + [0] * 2
    run = evalckpt.open_run(script.folder / "run")
    assert outputs(run) == {n: n for n in range(5)} and script.calls == list("01234")
    assert run[2].score_errors["s"].type == "ProcessDied"


@pytest.mark.posix
def test_a_full_disk_stops_the_calls_names_the_cause_and_keeps_what_was_saved(script):
    script.write("""
        import resource
        if sys.argv[1:]:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        acknowledge = lambda result: note(result.key, "saved")
        task = lambda n: note(n) or "x" * 500
        evalckpt.evaluate("run", range(200), task, key=int, workers=4, on_result=acknowledge)
    """)
    assert "File too large. Free some space" in script.run("full", status=1).stderr
    done = outputs(evalckpt.open_run(script.folder / "run"))
    assert set(lines_of(script.folder / "saved")) <= set(map(str, done))
    assert len(done) < len(script.calls) <= len(done) + 4
    script.run()
    assert len(script.calls) <= 204


@pytest.mark.posix
def test_a_folder_that_cannot_be_written_is_refused_before_a_call_but_can_be_read(script):
    script.write("""
        evalckpt.evaluate("run", [1], note)
        evalckpt.open_run("run").export("warm.jsonl")  # Imports need the first user's rights.
        os.system("chmod -R a+rX,a-w .")
        if os.geteuid() == 0:
            os.chroot(".")
            os.seteuid(65534)
        print(evalckpt.open_run("run").state)
        for folder in ("run", "new"):
            try:
                evalckpt.evaluate(folder, [1, 2], print, version=1, on_change="restart")
            except evalckpt.EvalckptError as error:
                print(error)
    """)
    try:
        state, *errors = script.run().stdout.splitlines()
    finally:
        finish(script.spawn("chmod", "-R", "u+w", "."))
    assert state == "complete" and len(errors) == 2
    assert all("Permission denied. Check the permissions" in error for error in errors)


def test_a_live_run_gives_a_consistent_view(script):
    script.write("""
        task = lambda n: note(n) or time.sleep(0.001) or str(n) * 300
        evalckpt.evaluate("run", range(10**5), task, key=int, workers=4)
    """)
    child, seen = script.start(), [0]
    script.wait_for_calls(child, 1)

    def has_grown():
        run = evalckpt.open_run(script.folder / "run")
        assert not run.recovery.damaged and run.counts.done >= seen[-1]
        assert all(output == str(key) * 300 for key, output in outputs(run).items())
        seen.append(run.counts.done)
        return len(set(seen)) > 3

    wait_until(has_grown)
