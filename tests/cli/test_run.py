import json
import shutil
import signal
import sys

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.endpoint import reply
from tests.rigs.evals import counts, outputs, snapshot
from tests.rigs.processes import ON_WINDOWS, finish, send

TASKS = """
    def solve(example):
        note(example["ID"])
        print("noise")
        while example["ID"] == "3" and os.path.exists("wait"):
            time.sleep(0.01)
        return example["Question"].upper()

    def is_short(example, output):
        return len(output) < 3
"""


@pytest.fixture
def folder(script, monkeypatch):
    monkeypatch.chdir(script.folder)
    monkeypatch.setattr(sys, "path", sys.path[:])
    script.write(TASKS, "tasks.py")
    rows = "".join(f"{n};q{n};Q{n * (n != 2)}\n" for n in range(1, 7))
    (script.folder / "data.csv").write_text(f"ID;Question;Answer\n{rows}")
    return script.folder


@pytest.mark.parametrize("module", ["tasks", "tasks.py"])
@pytest.mark.slow
def test_a_killed_run_resumes_from_any_folder_and_keeps_its_limit(script, folder, module):
    (folder / "wait").touch()
    flags = f"--data data.csv --task {module}:solve --key id --target answer --scorer exact"
    flags += f" --scorer {module}:is_short --limit 5"
    script.kill_at(script.spawn(sys.executable, "-m", "evalckpt", "run", "run", *flags.split()), 3)
    (folder / "wait").unlink()
    (folder / "elsewhere").mkdir()
    printed = script.evalckpt("resume", "../run", "--json", cwd=folder / "elsewhere")
    facts = json.loads(printed.stdout)
    assert script.calls == list("123345") and "2 outputs to reuse" in printed.stderr
    assert {name: s["mean"] for name, s in facts["scores"].items()} == {"exact": 0.8, "is_short": 1}
    assert "6 of 6 done" in script.evalckpt("resume", "run", "--all").stdout
    script.evalckpt("resume", "run", "--rerun", "--only", "2")
    before = snapshot(folder / "run")
    script.evalckpt("resume", "run")
    assert script.calls == list("12334562") and snapshot(folder / "run") == before


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.posix)]
)
def test_an_interrupt_exits_130_and_says_how_to_resume(script, folder, number):
    (folder / "wait").touch()
    flags = ["--data", "data.csv", "--task", "tasks:solve"]
    child = script.spawn(sys.executable, "-m", "evalckpt", "run", "my run", *flags)
    script.wait_for_calls(child, 3)
    send(child, number)
    (folder / "wait").unlink()
    printed = finish(child, 130).stderr
    name = '"my run"' if ON_WINDOWS else "'my run'"
    assert f"To resume: evalckpt resume {name}" in printed and "Traceback" not in printed


def test_a_model_runs_from_a_toml_file_and_sees_only_the_prompts_fields(folder, endpoint, capsys):
    (folder / "evals").mkdir()
    (folder / "evals/a.toml").write_text(f"""
        data = "../data.csv"
        model = "m"
        base-url = "{endpoint.url}"
        prompt = "{{question}}"
        temperature = 0
        target = "answer"
        scorers = ["exact"]
        sampling = {{ top_p = 0.9 }}
    """)
    assert main(["run", "run", "evals/a.toml", "--dry-run"]) == 0
    assert capsys.readouterr().out.endswith("6 to run (6 new).\n\nThe first user prompt:\nq1\n")
    assert endpoint.requests == [] and not (folder / "run").exists()

    endpoint.replies = [(503, {}, {"Retry-After": "0"}), reply("Q1", "length")]
    assert main(["run", "run", "evals/a.toml", "--sampling", "seed=1"]) == 0
    printed = capsys.readouterr()
    assert "0.8333" in printed.out and "cut 1 output short" in printed.err
    assert {"top_p": 0.9, "seed": 1, "temperature": 0}.items() <= endpoint.requests[0].items()

    (folder / "data.csv").write_text((folder / "data.csv").read_text().replace("Q0", "Q2"))
    assert main(["resume", "run", "--temperature", "0"]) == 0
    assert "1.0000" in capsys.readouterr().out and len(endpoint.requests) == 7
    assert main(["resume", "run", "--temperature", "1"]) == 2
    assert "temperature: 0.0 -> 1.0" in (printed := capsys.readouterr().err)
    assert "--on-change restart" in printed
    assert b"sk-made-up" not in b"".join(snapshot(folder / "run").values())


def test_a_copied_project_resumes_with_its_own_files(folder, endpoint, monkeypatch):
    (first := folder / "first").mkdir()
    (first / "data.jsonl").write_text('{"q": "old"}\n')
    monkeypatch.chdir(first)
    flags = f"--data data.jsonl --model m --prompt {{q}} --base-url {endpoint.url}"
    assert main(["run", "run", *flags.split()]) == 0
    monkeypatch.chdir(shutil.copytree(first, folder / "copy"))
    (folder / "copy/data.jsonl").write_text('{"q": "new"}\n')
    assert main(["resume", "run"]) == 0
    assert endpoint.prompts() == ["old", "new"]


def test_a_wrong_key_exits_1_after_one_request(folder, endpoint, capsys):
    endpoint.replies = [(401, {}, {})]
    flags = f"--data data.csv --model m --prompt {{Question}} --base-url {endpoint.url}"
    assert main(["run", "run", *flags.split()]) == 1
    assert "Check OPENAI_API_KEY" in capsys.readouterr().err and len(endpoint.requests) == 1


def test_a_folder_of_one_shard_resumes_as_that_shard(script, folder):
    script.evalckpt("run", "run", "--data", "data.csv", "--task", "tasks:solve", "--shard", "0/2")
    calls = script.calls
    script.evalckpt("resume", "run")
    assert script.calls == calls and 0 < len(calls) < 6


def test_only_takes_keys_as_the_file_has_them(script, folder):
    (folder / "data.jsonl").write_text('{"n": 7}\n{"n": "x"}\n{"n": 8}\n')
    script.evalckpt(*"run run --data data.jsonl --task builtins:len --key n --only 7 x".split())
    run = evalckpt.open_run(folder / "run")
    assert outputs(run) == {7: 1, "x": 1} and counts(run) == (3, 2, 0, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task tasks:solve", "--data is missing"),
        ("--data data.csv", "either --task, or --model"),
        ("--data gone.csv --task tasks:solve", "no file"),
        ("--data empty.csv --task tasks:solve", "has no rows"),
        ("--data data.csv --task tasks", "not module:function"),
        ("--data data.csv --task gone:solve", "No module named 'gone'"),
        ("--data data.csv --task tasks.py:gone", "no function 'gone'"),
        ("--data data.csv --task broken.py:f", "ZeroDivisionError: division by zero"),
        ("--data data.csv --task tasks:solve --temperature 1", "is for --model"),
        ("--data data.csv --task tasks:solve --scorer exact", "needs --target"),
        ("--data data.csv --task tasks:solve --target answer --scorer exct", "ready scorers are"),
        ("--data data.csv --task tasks:solve --key uid", "The fields are ['ID', 'Question'"),
        ("--data data.csv --task tasks:solve --shard 2/2", "0 <= index < count"),
        ("--data data.csv --task tasks:solve --workers 0", "workers must be"),
        ("--data gaps.jsonl --task tasks:solve --key id", "gaps.jsonl, line 1 and "),
        ("--data gaps.jsonl --model m --prompt {q} --dry-run", "gaps.jsonl, line 3 has no 'q'"),
        ("--data gaps.jsonl --model m --prompt {tt} --dry-run", "could be any of"),
        ("--data data.csv --model m --prompt hello", "names no field"),
        ("--data data.csv --model m --prompt {ID}", "Set OPENAI_API_KEY"),
        ("--data data.csv --model m --prompt {ID} --base-url localhost:1", "must look like"),
        ("typo.toml", "no setting 'worker' (did you mean 'workers'?)"),
        ("data.csv", "not valid TOML"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    folder, capsys, monkeypatch, flags, message
):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    (folder / "empty.csv").touch()
    (folder / "broken.py").write_text("1 / 0")
    (folder / "gaps.jsonl").write_text('{"id": 1, "q": "a", "Tt": 1, "TT": 2}\n\n{"id": 1}\n')
    (folder / "typo.toml").write_text("worker = 2")
    assert main(["run", "run", *flags.split()]) == 2
    assert message in capsys.readouterr().err and not (folder / "run").exists()


def test_a_run_from_python_cannot_be_resumed_by_the_command(path, capsys):
    evalckpt.evaluate(path, [1], str)
    assert main(["resume", str(path)]) == 2
    assert "same script again" in capsys.readouterr().err
