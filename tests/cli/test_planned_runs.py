"""`status` counts the runs of a suite that have not begun."""

import json
import sys

import pyglove as pg
import pytest

import evalckpt
from evalckpt.cli.main import main


@pytest.mark.slow
def test_a_suite_of_nine_that_is_killed_in_its_fifth_run_has_four_not_begun(script, capsys):
    task = """
        def solve(example):
            note(example["n"])
            while evalckpt.find_runs("runs")[4:] and os.path.exists("wait"):
                time.sleep(0.01)
    """
    script.write(task, "tasks.py")
    (script.folder / "wait").touch()
    (script.folder / "data.jsonl").write_text('{"n": 1}\n')
    models = "".join(f'[models.m{n}]\ntask = "tasks.py:solve"\n' for n in range(9))
    (script.folder / "s.toml").write_text(f'data = "data.jsonl"\n{models}')
    script.kill_at(script.spawn(sys.executable, "-m", "evalckpt", "run", "runs/a", "s.toml"), 5)
    for folder in ("runs", "runs/a"):
        assert main(["status", str(script.folder / folder)]) == 0
        title, *lines = capsys.readouterr().out.splitlines()
        assert title.endswith(": 9 runs, of which 4 have not begun")
        assert ["not begun" in line for line in lines[1:10]] == [False] * 5 + [True] * 4
    main(["status", str(script.folder / "runs"), "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert len(facts["runs"]) == 5 and facts["not_begun"][0].endswith("model=m5,task=data")


def sweep(root, models, stop_at=None, **keywords):
    def make_task(config):
        if config["model"] == stop_at:
            raise KeyboardInterrupt
        return str

    scorers = {"right": lambda example, output: True}
    config = {"model": pg.oneof(list(models))}
    return evalckpt.sweep(root, [1], make_task, config=config, scorers=scorers, **keywords)


@pytest.mark.parametrize("later", ["abc", "a"])
def test_a_sweeps_list_lasts_until_every_run_that_it_still_has_has_begun(path, later):
    with pytest.raises(KeyboardInterrupt):
        sweep(path, "abc", stop_at="b")
    sweep(path, "abcd", dry_run=True)
    runs = evalckpt.find_runs(path)
    assert [name[-7:] for name in runs.not_begun] == ["model=b", "model=c"]
    assert "3 runs, of which 2 have not begun" in repr(runs.table())
    sweep(path, later)
    assert sorted(one.name for one in path.iterdir()) == [f"model={name}" for name in later]


def test_a_suite_with_no_run_yet_has_a_status_unless_its_list_is_damaged(path, capsys):
    with pytest.raises(KeyboardInterrupt):
        sweep(path, "ab", stop_at="a")
    assert main(["status", str(path)]) == 0
    assert "2 runs, of which 2 have not begun" in capsys.readouterr().out
    (path / "evalckpt-planned.json").write_text('{"runs": [')
    assert main(["status", str(path)]) == 2 and len(sweep(path, "ab")) == 2
