import json
import os
import shutil

import pydantic
import pytest

import evalckpt
import tests.records.test_values  # noqa: F401  (the classes of the stored values)
from evalckpt.records.schema import FORMAT, KINDS
from tests.golden import make
from tests.rigs.evals import records
from tests.rigs.needs import ROOT

GOLDEN = ROOT / "tests/golden"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("name", ["every-record", "every-value", "merged"])
def test_a_run_of_each_format_opens_whole(version, name):
    folder = GOLDEN / f"format-{version}" / name
    expected = folder.with_suffix(".expected").read_text().splitlines()
    found, expected = make.contents(folder), list(map(json.loads, expected))
    if (name, version > 1) == ("every-value", True) and not isinstance(pydantic.HttpUrl, type):
        # Before pydantic 2.10 all URLs have one class, so this one comes back with another hash.
        url = evalckpt.open_run(folder)[found[-2][0]].output
        assert url == pydantic.HttpUrl("https://example.com/a?b=1")
        found[-2][4] = expected[-2][4]
    assert found == expected


def test_the_golden_run_holds_every_kind_of_record():
    names = ("every-record", "project-runs/frame", "agent-run", "imported", "packed", "labelled")
    runs = [GOLDEN / f"format-{FORMAT}/{name}" for name in names]
    assert {record["kind"] for run in runs for record in records(run)} == KINDS


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.slow
def test_a_project_of_each_format_resumes_and_then_notices_edits(script, version):
    folder = script.folder
    shutil.copytree(GOLDEN / "project", folder, dirs_exist_ok=True)
    shutil.copytree(GOLDEN / f"format-{version}/project-runs", folder / "run")
    assert "Warning" not in script.run().stderr and script.calls == []
    assert [run.earlier_outputs for run in evalckpt.find_runs(folder / "run")] == [0, 0]
    assert "scorer" not in script.run().stderr and script.calls == []
    assert version > 1 or records(folder / "run/frame", "run")[-1]["fingerprints"] > 1
    for name, old, named in [
        ("prompts.py", "1 + 1", "SHOTS"),
        ("templates/rules.txt", "a", "rules"),
    ]:
        text = (folder / name).read_text()
        (folder / name).write_text(text.replace(old, "edited", 1))
        assert named in script.run(status=1).stderr
        (folder / name).write_text(text)
    (folder / "main.py").write_text((folder / "main.py").read_text().replace("large", "huge"))
    assert "judge_client.settings" in script.run().stderr and len(script.calls) == 5


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_run_of_each_format_resumes_with_the_same_fingerprints(path, capsys, version):
    shutil.copytree(GOLDEN / f"format-{version}/every-record", path)
    module = make.load_task()
    run = make.evaluate(path, module, make.examples("B"))
    assert module.CALLS == ["fails", "fails", "interrupted", "interrupted"]
    assert "saved outputs to score (judge on 2)" in capsys.readouterr().err
    assert run.counts.done == 10


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
@pytest.mark.slow
def test_an_agent_of_each_format_reads_whole_and_updates_at_no_cost(script, endpoint, version):
    shutil.copytree(GOLDEN / "agent", script.folder, dirs_exist_ok=True)
    shutil.copytree(GOLDEN / f"format-{version}/agent-run", script.folder / "run")
    for suffix, asked in [("!", []), ("?", ["is B, SURELY?? right?"])]:
        script.run(env=os.environ | {"OPENAI_BASE_URL": endpoint.url, "SUFFIX": suffix})
        assert [body["messages"][-1]["content"] for body in endpoint.taken()] == asked
    for run in evalckpt.open_run(script.folder / "run").revisions:
        assert run.summary()["judge"].mean == 2 / 3 and len(run["a"].score_steps["judge"]) == 1
        assert run.usage_by["model"]["m"]["usd"] == pytest.approx(11.5 * 9e-6)
        for key, result in run.items():
            said = [message["content"] for message in result.steps[-1].messages]
            assert said == ["Be brief.", key, key.upper(), f"{key}, surely?"]


@pytest.mark.parametrize("version", range(3, FORMAT + 1))
@pytest.mark.slow
def test_recorded_requests_of_each_format_are_replayed_and_an_outage_is_made_up_for(
    script, endpoint, version
):
    shutil.copytree(GOLDEN / "sdk", script.folder, dirs_exist_ok=True)
    shutil.copytree(GOLDEN / f"format-{version}/sdk-run", script.folder / "run")
    assert evalckpt.open_run(script.folder / "run")["down"].outage.endswith("HTTP 503.")
    for suffix, asked in [("", ["down"]), ("!", [])]:
        script.run(env=os.environ | {"OPENAI_BASE_URL": endpoint.url, "SUFFIX": suffix})
        assert [body["messages"][-1]["content"] for body in endpoint.taken()] == asked
    run = evalckpt.open_run(script.folder / "run")
    assert [result.output for result in run.values()] == ["A!", "B!", "DOWN!"]
    assert (run.outages, run.usage["prompt_tokens"]) == (0, 15)


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
def test_an_imported_run_of_each_format_keeps_its_metrics_and_is_finished_cheaply(path, version):
    shutil.copytree(GOLDEN / f"format-{version}/imported", path)
    run = evalckpt.open_run(path)
    assert (run.counts.done, run.metrics["letters"].value) == (3, 6)
    assert run.metrics["letters"].lower_is_better and run.metrics["letters"].high == 9
    calls = []
    rows = [{"id": n, "question": "q" * n} for n in range(1, 5)]
    run = evalckpt.evaluate(path, rows, lambda row: calls.append(row["id"]), key="id", version=1)
    assert calls == [4] and run.metrics == {}


@pytest.mark.parametrize("version", range(2, FORMAT + 1))
def test_a_run_of_each_format_with_a_pack_and_a_shuffle_resumes_at_no_cost(path, version):
    shutil.copytree(GOLDEN / f"format-{version}/packed", path)
    found = [(key, result.output) for key, result in evalckpt.open_run(path).items()]
    assert found == [(n, f"{n}" * 20_000) for n in make.SHUFFLED]
    run = evalckpt.evaluate(path, make.SHUFFLED, lambda n: 1 / 0, key=int, version=1)
    assert run.counts.done == run.recovery.restored == len(make.SHUFFLED)


@pytest.mark.parametrize("version", range(3, FORMAT + 1))
def test_a_run_of_each_format_keeps_its_votes_and_unsure_verdicts(version):
    run = evalckpt.open_run(GOLDEN / f"format-{version}/voted")
    assert run.fallbacks == run.conflicts == run.no_answers == {"m": 2}
    assert (run.bad_targets, run.summary()["m"].majority.mean) == ({"m": [2]}, 0.5)


@pytest.mark.parametrize("version", range(3, FORMAT + 1))
def test_a_run_of_each_format_keeps_its_verdicts_labels_and_decision(path, version):
    shutil.copytree(GOLDEN / f"format-{version}/labelled", path)
    steps = len(records(path, "step"))
    for run in (evalckpt.open_run(path), make.judge_until_decided(path)):
        (one,) = run.filter(lambda result: result.labels).values()
        assert (one.scores, one.raw_scores) == ({"judge": 3}, {"judge": 4})
        assert one.label_notes == {"judge": "too kind"}
        assert (run.decision.outcome, run.decision.n, run.decision.mean) == ("precise", 1, 3)
    assert len(records(path, "step")) == steps
