"""Reading a run's history: its revisions, the edits to its scorers, and what each one cost."""

import json
import shutil
import subprocess
from datetime import datetime, timezone
from pathlib import Path

import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.endpoint import costing, reply
from tests.rigs.evals import outputs
from tests.rigs.needs import ROOT

pytestmark = pytest.mark.usefixtures("no_syncs")

SOURCE = """
    SHIFT = 0
    LIMIT = 5
    def ask(n):
        pay(n)
        return n
    def outer(n): return step("ask", ask, n)
    def task(n): return step("outer", outer, n if n < 6 else n + SHIFT)
    def judge(n, output):
        pay("judge")
        return evalckpt.Score(output > LIMIT, f"above {LIMIT}")
"""


def work(edited, **keywords):
    """A strict rubric, a lax one, and then an edit to the task."""
    edited.write(SOURCE).run(range(8), custom={"note": "strict"}, **keywords)
    edited.set(LIMIT=-1).run(range(8), custom={"note": "lax", "by": "me"}, **keywords)
    return edited.set(SHIFT=10).run(range(8), custom="shifted", **keywords)


def figures(run):
    return [
        (row.revision, row.note, row.means, row.paid, row.paid_calls, row.replayed_calls)
        for row in run.history()
    ]


FIGURES = [
    ("1.1", "strict", {"judge": 0.25}, {"calls": 16}, 8, 0),
    ("1.2", "lax", {"judge": 1}, {"calls": 8}, 0, 0),
    ("2", "shifted", {"judge": 1}, {"calls": 4}, 2, 6),
]


def printed(capsys, command):
    capsys.readouterr()
    assert main(command.split()) == 0
    return capsys.readouterr().out


def test_each_revision_and_each_edit_to_a_scorer_has_its_scores_and_its_cost(edited):
    began = datetime.now(timezone.utc).replace(microsecond=0)
    run = work(edited)
    history = run.history()
    assert figures(run) == figures(evalckpt.open_run("run@1.1")) == FIGURES
    assert [row.changes for row in history] == [
        [],
        ["scorer: judge (changed)"],
        ["task: SHIFT (changed)"],
    ]
    assert [row.rescored for row in history] == [[], ["judge"], []]
    assert all(began <= row.date <= datetime.now(timezone.utc) for row in history)
    assert len(run.revisions) == 2
    Path("run/snapshot").unlink(missing_ok=True)
    assert figures(evalckpt.open_run("run")) == FIGURES


def test_the_history_is_a_data_frame(edited):
    pytest.importorskip("pandas")
    frame = work(edited).history().to_pandas().set_index("revision")
    columns = ["score.judge", "paid.calls", "replayed.calls", "paid_calls", "replayed_calls"]
    assert frame.loc["2", columns].tolist() == [1, 4, 6, 2, 6]


def test_status_and_the_report_list_the_history_with_its_commit(edited, capsys):
    if not shutil.which("git"):
        pytest.skip("needs git")
    who = "-c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    for command in ("init -q", f"{who} commit -q --allow-empty -m a", "rev-parse HEAD"):
        commit = subprocess.check_output(["git", *command.split()], text=True).strip()
    day = f"{work(edited).history()[1].date.astimezone():%Y-%m-%d %H:%M}"
    lines = [" ".join(line.split()) for line in printed(capsys, "status run").splitlines()]
    assert f"run@1.2 {day} {commit[:7]} 8 1.0000* 8 calls - lax scorer: judge (changed)" in lines
    assert lines[-1].startswith("* The scorer has changed")
    row = json.loads(printed(capsys, "status run --json"))["revisions"][2]
    assert (row["path"], row["present"], row["commit"]) == ("run@2", True, commit)
    assert (row["note"], row["paid"], row["replayed_calls"]) == ("shifted", {"calls": 4}, 6)
    printed(capsys, "export run report.html")
    page = Path("report.html").read_text("utf-8")
    assert all(words in page for words in (day, commit[:7], ">strict<", "* The scorer has changed"))


def test_a_note_may_be_any_value(tmp_path, monkeypatch, capsys):
    numpy = pytest.importorskip("numpy")
    monkeypatch.chdir(tmp_path)
    notes = [
        (numpy.arange(3), "[0,1,2]"),
        (numpy.arange(0), "[]"),
        (0, "0"),
        ({1: b"x"}, '{"1":"eA=="}'),
    ]
    for n, (note, shown) in enumerate(notes):
        run = evalckpt.evaluate(f"run{n}", [1], str, custom={"note": note})
        assert run.history()[0].note == shown and shown in printed(capsys, f"status run{n}")
        printed(capsys, f"export run{n} report{n}.html")


def test_an_earlier_rubric_stays_readable_and_keeps_its_number(edited):
    work(edited)
    edited.set(SHIFT=0, LIMIT=5)
    assert edited.pays(range(8)) == []
    strict, lax = (evalckpt.open_run(f"run@1.{n}") for n in (1, 2))
    assert (strict[0].scores, strict[0].explanations) == ({"judge": False}, {"judge": "above 5"})
    assert (lax[0].scores, lax.custom) == ({"judge": True}, {"note": "lax", "by": "me"})
    assert outputs(strict) == outputs(lax) and lax.path == "run@1.2"
    assert evalckpt.open_run("run@1")[0].scores == {"judge": False}
    assert evalckpt.open_run("run@2.1").custom == "shifted"
    assert figures(strict) == FIGURES
    assert [row.present for row in strict.history()] == [True, False, False]
    for name in ("1.0", "1.3"):
        with pytest.raises(evalckpt.NotARun, match="run@1 has had 2 sets of scorers"):
            evalckpt.open_run(f"run@{name}")


def test_a_laxer_rubric_does_not_look_like_a_better_agent(edited, capsys):
    work(edited)
    comparison = evalckpt.compare("run@1.1", "run@1.2")
    assert comparison.scores["judge"].better == [0, 1, 2, 3, 4, 5]
    assert comparison.verdict == (
        "run@1.2 and run@1.1 were scored by different scorers on judge (100.0% against 25.0%), so "
        "neither can be called better."
    )
    out = printed(capsys, "compare run@1.1 run@2")
    assert "neither can be called better" in out and "got better" not in out
    assert "The same scorers have scored run@1.2 and run@2.1." in out
    assert "different scorers" not in printed(capsys, "compare run@1 run@2")


def test_each_side_of_a_comparison_has_its_own_cost(edited, capsys):
    work(edited)
    for b in ("run@2", "run"):
        assert evalckpt.compare("run@1", b).paid == {"a": {"calls": 24}, "b": {"calls": 4}}
    out = printed(capsys, "compare run@1.1 run@2 both.html")
    assert "a paid 16 calls." in out and "b paid 4 calls." in out
    page = Path("both.html").read_text("utf-8")
    a, b = (page.split(f"Cost of {side}<")[1].split("</details>")[0] for side in "ab")
    assert ">8 calls<" in a and ">2 calls<" in b and ">2 calls<" not in a


def test_shards_and_interruptions_add_up_to_the_history_of_one_start(edited):
    edited.write(SOURCE).interrupted(3, range(8), custom={"note": "strict"})
    for values, note in [({}, "strict"), ({"LIMIT": -1}, "lax"), ({"SHIFT": 10}, "shifted")]:
        for shard in (0, 1):
            edited.set(**values).run(range(8), shard=(shard, 2), custom=note)
    assert figures(evalckpt.open_run("run")) == FIGURES


def test_calls_with_no_usage_are_counted_too(edited):
    edited.write(SOURCE).edit("pay(n)", "pass").run(range(8))
    run = edited.set(SHIFT=10).run(range(8))
    assert [(row.paid_calls, row.replayed_calls) for row in run.history()] == [(8, 0), (2, 6)]


PROMPTS = """
    from tests.rigs.endpoint import ask
    URL = ""
    SYSTEM = "You are a tutor.\\nBe brief.\\nUse digits."
    RUBRIC = "Accept only exact answers."
    HEAT = 0
    def task(n):
        chat = evalckpt.Chat("m", base_url=URL, temperature=HEAT)
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"q{n}"}]
        messages += [chat.complete(messages), {"role": "user", "content": "Sure?"}]
        return chat.complete(messages)["content"]
    def judge(n, output):
        ask(URL, f"Grade this.\\n{RUBRIC}\\n{output}")
        return "exact" not in RUBRIC or ("Think" in output and n > 0)
"""


def test_a_comparison_shows_the_edited_lines_and_then_what_flipped(edited, endpoint, capsys):
    endpoint.answer = lambda body: reply(body["messages"][0]["content"])
    edited.write(PROMPTS).set(URL=endpoint.url).run(range(3))
    edited.edit("Be brief", "Think first").set(HEAT=1).run(range(3))
    lines = [line[2:] for line in printed(capsys, "compare run@1 run@2").splitlines()]
    assert lines[-6:] == [
        "The requests of the task differ for 3 of 3 examples:",
        "  temperature: 0 -> 1",
        "  system message:",
        "    - Be brief.",
        "    + Think first.",
        "judge got better on: 1, 2",
    ]
    facts = json.loads(printed(capsys, "compare run@1 run@2 both.html --json"))
    assert facts["requests"] == lines[-6:-1]
    assert "+ Think first." in Path("both.html").read_text("utf-8")
    edited.set(RUBRIC="Accept anything close.").run(range(3))
    assert evalckpt.compare("run@2.1", "run@2.2").requests == [
        "The requests of the scorer 'judge' differ for 3 of 3 examples:",
        "  user message:",
        "    - Accept only exact answers.",
        "    + Accept anything close.",
    ]


def test_other_replies_to_the_same_prompt_are_no_edit(edited, endpoint):
    endpoint.answer = lambda body: reply(f"reply {len(endpoint.requests)}")
    edited.write(PROMPTS).set(URL=endpoint.url).run(range(2))
    edited.run(range(2), config={"try": 2})
    assert evalckpt.compare("run@1", "run@2").requests == []


def test_an_edit_that_differs_by_example_is_shown_for_one(edited, endpoint):
    endpoint.answer = costing(0.25)
    edited.write(PROMPTS).set(URL=endpoint.url).run(range(2))
    run = edited.edit('f"q{n}"', 'f"Question {n}"').run(range(2))
    assert evalckpt.compare("run@1", "run@2").requests[1:] == [
        "  user message: q0 -> Question 0",
        "    (for key 0)",
    ]
    assert [row.paid["usd"] for row in run.history()] == [1.5, 1]
    assert run.history()[1].replayed["usd"] == 0.5


GOLDEN = sorted(
    marker.parent for marker in (ROOT / "tests/golden").glob("format-[12]/**/evalckpt.json")
)


@pytest.mark.parametrize("folder", GOLDEN, ids=lambda path: "/".join(path.parts[-2:]))
def test_the_runs_of_earlier_releases_have_a_history(folder):
    run = evalckpt.open_run(folder)
    history = run.history()
    assert {row.revision.partition(".")[0] for row in history} == {
        str(n + 1) for n in range(len(run.revisions))
    }
    (present,) = [row for row in history if row.present]
    assert present.counts == run.counts
    if all(row.paid is not None for row in history):
        for name, amount in run.usage.items():
            assert sum(row.paid.get(name, 0) for row in history) == pytest.approx(amount)
    for row in history:
        assert evalckpt.open_run(row.path).counts == row.counts
        assert repr(evalckpt.compare(row.path, run))


def test_a_merge_keeps_the_history_and_a_later_start_adds_to_it(edited, capsys):
    dates = [row.date for row in work(edited).history()]
    for command in ("merge once run", "merge twice once run"):
        printed(capsys, command)
        merged = evalckpt.open_run(command.split()[1])
        assert figures(merged) == FIGURES
        assert [row.date for row in merged.history()] == dates
    assert evalckpt.open_run("twice@1.1")[0].explanations == {"judge": "above 5"}
    assert evalckpt.compare("twice@1", "twice@2").paid == {"a": {"calls": 24}, "b": {"calls": 4}}
    edited.url = "twice"
    added = ("2.2", "shifted", {"judge": 0.25}, {"calls": 8}, 0, 0)
    assert figures(edited.set(LIMIT=6).run(range(8)))[2:] == [("2.1", *FIGURES[2][1:]), added]


def test_shards_in_folders_of_their_own_merge_into_one_history(edited, capsys):
    for shard in (0, 1):
        edited.url = f"part{shard}"
        work(edited, shard=(shard, 2))
    printed(capsys, "merge whole part0 part1")
    assert figures(evalckpt.open_run("whole")) == FIGURES


def test_calls_from_another_run_count_as_replayed(edited, endpoint):
    endpoint.answer = costing(0.25)
    edited.write(PROMPTS).set(URL=endpoint.url).run(range(1))
    edited.url = "full"
    (row,) = edited.run(range(3), reuse=["run"]).history()
    assert (row.paid_calls, row.paid["usd"]) == (6, 1.5)
    assert (row.replayed_calls, row.replayed["usd"]) == (3, 0.75)


def test_a_leaderboard_says_where_the_scorers_differ(edited):
    edited.write(SOURCE)
    for model, task, limit in [("a", "x", 5), ("b", "x", -1), ("a", "y", 5), ("b", "y", 5)]:
        edited.url = f"suite/{model}-{task}"
        edited.set(LIMIT=limit).run(range(2), config={"model": model, "task": task})
    table = evalckpt.find_runs("suite").table()
    assert "The runs of x were scored by different scorers." in repr(table)


def test_a_rubric_in_a_file_is_part_of_the_history(edited):
    edited.write(SOURCE).edit("output > LIMIT", "output > int(pathlib.Path('rubric').read_text())")
    edited.edit("SHIFT = 0", "import pathlib\nSHIFT = 0")
    for limit in ("5", "-1"):
        Path("rubric").write_text(limit)
        run = edited.run(range(8))
    assert [(row.means, row.rescored) for row in run.history()] == [
        ({"judge": 0.25}, []),
        ({"judge": 1}, ["judge"]),
    ]
    assert "different scorers" in evalckpt.compare("run@1.1", "run@1.2").verdict
