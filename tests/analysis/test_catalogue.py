import json
import sys

import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.fs.local import LocalStorage
from evalckpt.store.read.run_reader import RunReader
from tests.rigs.evals import Eval, rows
from tests.rigs.processes import finish


def test_every_run_under_a_folder_is_found_and_what_does_not_open_has_a_reason(tmp_path, capsys):
    for name in ("a", "deep/er/b", "unmarked"):
        Eval(tmp_path / name)(rows(2), config={"model": name, "same": 0})
    (tmp_path / "unmarked/evalckpt.json").unlink()
    for name, content in [("later/evalckpt.json", '{"format": 7}'), ("other/run.json", "")]:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
    (tmp_path / "deep/loop").symlink_to(tmp_path)

    runs = evalckpt.find_runs(tmp_path)
    assert list(runs.to_pandas()["run"]) == [run.config["model"] for run in runs]
    assert len(runs) == 3 and "format 7" in runs.unreadable[str(tmp_path / "later")]
    runs = evalckpt.find_runs(tmp_path, markers=["run.json", "evalckpt.json"])
    assert len(runs) == 3 and "not a run" in runs.unreadable[str(tmp_path / "other")]

    assert main(["status", str(tmp_path)]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [
        "run model state done failed pending correct",
        "a a complete 2 0 0 1.0000 ± 0.0000",
    ]
    assert lines[-1].startswith("later does not open")


def test_following_a_run_reads_only_new_bytes(attempt):
    class Counting(LocalStorage):
        size = 0

        def read(self, *arguments):
            self.size += len(data := super().read(*arguments))
            return data

    attempt(rows(500), limit=499)
    storage = Counting(str(attempt.path))
    reader = RunReader(storage)
    assert evalckpt.Run(reader.view()).counts.done == 499
    attempt(rows(500))
    storage.size = 0
    assert evalckpt.Run(reader.view()).counts.done == 500
    assert storage.size == sum(p.stat().st_size for p in attempt.path.glob("*/00000002-*"))


@pytest.mark.slow
def test_watch_shows_rate_time_left_and_score_until_the_run_is_interrupted(script):
    script.write("""
        task = lambda n: note(n) or time.sleep(0.01)
        evalckpt.evaluate("run", range(10**5), task, scorers={"odd": lambda n, _: n % 2})
    """)
    child = script.start()
    script.wait_for_calls(child, 5)
    command = ["-m", "evalckpt", "status", "run", "--watch", "--interval", "0.2"]
    watcher = script.spawn(sys.executable, *command)
    line = [watcher.stdout.readline() for _ in range(3)][-1]
    assert all(
        words in line for words in ("of 100,000 done", "odd 0.", "a second", "left (running)")
    )
    script.kill_at(child, 5)
    assert finish(watcher).stdout.endswith("State: interrupted.\n")


def test_the_state_of_a_writer_on_another_machine_is_unknown(attempt, monkeypatch, capsys):
    monkeypatch.setattr("evalckpt.store.write.journal._about", lambda: {"host": "elsewhere"})
    attempt(rows(2), limit=1)
    for file in attempt.path.glob("*/*.jsonl"):
        file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:-1]))
    main(["status", str(attempt.path)])
    assert "unknown: its writer is on another machine" in capsys.readouterr().out


def test_the_compare_command_and_a_breakdown_print_json(tmp_path, capsys):
    Eval(tmp_path / "a")(rows(3), scorers={"s": lambda e, o: e["id"] > 1})
    Eval(tmp_path / "b")(rows(3), scorers={"s": lambda e, o: e["id"] > 0})
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b"), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["scores"]["s"]["better"] == [1]
    assert facts["notes"] == ["The runs used different scorers for: s."]
    main(["status", str(tmp_path / "a"), "--by", "id", "--json"])
    assert [
        group["scores"]["s"]["mean"] for group in json.loads(capsys.readouterr().out)["by"]
    ] == [0, 0, 1]
