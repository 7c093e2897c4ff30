import itertools
import re
import signal
import sys
import time
from collections import Counter

import pytest

import evalckpt
from evalckpt.errors import StorageError
from evalckpt.fs import remote
from evalckpt.log import writer
from tests.rigs import needs, shards
from tests.rigs.evals import Eval, outputs, rows
from tests.rigs.processes import finish
from tests.rigs.s3 import Server

pytestmark = pytest.mark.slow


@pytest.fixture
def own_s3(tmp_path_factory):
    """A server that a test may kill."""
    with Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


def replay(script, s3, recordings, url, **options):
    command = [sys.executable, needs.ROOT / "examples/gsm8k.py", recordings.file, "--run", url]
    command += ["--calls", script.folder / "calls", "--seconds", "0.05"]
    return script.spawn(*command, env=s3.environment, **options)


def test_an_eval_is_killed_and_resumed_from_an_empty_folder(script, s3, made_up):
    url = s3.url()
    script.kill_at(replay(script, s3, made_up, url), 700)
    killed = evalckpt.open_run(url, storage_options=s3.options)
    saved = set(map(str, outputs(killed)))
    # 8 workers make at most 160 calls a second, and the window is about two seconds.
    assert len(script.calls) - len(saved) <= 2.5 * 160 and killed.state == "unknown"
    (script.folder / "empty").mkdir()
    assert (
        "700 of 1,319"
        in finish(replay(script, s3, made_up, url, cwd=script.folder / "empty")).stdout
    )
    calls = Counter(script.calls)
    assert {calls[key] for key in saved} == {1} and not any((script.folder / "empty").iterdir())


def test_a_passing_outage_is_ridden_out_and_holds_back_new_calls(script, own_s3, made_up):
    url = own_s3.url()
    child = replay(script, own_s3, made_up, url)
    script.wait_for_calls(child, 300)
    own_s3.stop()
    try:
        time.sleep(5)
        held = len(script.calls)
        time.sleep(1)
        assert len(script.calls) == held < 1319
    finally:
        own_s3.start()
    assert "700 of 1,319" in finish(child).stdout and len(script.calls) == 1319
    run = evalckpt.open_run(url, storage_options=own_s3.options)
    assert (run.counts.done, run.recovery.damaged) == (1319, [])


def test_a_lasting_outage_stops_the_run_with_bounded_memory_and_is_no_empty_run(
    own_s3, monkeypatch
):
    monkeypatch.setattr(remote, "OUTAGE_SECONDS", 1)
    monkeypatch.setattr(writer, "MAX_UNSAVED_BYTES", 100_000)
    url, calls = own_s3.url(), itertools.count()

    def task(n):
        if next(calls) == 5:
            own_s3.stop()
        return "x" * 10_000

    with pytest.raises(StorageError, match=f"Cannot write {url}/log"):
        evalckpt.evaluate(url, range(10_000), task, storage_options=own_s3.options)
    assert next(calls) <= 12
    with pytest.raises(StorageError, match="Cannot list"):
        evalckpt.evaluate(url, range(10_000), task, storage_options=own_s3.options)


def test_shards_share_a_bucket_and_the_commands_work_on_it(script, s3):
    url = s3.url()
    shards.kill_two_of_four_and_resume_as_three(script, url, env=s3.environment)
    s3.fs.get(url, str(script.folder / "copy"), recursive=True)
    shards.has_one_result_for_each_example(script.folder / "copy")
    script.evalckpt("merge", f"{url}-all/one", url, env=s3.environment)
    assert len(s3.fs.ls(f"{url}-all/one/log")) < len(s3.fs.ls(f"{url}/log"))
    assert (
        "one  complete  400" in script.evalckpt("status", f"{url}-all", env=s3.environment).stdout
    )
    script.evalckpt("export", url, f"{url}-table.parquet", env=s3.environment)
    assert len(evalckpt.read_dataset(f"{url}-table.parquet", storage_options=s3.options)) == 400


def test_a_mistyped_bucket_is_refused_and_not_made(s3):
    attempt = Eval("s3://rnus/0")
    with pytest.raises(StorageError, match="no bucket 'rnus'"):
        attempt(rows(1), storage_options=s3.options)
    assert attempt.calls == [] and s3.fs.ls("") == ["runs"]


def test_wrong_credentials_are_refused_before_any_call_and_never_shown(s3):
    attempt = Eval(s3.url())
    with pytest.raises(StorageError, match="credentials") as raised:
        attempt(rows(1), storage_options={**s3.options, "secret": "wrong-one"})
    assert attempt.calls == [] and "wrong-one" not in str(raised.value)


def test_a_second_ctrl_c_leaves_a_bucket_that_is_down_and_says_what_is_unsaved(script, own_s3):
    script.write("""
        def task(n):
            note(n)
            while n == 0 and not os.path.exists("down"):
                time.sleep(0.01)
            time.sleep(0.01)
        evalckpt.evaluate(sys.argv[1], range(10_000), task, version=1)
    """)
    child = script.start(own_s3.url(), env=own_s3.environment)
    script.wait_for_calls(child, 1)
    own_s3.stop()
    (script.folder / "down").touch()
    script.wait_for_calls(child, 20)
    child.send_signal(signal.SIGINT)
    assert "Stopping" in child.stderr.readline() + child.stderr.readline()
    child.send_signal(signal.SIGINT)
    printed = finish(child, -2).stderr
    assert "while the storage did not answer" in printed and "Cannot write" not in printed
    unsaved = int(re.search(r"(\d+) finished outputs could not be saved", printed)[1])
    assert len(script.calls) - 1 <= unsaved <= len(script.calls)
