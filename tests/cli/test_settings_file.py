"""`evalckpt resume` reads the settings file again."""

import json
import shutil
import sys

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.endpoint import costing
from tests.rigs.evals import snapshot


@pytest.fixture
def write(tmp_path, endpoint, monkeypatch):
    """Writes the settings file of a project with three examples, whose calls cost $1 each."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (project / "data.jsonl").write_text("".join(f'{{"q": "{q}"}}\n' for q in "abc"))
    endpoint.answer = costing(1)

    def write(more="", **settings):
        usual = {"data": "data.jsonl", "base_url": endpoint.url, "model": "m", "prompt": "{q}"}
        lines = [f"{name} = {json.dumps(value)}\n" for name, value in (usual | settings).items()]
        (project / "s.toml").write_text("".join(lines) + more)

    return write


def command(line):
    return main(line.split())


def asked(endpoint):
    return sorted(f"{r['model']} {r['messages'][-1]['content']}" for r in endpoint.taken())


@pytest.mark.parametrize(
    ("edit", "calls"),
    [({"prompt": "{q}?"}, ["m a?", "m b?", "m c?"]), ({"model": "n"}, ["n a", "n b", "n c"])],
)
def test_an_edited_prompt_or_model_is_refused_and_then_updated(write, endpoint, edit, calls):
    write()
    assert command("run run s.toml") == 0 and len(endpoint.taken()) == 3
    write(**edit)
    assert command("resume run") == 2 and not endpoint.requests
    assert command("resume run --on-change update") == 0 and asked(endpoint) == calls
    assert command("resume run@1") == 0 and not endpoint.requests
    assert evalckpt.open_run("run")[next(iter(evalckpt.open_run("run@1")))].output == "A"


@pytest.mark.parametrize("model", ["m", ["m"]], ids=["run", "suite"])
def test_a_raised_budget_applies_from_any_folder(write, endpoint, tmp_path, monkeypatch, model):
    write("budget = { usd = 1 }", model=model)
    assert command("run run s.toml") == 1 and len(endpoint.taken()) == 1
    write("budget = { usd = 9 }", model=model)
    monkeypatch.chdir(tmp_path)
    assert command("resume project/run") == 0 and len(endpoint.taken()) == 2


@pytest.mark.parametrize("model", ["m", ["m"]], ids=["run", "suite"])
def test_the_flags_of_earlier_starts_win_until_run_is_used_again(write, endpoint, capsys, model):
    write(model=model, limit=3, temperature=1)
    assert command("run run s.toml --limit 1 --temperature 0") == 0
    assert command("resume run") == 0 and len(endpoint.taken()) == 1
    assert "still override it: --limit, --temperature." in capsys.readouterr().err
    assert command("resume run --limit 2") == command("resume run") == 0
    assert [request["temperature"] for request in endpoint.taken()] == [0]
    assert command("run run s.toml --temperature 0") == 0 and asked(endpoint) == ["m c"]


def test_all_overrides_a_limit_in_the_file_for_good(write, endpoint):
    write("[models.m]\nlimit = 1")
    assert command("run run s.toml") == 0 and asked(endpoint) == ["m a"]
    assert command("resume run --all --budget usd=2") == 1 and asked(endpoint) == ["m b"]
    assert command("resume run --budget usd=9") == 0 and asked(endpoint) == ["m c"]


def test_a_suite_gains_a_model_and_one_of_its_runs_sees_its_own_edit(write, endpoint, capsys):
    write("[models.m]", limit=1)
    assert command("run run s.toml") == 0 and asked(endpoint) == ["m a"]
    write("[models.m]\n[models.n]", limit=1)
    assert command("resume run") == 0 and asked(endpoint) == ["n a"]
    write('[models.n]\nprompt = "{q}!"', limit=2)
    assert command("resume run/model=n,task=data --on-change update") == 0
    assert asked(endpoint) == ["n a!", "n b!"]
    assert command("resume run/model=m,task=data") == 0 and not endpoint.requests
    assert "no longer has this run" in capsys.readouterr().err


@pytest.mark.parametrize("model", ["m", ["m"]], ids=["run", "suite"])
@pytest.mark.parametrize(
    ("slip", "message"), [("[", "not valid TOML"), ("worker = 2", "did you mean 'workers'")]
)
def test_a_broken_file_is_refused_and_a_missing_one_is_noted(
    write, endpoint, tmp_path, capsys, model, slip, message
):
    write(model=model, limit=1)
    assert command("run run s.toml") == 0
    before = snapshot(tmp_path / "project/run")
    write(slip, model=model)
    assert command("resume run") == 2 and snapshot(tmp_path / "project/run") == before
    assert message in (printed := capsys.readouterr().err) and "move that file away" in printed
    (tmp_path / "project/s.toml").unlink()
    assert command("resume run --limit 2") == 0 and asked(endpoint) == ["m a", "m b"]
    assert "s.toml is gone" in capsys.readouterr().err
    write(model=model, prompt="{q}?")
    assert command("resume run --on-change update") == 0 and asked(endpoint) == ["m a?", "m b?"]


def test_a_rerun_in_the_file_is_not_paid_for_at_each_resume(write, endpoint):
    write(rerun=True)
    assert command("run run s.toml") == command("resume run") == 0 and len(endpoint.taken()) == 3


@pytest.mark.parametrize("model", ["m", ["m"]])
def test_on_change_in_the_file_does_not_apply_to_a_resume(write, endpoint, model):
    write(model=model, on_change="restart")
    assert command("run run s.toml") == 0 and endpoint.taken()
    write(model=model, on_change="restart", prompt="{q}?")
    assert command("resume run") != 0 and endpoint.taken() == []
    assert command("run run s.toml") == 0 and len(endpoint.taken()) == 3


def test_a_copied_project_reads_its_own_file(write, endpoint, tmp_path, monkeypatch):
    write(limit=1)
    assert command("run run s.toml") == 0
    write(limit=2)
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy"))
    write(limit=3)
    assert command("resume run") == 0 and asked(endpoint) == ["m a", "m b"]


def test_a_suite_that_recorded_no_file_resumes_with_its_recorded_settings(
    write, endpoint, tmp_path
):
    write(model=["m"], limit=1)
    assert command("run run s.toml") == 0
    record = json.loads((file := tmp_path / "project/run/evalckpt-suite.json").read_text())
    file.write_text(json.dumps({name: record[name] for name in ("folder", "settings")}))
    write(model=["m", "n"], prompt="{q}?")
    assert command("resume run --all") == 0 and asked(endpoint) == ["m a", "m b", "m c"]


@pytest.mark.parametrize("model", ["m", ["m"]], ids=["run", "suite"])
def test_a_pruned_copy_has_no_forgotten_key_among_its_flags(write, endpoint, tmp_path, model):
    (data := tmp_path / "project/data.jsonl").write_text('{"q": "ann"}\n{"q": "robert"}\n')
    write(model=model, key="q")
    assert command("run run s.toml --only ann robert") == 0 and len(endpoint.taken()) == 2
    assert command("prune run copy --forget robert") == 0
    assert b"robert" not in b"".join(snapshot(tmp_path / "project/copy").values())
    data.write_text('{"q": "ann"}\n')
    assert command("resume copy") == 0 and not endpoint.requests
