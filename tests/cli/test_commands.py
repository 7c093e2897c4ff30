import json
from pathlib import Path

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.evals import rows, snapshot


@pytest.mark.slow
def test_the_demo_loses_nothing_to_a_kill_and_pays_nothing_for_a_mended_parser(script):
    measured = json.loads(script.evalckpt("demo", "kept", "--json").stdout)
    assert measured["lost"] == 0 and "stand-in" in measured["model"]
    assert measured["restored"] >= 100 and measured["run_again"] <= 9
    assert sum(measured[n] for n in ("restored", "replayed", "run_again", "run_first_time")) == 300
    assert measured["prompt_noticed"] and measured["calls_for_edits"] == 0
    assert measured["correct_after"] > measured["correct_before"] + 50
    assert f"{measured['correct_after']} of 300" in Path(measured["report"]).read_text("utf-8")
    assert len(evalckpt.open_run(script.folder / "kept").recovery.torn) == 1
    assert "in use" in script.evalckpt("demo", "kept", status=2).stderr


def test_status_shows_counts_and_scores_and_exits_1_on_failures(attempt, capsys):
    attempt.faults = {"é1?": ValueError("\x1b]0;title\x07")}
    attempt(rows(4), progress=False)
    before = snapshot(attempt.path)
    assert main(["status", str(attempt.path)]) == 1
    printed = capsys.readouterr().out
    assert "3 of 4 done, 1 failed" in printed and "\\x1b]0;title\\x07" in printed
    assert main(["status", str(attempt.path), "--json"]) == 1
    facts = json.loads(capsys.readouterr().out)
    assert facts["counts"] == {"total": 4, "done": 3, "failed": 1, "pending": 0}
    assert (facts["scores"]["correct"]["mean"], facts["state"]) == (1, "complete")
    assert snapshot(attempt.path) == before
    attempt.faults = {}
    attempt(rows(4))
    assert main(["status", str(attempt.path)]) == 0


def test_verify_lists_each_damaged_record_with_file_offset_and_reason(path, capsys):
    evalckpt.evaluate(path, ["a", "b", "c" * 20_000], str.upper)
    (log,) = path.glob("log/*")
    data = log.read_bytes()
    log.write_bytes(data[:-5])
    assert main(["verify", str(path)]) == 0
    assert "1 torn" in capsys.readouterr().out
    log.write_bytes(data.replace(b'"A"', b'"Z"'))
    for blob in path.glob("blobs/*"):
        blob.unlink()
    (path / "evalckpt.json").unlink()
    assert main(["verify", str(path), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    offset = data.rindex(b"\n", 0, data.index(b'"A"')) + 1
    first, *others = found["damaged"]
    assert first == {"file": f"log/{log.name}", "offset": offset, "reason": "checksum mismatch"}
    assert [d["file"].split("/")[0] for d in others] == ["blobs", "blobs", "evalckpt.json"]
    assert found["restored"] == 1


def test_export_writes_a_row_for_each_example(attempt, tmp_path):
    attempt(rows(2))
    out = tmp_path / "new/out.jsonl"
    assert main(["export", str(attempt.path), str(out), "--columns", "key, output,score"]) == 0
    assert list(map(json.loads, out.read_bytes().splitlines())) == [
        {"key": n, "output": f"É{n}?", "score.correct": True} for n in range(2)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "nowhere"], "nothing there"),
        (["verify", "run/evalckpt.json"], "Not a directory"),
        pytest.param(["verify", "run/evalckpt.json/x"], "Not a directory", marks=pytest.mark.posix),
        pytest.param(["status", "x" * 300], "File name too long", marks=pytest.mark.posix),
        (["export", "run", "out.xlsx"], ".jsonl, .csv"),
        (["export", "run", "run/log/out.jsonl"], "own records"),
        (["export", "run", "out.csv", "--columns", "kye"], "no column 'kye'"),
        (["status", "nope://a/b"], "Cannot open"),
    ],
)
def test_bad_input_is_refused_in_plain_words(attempt, monkeypatch, capsys, arguments, message):
    attempt(rows(1))
    monkeypatch.chdir(attempt.path.parent)
    before = snapshot(attempt.path.parent)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert snapshot(attempt.path.parent) == before


def test_importing_and_a_plain_run_load_nothing_heavy(script):
    script.write("""
        heavy = {"pandas", "numpy", "pyglove", "pydantic", "fsspec", "asyncio"}
        assert not heavy & set(sys.modules)
        from evalckpt.cli.main import main
        evalckpt.evaluate("run", [1], str)
        main(["status", "run"])
        assert not heavy & set(sys.modules)
    """)
    assert "1 of 1 done" in script.run().stdout


def test_a_missing_extra_gets_its_install_command(script):
    script.write("""
        sys.modules["pandas"] = None
        evalckpt.evaluate("run", [1], str).to_pandas()
    """)
    assert "pip install pandas" in script.run(status=1).stderr
