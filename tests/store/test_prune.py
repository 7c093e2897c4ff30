import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import evalckpt
from evalckpt import Chat, Output, RunStopped
from evalckpt.cli.main import main
from evalckpt.fs import open_storage
from evalckpt.records.schema import StepRecord
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.write.inbox import Inbox, PendingStep
from tests.golden import make
from tests.rigs.evals import Eval, counts, outputs, records, rows, snapshot, uninspected
from tests.rigs.needs import ROOT
from tests.rigs.readings import check_snapshot
from tests.rigs.s3 import Memory

pytestmark = pytest.mark.usefixtures("no_syncs")

GOLDEN = ROOT / "tests/golden"
NAMES = ["ann", "zelda", "bob"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def prune(*arguments):
    return main(["prune", *map(str, arguments)])


def all_bytes(folder):
    """The names and bytes of all files, and every blob unpacked, in lower case."""
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    found = [str(file).encode() + file.read_bytes() for file in files]
    for marker in Path(folder).rglob("evalckpt.json"):
        blobs, rules = records(marker.parent, "blob"), rules_of(marker.parent)
        packs = sum(pack.stat().st_size for pack in marker.parent.glob("blobs/*"))
        assert packs == sum(blob["size"] for blob in blobs)
        found += [rules.read_blob(blob["name"]) for blob in blobs]
    return b"".join(found).lower()


def rules_of(path):
    return RunReader(open_storage(path)).view().rules


PAID = []


def ask(text):
    PAID.append(text)
    return Output(text.upper(), usage={"usd": 1})


def judge(output):
    PAID.append("judge")
    return Output(len(output), usage={"usd": 1})


def work(path, version, names=NAMES, rubric=0, **keywords):
    """Run an eval whose task and scorer each make a step. Return the calls that were paid."""
    PAID.clear()

    def task(example):
        return evalckpt.step("ask", ask, example["text"]) + "!" * (version > 2)

    def score(example, output):
        return evalckpt.step("judge", judge, output) + rubric

    keywords = {"on_change": "update", "custom": {"note": f"try {version}"}} | keywords
    examples = [{"id": name, "text": f"about {name}"} for name in names]
    scorers = {"s": score}
    evalckpt.evaluate(path, examples, task, key="id", scorers=scorers, progress=False, **keywords)
    return [text for text in ["about ann", "about zelda", "about bob", "judge"] if text in PAID]


def history(path):
    return [
        replace(row, path="", changes=[], rescored=[]) for row in evalckpt.open_run(path).history()
    ]


def test_the_last_revisions_keep_their_numbers_and_their_history(capsys):
    for version in (1, 2, 3):
        work("run", version)
    work("run", 3, NAMES[:2], rubric=1)
    before = snapshot(Path("run"))
    assert prune("run", "out", "--keep", 2) == 0 and snapshot(Path("run")) == before
    assert "out: 2 of 3 revisions (@2, @3)\nThe copy is " in capsys.readouterr().out
    assert [row.revision for row in history("out")] == ["2", "3.1", "3.2"]
    assert history("out") == history("run")[1:] and b"try 1" not in all_bytes("out")
    assert main(["status", "out@1"]) == 2 and "was pruned" in capsys.readouterr().err
    check_snapshot("out")
    assert work("out", 3, rubric=1) == [] and work("out", 4) == []
    assert prune("out", "again", "--keep", 1) == 0 and main(["merge", "merged", "again"]) == 0
    assert history("merged") == history("out")[-1:] and history("merged")[0].revision == "4"
    assert evalckpt.open_run("merged").usage == evalckpt.open_run("run").usage


def test_a_merge_keeps_the_history_even_with_a_pruned_copy():
    for version, rubric in [(1, 0), (1, 1), (2, 1), (3, 1)]:
        work("run", version, rubric=rubric)
    assert prune("run", "pruned", "--keep", 1) == 0
    for out, parts in [("a", ["run"]), ("b", ["run", "pruned"]), ("c", ["a", "b"])]:
        assert main(["merge", out, *parts]) == 0
        assert history(out) == history("run")


def test_it_says_how_much_smaller_the_copy_is(capsys):
    for version in range(3):
        Eval("run")(rows(50), config=version, on_change="restart")
    assert prune("run", "out", "--keep", 1, "--json") == 0
    told = json.loads(capsys.readouterr().out)
    assert told["bytes_after"] == sum(
        f.stat().st_size for f in Path("out").rglob("*") if f.is_file()
    )
    assert told["bytes_after"] < told["bytes_before"] / 2


def test_the_revision_that_was_returned_to_is_the_last():
    for version in (1, 2, 1):
        work("run", version)
    assert prune("run", "out", "--keep", 1) == 0 and work("out", 1) == []
    work("out", 2)
    assert [row.revision for row in history("out")] == ["1", "3"]


def test_the_budget_still_counts_what_was_left_out():
    for version in (1, 2):
        work("run", version, on_change="restart")
    assert prune("run", "out", "--keep", 1, "--forget", "zelda") == 0
    assert evalckpt.open_run("out").usage == evalckpt.open_run("run").usage == {"usd": 12}
    with pytest.raises(RunStopped):
        work("out", 2, budget={"usd": 12})
    assert PAID == []


def test_outputs_that_were_kept_from_a_dropped_revision_survive():
    work("run", 1, NAMES[:1])
    work("run", 2, NAMES[:2], on_change="keep")
    work("run", 3, on_change="keep")
    assert prune("run", "out", "--keep", 1) == 0
    run, out = evalckpt.open_run("run"), evalckpt.open_run("out")
    assert list(out.results()) == list(run.results()) and out.earlier_outputs == 2
    assert [(r.steps, r.score_steps) for r in out.values()] == [
        (r.steps, r.score_steps) for r in run.values()
    ]
    assert len(out.revisions) == 1 and work("out", 3, on_change="refuse") == []


def test_an_unfinished_update_still_replays_the_dropped_revision():
    work("run", 1)
    work("run", 2, limit=1)
    assert prune("run", "out", "--keep", 1) == 0
    assert [record["key"] for record in records(Path("out"), "output")].count("ann") == 1
    assert prune("out", "again", "--keep", 1) == 0
    assert work("again", 2, on_change="refuse") == []
    assert evalckpt.open_run("again").state == "complete"


def test_an_unfinished_update_still_replays_examples_whose_keys_have_changed(endpoint):
    def run(path, column, **keywords):
        chat = Chat("m", base_url=endpoint.url)
        examples = [{"name": name, "column": column} for name in NAMES]
        task = (lambda e: [chat.complete(e["name"])]) if column else lambda e: chat(e["name"])
        return evalckpt.evaluate(path, examples, task, on_change="update", **keywords)

    run("run", 0)
    run("run", 1, limit=1)
    assert prune("run", "out", "--keep", 1) == 0 and main(["merge", "merged", "out"]) == 0
    assert len(evalckpt.open_run("run").revisions) == 2
    for path in ("run", "out", "merged"):
        assert counts(run(path, 1)) == (3, 3, 0, 0) and len(endpoint.requests) == 3


def test_imported_outputs_that_were_not_taken_over_yet_survive():
    shutil.copytree(GOLDEN / "format-2/imported", "run")
    examples, calls = [{"id": n, "question": "q" * n} for n in range(1, 4)], []
    task = uninspected(calls.append)
    evalckpt.evaluate("run", examples, task, key="id", version=1, limit=1)
    assert prune("run", "out", "--keep", 1) == 0
    assert evalckpt.evaluate("out", examples, task, key="id", version=1).counts.done == 3
    assert calls == []


def read_notes(example):
    shared = evalckpt.step("shared", str.upper, "the same for all " * 2000)
    notes = Path(example["file"]).read_text()
    Path(f"{example['id']}.log").write_text("done")
    if evalckpt.current().repeat:
        raise ValueError(example["id"])
    return [shared, evalckpt.step("own", str.upper, notes)]


@pytest.mark.parametrize("is_removed", [False, True])
def test_nothing_of_a_forgotten_example_is_left(is_removed):
    examples = [{"id": n, "file": f"{n}.txt", "town": f"{n}ton"} for n in NAMES]
    for name in NAMES:
        Path(f"{name}.txt").write_text(f"{name} " * 9000)

    def run(path, examples, **keywords):
        keywords |= {"metrics": {"n": len}, "scorers": {"s": lambda example, output: 1}}
        return evalckpt.evaluate(path, examples, read_notes, key="id", repeats=2, **keywords)

    run("run", examples, config=1)
    run("run", examples, config=1, rerun=True, only=["zelda", "bob"])
    run("run", examples, config=2, on_change="update")
    run("run", examples, config=2, rescore=True)
    others = examples[::2]
    run("run", others if is_removed else examples, config=3, on_change="restart", limit=1)
    assert b"zelda zelda" in all_bytes("run")
    assert prune("run", "out", "--forget", "zelda") == 0
    assert b"zelda" not in all_bytes("out") and main(["verify", "out"]) == 0
    for before, after in zip(
        *(evalckpt.open_run(p).revisions for p in ("run", "out")), strict=True
    ):
        assert list(after.results()) == [r for r in before.results() if r.key != "zelda"]
    Path("bob.txt").write_text("edited")
    assert run("out", others, config=2)["bob"].output[1] == "EDITED"
    assert b"zelda" not in all_bytes("out")


def test_an_unfinished_rerun_and_the_inbox_lose_only_the_forgotten_example(attempt):
    examples = [{"id": name, "question": name, "answer": ""} for name in NAMES]
    attempt(examples)
    attempt.interrupted(examples, "zelda", rerun=True)
    identity = rules_of(attempt.path).header.identity
    for name in NAMES:
        step = PendingStep(StepRecord(identity, name, "hash", "call-1", id=name))
        Inbox(open_storage(attempt.path)).put(f"{len(name)}{name[0]}-0", step)
    assert prune(attempt.path, "out", "--forget", "zelda") == 0
    assert b"zelda" not in all_bytes("out") and len(list(Path("out/inbox").iterdir())) == 2
    out = Eval("out")
    out(examples[::2], rerun=True)
    assert out.calls == ["bob"]


@pytest.mark.parametrize("forgotten", [["zelda"], ["ann", "zelda"]])
def test_an_open_batch_is_collected_without_the_forgotten_replies(
    provider, short_pauses, forgotten
):
    chat = Chat("m", base_url=provider.url, batch=True, price={"input": 1e5, "output": 7.5e5})
    evalckpt.evaluate("run", NAMES, chat, key=str, wait=False)
    assert prune("run", "out", "--forget", *forgotten) == 0
    others = [name for name in NAMES if name not in forgotten]
    run = evalckpt.evaluate("out", others, chat, key=str)
    assert outputs(run) == {name: name.upper() for name in others} and run.usage["usd"] == 3
    assert provider.submitted() == dict.fromkeys(NAMES, 1) and b"zelda" not in all_bytes("out")


def write_data(names):
    Path("data.jsonl").write_text("".join(json.dumps({"id": n, "q": n}) + "\n" for n in names))


def test_a_suite_is_pruned_and_resumes_at_no_cost(endpoint):
    write_data(NAMES)
    settings = f'data = "data.jsonl"\nkey = "id"\nmodel = ["a", "b"]\nbase_url = "{endpoint.url}"'
    Path("suite.toml").write_text(settings)
    for prompt in ("{q}", "Say {q}"):
        flags = ["--prompt", prompt, "--on-change", "update", "--only", "zelda", "ann"]
        assert main(["run", "suite", "suite.toml", *flags]) == 0
    Path("suite/results.csv").write_text("zelda")
    assert prune("suite", "out", "--keep", 1, "--forget", "zelda") == 0
    assert b"zelda" not in all_bytes("out") and len(endpoint.taken()) == 8
    write_data(["ann", "bob"])
    assert main(["resume", "out"]) == 0 and endpoint.taken() == []
    assert [counts(run) for run in evalckpt.find_runs("out")] == [(2, 1, 0, 1)] * 2


def test_forgetting_all_that_a_command_had_selected_starts_no_other_example(endpoint, capsys):
    write_data(NAMES)
    flags = f"--data data.jsonl --key id --model m --prompt {{q}} --base-url {endpoint.url}"
    assert main(["run", "run", *flags.split(), "--only", "zelda"]) == 0 and endpoint.taken()
    assert prune("run", "out", "--forget", "zelda") == 0 and b"zelda" not in all_bytes("out")
    assert "--only no longer lists them. A resume with --all runs" in capsys.readouterr().out
    assert main(["resume", "out"]) == 0 and endpoint.taken() == []
    assert main(["resume", "out", "--all"]) == 0 and len(endpoint.taken()) == 3


@pytest.mark.parametrize("keep", [[], ["--keep", 1]])
def test_the_earlier_keys_of_a_forgotten_example_are_forgotten_too(endpoint, capsys, keep):
    chat = Chat("m", base_url=endpoint.url)

    def task(example):
        return [chat("the same for all"), chat(example["name"])]

    for column in range(3):
        examples = [{"name": name, "column": column} for name in NAMES]
        keys = list(evalckpt.evaluate("run", examples, task, on_change="update"))
    assert prune("run", "out", *keep, "--forget", keys[1]) == 0
    assert b"zelda" not in all_bytes("out") and "still has" not in capsys.readouterr().err
    assert endpoint.taken()
    for column in (2, 0):
        examples = [{"name": name, "column": column} for name in NAMES[::2]]
        assert evalckpt.evaluate("out", examples, task, on_change="update").counts.done == 2
    assert endpoint.taken() == []


def test_earlier_keys_that_match_no_example_are_warned_of(capsys):
    (old,), (new,) = (list(evalckpt.evaluate("run", [["zelda", n]], str)) for n in (0, 1))
    assert prune("run", "out", "--forget", new) == 0
    assert f"edited or removed: {old}." in capsys.readouterr().err
    assert prune("run", "both", "--forget", new, old) == 0
    assert b"zelda" not in all_bytes("both") and "still has" not in capsys.readouterr().err


def test_a_watched_file_of_a_forgotten_example_is_warned_of(capsys):
    files = [f"{name}.txt" for name in NAMES]
    for file in files:
        Path(file).write_text("notes")
    work("run", 1, watch=files)
    assert prune("run", "out", "--forget", "zelda") == 0
    warning = capsys.readouterr().err.partition("still has the name of")[2]
    assert "zelda.txt" in warning and "ann.txt" not in warning
    assert work("out", 1, NAMES[::2], watch=files, on_change="refuse") == []


def test_an_example_that_only_a_dropped_revision_had_is_paid_for_again():
    work("run", 1)
    work("run", 2, NAMES[:2])
    assert prune("run", "out", "--keep", 1) == 0
    assert work("out", 2, NAMES[:2]) == [] and work("out", 2) == ["about bob", "judge"]


def test_runs_in_a_bucket_are_pruned():
    root, out, flags = Memory().url(), Memory().url(), ["--forget", 2]
    Eval(f"{root}/a/one")(rows(3))
    Eval(f"{root}/two")(rows(2))
    assert prune(root, out, *flags) == 0 and prune(root, out, *flags) == 2
    for name in ("a/one", "two"):
        assert list(evalckpt.open_run(f"{out}/{name}")) == [0, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_of_each_release_is_pruned_and_resumed(version):
    golden = GOLDEN / f"format-{version}/every-record"
    assert prune(golden, "out", "--keep", 1) == 0
    assert make.contents(Path("out")) == make.contents(golden)
    module = make.load_task()
    make.evaluate(Path("out"), module, make.examples("B"))
    assert module.CALLS == ["fails", "fails", "interrupted", "interrupted"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "run"), [("project", "format-1/project-runs"), ("limits", "format-2/limits-run")]
)
def test_a_project_of_each_release_resumes_its_pruned_runs_at_no_cost(script, project, run):
    shutil.copytree(GOLDEN / project, script.folder, dirs_exist_ok=True)
    assert prune(GOLDEN / run, script.folder / "run", "--keep", 1) == 0
    script.run(*["refuse"] * (project == "limits"))
    assert script.calls == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run out --forget 0 zeld", "has no key 'zeld'"),
        ("run out --keep 0", "at least 1"),
        ("run@1 out", "Leave out @1"),
        ("run run/inside", "is inside"),
        ("run empty", "exists already"),
        ("run file", "exists already"),
        ("empty out", "is not a run"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written(tmp_path, capsys, arguments, message):
    Eval("run")(rows(2))
    Path("empty").mkdir()
    Path("file").write_text("mine")
    before = snapshot(tmp_path)
    assert prune(*arguments.split()) == 2 and message in capsys.readouterr().err
    assert snapshot(tmp_path) == before and not Path("out").exists()
