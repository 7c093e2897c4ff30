"""What differs between Windows and POSIX systems. These tests run on both."""

import errno
import os
import shutil
import signal
import sys
import threading

import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.errors import ConfigMismatch
from tests.rigs import needs
from tests.rigs.evals import outputs, records, rows
from tests.rigs.processes import INTERRUPTED, finish, send, wait_until

PROJECT = {
    "main.py": """
import os, sys
from pathlib import Path
import evalckpt
from helpers import prompts

def task(example):
    with open("calls", "a") as file:
        file.write("call\\n")
    return prompts.build(example["file"])

def is_long(example, output):
    return len(output) > 20

if __name__ == "__main__":
    examples = [{"id": n, "file": Path("texts", f"{n}.txt")} for n in range(4)]
    limit, scorers = int(sys.argv[1]), {"long": is_long}
    evalckpt.evaluate("run", examples, task, key="id", limit=limit, scorers=scorers)
""",
    "helpers/prompts.py": """
import os
from pathlib import Path

RULES = Path(__file__).parent / "rules.txt"
SHOTS = os.path.join("helpers", "shots.txt")
OPENING = '''Two
lines.'''

def build(file):
    return OPENING + RULES.read_text() + Path(SHOTS).read_text() + Path(file).read_text()
""",
    "helpers/rules.txt": "Be brief.\nBe kind.\n",
    "helpers/shots.txt": "1 + 1\n2\n",
    "data.csv": "id,file\n" + "".join(f"{n},texts/{n}.txt\n" for n in range(4)),
    **{f"texts/{n}.txt": f"text\n{n}\n" for n in range(4)},
}


def check_out(folder, line_end):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, newline=line_end)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("started_by", ["a script", "the command"])
@pytest.mark.parametrize("other", ["this system", pytest.param("Windows", marks=pytest.mark.posix)])
def test_a_run_moves_to_and_fro_with_other_line_ends_and_costs_no_call(script, other, started_by):
    pythons = [sys.executable, needs.windows_python() if other == "Windows" else sys.executable]
    for first in (0, 1):
        before = None
        for limit, turn in [(1, first), (3, 1 - first), (4, first)]:
            folder = check_out(script.folder / f"{first}-{limit}", "\r\n" if turn else "\n")
            command = f"main.py {limit}"
            if started_by == "the command":
                start = "run run --data data.csv --task main.py:task --scorer main.py:is_long"
                command = f"-m evalckpt {'resume run' if before else start} --limit {limit}"
            if before:
                shutil.move(before / "run", folder)
                shutil.move(before / "calls", folder)
                shutil.rmtree(before)
            told = finish(script.spawn(pythons[turn], *command.split(), cwd=folder)).stderr
            assert len((folder / "calls").read_text().split()) == limit, told
            before = folder
        run = evalckpt.open_run(folder / "run")
        assert list(outputs(run).values()) == [
            f"Two\nlines.Be brief.\nBe kind.\n1 + 1\n2\ntext\n{n}\n" for n in range(4)
        ]
        assert len(records(folder / "run", "score")) == 4 and not run.recovery.damaged
        (folder / "helpers/rules.txt").write_text("Be thorough.\r\n", newline="")
        refused = finish(script.spawn(pythons[1], *command.split(), cwd=folder), None)
        assert "helpers/rules.txt (changed)" in refused.stderr


@pytest.mark.parametrize("way", ["bytes", "newline", "watched"])
def test_line_ends_count_where_the_task_can_see_them(path, tmp_path, way):
    (file := tmp_path / "rules.txt").write_bytes(b"a\nb\n")

    def task(_):
        with open(file, "rb") if way == "bytes" else open(file, newline="") as opened:
            return opened.read()

    keywords = {"watch": [file], "version": 1} if way == "watched" else {}
    evalckpt.evaluate(path, [1], task, **keywords)
    file.write_bytes(b"a\r\nb\r\n")
    with pytest.raises(ConfigMismatch, match=r"rules\.txt"):
        evalckpt.evaluate(path, [1], task, **keywords)


def test_a_line_ends_with_one_byte_and_a_large_value_keeps_every_byte(path):
    value = bytes(range(256)) * 100
    evalckpt.evaluate(path, [1], lambda _: value, key=int)
    assert all(b"\r" not in file.read_bytes() for file in path.glob("log/*"))
    assert evalckpt.open_run(path)[1].output == value


def test_a_run_has_no_file_open_once_it_has_returned(attempt, tmp_path):
    attempt([{**row, "image": bytes(20_000)} for row in rows(3)])
    attempt.path.rename(tmp_path / "moved")  # Windows would refuse.
    assert evalckpt.open_run(tmp_path / "moved").counts.done == 3


def test_an_export_replaces_a_file_that_another_program_has_open_for_a_moment(attempt, tmp_path):
    (target := tmp_path / "table.csv").write_text("earlier")
    run = attempt(rows(2))
    with target.open() as held:
        threading.Timer(0.3, held.close).start()
        run.export(target)
    assert "É1?" in target.read_text("utf-8")


@pytest.mark.slow
def test_a_console_that_is_not_utf_8_gets_every_message(script):
    script.write("""
        from evalckpt.cli.main import main
        rows = [{"id": "数", "text": "→"}]
        for keywords in ({"dry_run": True}, {}):
            evalckpt.evaluate("結果", rows, str, key="id", scorers={"正": lambda *_: 1}, **keywords)
        for command in ["show 結果 数", "status 結果", "export 結果 頁.html", "verify 結果"]:
            assert main(command.split()) == 0
        sys.stdout = open("comment.md", "w", encoding="cp437")
        main("compare 結果 結果 --markdown".split())
    """)
    printed = script.run(env=os.environ | {"PYTHONIOENCODING": "cp437"}, encoding="cp437").stdout
    assert r"Dry run of \u7d50\u679c" in printed and r"\u2192" in printed
    assert "正" in (script.folder / "comment.md").read_text("utf-8")
    assert "結果" in (script.folder / "頁.html").read_text("utf-8")


def test_a_suite_and_the_commands_on_it_take_this_systems_paths(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name in ("a", "b"):
        (tmp_path / "data" / name).mkdir(parents=True)
        (tmp_path / "data" / name / "test.csv").write_text("id,answer\n1,1\n2,2\n")
    (tmp_path / "suite.toml").write_text("""
        data = ["data/a/test.csv", "data/b/test.csv"]
        task = "builtins:len"
        key = "id"
        target = "answer"
        scorer = "number"
    """)
    for command in [
        "run runs/suite suite.toml",
        "resume runs/suite/",
        "table runs/suite out/table.html",
        "compare runs/suite runs/suite --fail-if-worse",
        "import data/a/test.csv runs/theirs --key id --output answer",
        "merge runs/merged runs/theirs",
        "status runs",
    ]:
        capsys.readouterr()
        assert main(command.replace("/", os.sep).split()) == 0, capsys.readouterr()
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]]
    members = [f"suite/model=len,task={name}_test" for name in "ab"]
    assert listed == ["merged", *members, "theirs"]


POOL = """
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    def task(n):
        open(f"began-{n}", "w").close()
        if n == 1 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), 9)
        while n > 3 and not os.path.exists("go"):
            note(n)
            time.sleep(0.05)
        return n * n

    if __name__ == "__main__":
        with ProcessPoolExecutor(2, get_context("spawn")) as pool:
            evalckpt.evaluate("run", range(9), task, key=int, executor=pool, version=1)
"""


@pytest.mark.slow
def test_a_process_pool_outlives_a_workers_death_and_stops_at_ctrl_c(script):
    script.write(POOL)
    child = script.start()
    wait_until(lambda: len(set(script.calls)) == 2)  # Both workers are in a call.
    send(child, signal.SIGINT)
    assert any("Stopping" in line for line in child.stderr)  # A broken pool may print first.
    (script.folder / "go").touch()
    assert "To resume" in finish(child, INTERRUPTED).stderr
    stopped = evalckpt.open_run(script.folder / "run")
    assert stopped[int(script.calls[0])].status == "done" and stopped.counts.pending
    script.run()
    assert outputs(evalckpt.open_run(script.folder / "run")) == {n: n * n for n in range(9)}


@pytest.mark.slow
def test_ctrl_c_is_heard_while_a_call_with_a_time_limit_hangs(script):
    script.write("""
        evalckpt.evaluate("run", [1], lambda n: note(n) or time.sleep(999), timeout=999)
    """)
    child = script.start()
    script.wait_for_calls(child, 1)
    for _ in range(2):
        send(child, signal.SIGINT)
        child.stderr.readline()
    assert "To resume" in finish(child, INTERRUPTED).stderr


@pytest.mark.slow
def test_ctrl_break_or_sigterm_saves_the_call_in_flight(script):
    script.write("""
        number = getattr(signal, "SIGBREAK", signal.SIGTERM)
        evalckpt.evaluate("run", range(9), lambda n: n == 2 and signal.raise_signal(number))
    """)
    assert "To resume" in script.run(status=128 + getattr(signal, "SIGBREAK", 15)).stderr
    assert evalckpt.open_run(script.folder / "run").counts.done == 3


@pytest.mark.posix
@pytest.mark.parametrize("number", [errno.ENOTTY, errno.ENOTSUP, errno.EINVAL, errno.EIO])
def test_a_drive_that_has_no_full_sync_gets_a_plain_one(path, monkeypatch, number):
    import fcntl

    def refuse(descriptor, command):
        raise OSError(number, os.strerror(number))

    synced, fsync = [], os.fsync
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append(os.fstat(file).st_ino) or fsync(file)
    )
    if number == errno.EIO:
        with pytest.raises(evalckpt.StorageError, match="Cannot sync"):
            evalckpt.evaluate(path, [1], str)
    else:
        evalckpt.evaluate(path, [1], str)
        assert next(path.glob("log/*")).stat().st_ino in synced


def test_the_tests_own_count_of_calls_loses_none_among_processes_and_threads(script):
    script.write("""
        from concurrent.futures import ThreadPoolExecutor
        open(f"ready-{sys.argv[1]}", "w").close()
        while not all(os.path.exists(f"ready-{index}") for index in range(4)):
            time.sleep(0.01)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(note, range(int(sys.argv[1]), 4000, 4)))
    """)
    for child in [script.start(index) for index in range(4)]:
        finish(child)
    assert sorted(map(int, script.calls)) == list(range(4000))
