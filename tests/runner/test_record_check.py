"""Edits that no fingerprint shows are found by running the code against the saved requests."""

import os
import random
import re
import runpy
import sys
import textwrap
import threading

import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.runner.check import checker
from tests.rigs.endpoint import reply
from tests.rigs.evals import records

# A framework in small. It is installed, so the settings inside its objects cannot be seen.
FRAMEWORK = """
import json, urllib.request
__version__ = "1.0"

class Chain:
    def __init__(self, url, system, parse=str, **settings):
        self._parts = {"url": url, "system": system, "settings": settings, "parse": [[parse]]}

    def invoke(self, question):
        parts = self._parts
        turns = [{"role": "system", "content": parts["system"]}]
        body = {"messages": [*turns, {"role": "user", "content": question}], **parts["settings"]}
        data = json.dumps(body).encode()
        with urllib.request.urlopen(parts["url"] + "/chat/completions", data) as response:
            return parts["parse"][0][0](json.load(response)["choices"][0]["message"]["content"])
"""
PROGRAM = """
import os, random, sys, time, uuid
import evalckpt
from tiny_framework import Chain

def open_prompt():
    with open("prompt.txt") as file:
        return file.read()

MODEL = sys.argv[1] if sys.argv[1:] else os.environ.get("CHAIN", "small")
chain = Chain(URL, "Be careful.\\nSay why.\\n" + open_prompt(), str.strip, model=MODEL, top_p=0.5)
judge = Chain(URL, "Be strict.", model="judge")

def task(example):
    CALLS.append(example)
    return chain.invoke(example)

def grade(example, output):
    return len(judge.invoke(output))

RUN = evalckpt.evaluate("run", ["a", "b", "c", "d"], task, key=str, **KEYWORDS)
"""
WITH_JUDGE = ("key=str,", 'key=str, scorers={"grade": grade},')
COMMENT = ("import evalckpt", "import evalckpt  # A note.")
LONG_DATE = "'%A, %B %d, %Y'"
NEW_PROMPT = ("Be careful", "Be quick")


class Project:
    """A script that is run in this process. Each start says how it differs from `source`."""

    def __init__(self, folder, endpoint, monkeypatch):
        self.folder, self.source, self.calls = folder, PROGRAM, []
        self._endpoint, self._monkeypatch = endpoint, monkeypatch
        (folder / "prompt.txt").write_text("Think.")

    def edit(self, *edits):
        for old, new in edits:
            assert old in self.source
            self.source = self.source.replace(old, new, 1)

    def start(self, *edits, arguments=(), **keywords):
        before = self.source
        self.edit(*edits)
        (self.folder / "main.py").write_text(textwrap.dedent(self.source))
        self.source = before
        self.calls.clear()
        self._endpoint.taken()
        self._monkeypatch.setattr(sys, "argv", ["main.py", *arguments])
        given = {"URL": self._endpoint.url, "CALLS": self.calls, "KEYWORDS": keywords}
        return runpy.run_path(str(self.folder / "main.py"), given, "__main__")["RUN"]

    def refusal(self, *edits, **keywords):
        with pytest.raises(evalckpt.ConfigMismatch) as raised:
            self.start(*edits, **keywords)
        assert self.paid == 0
        return str(raised.value)

    @property
    def paid(self):
        return len(self._endpoint.requests)


@pytest.fixture
def project(tmp_path, endpoint, monkeypatch):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "tiny_framework.py").write_text(FRAMEWORK)
    monkeypatch.syspath_prepend(installed)
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    endpoint.answer = lambda body: reply(f" Reply {len(endpoint.times)} ")
    yield Project(folder, endpoint, monkeypatch)
    sys.modules.pop("tiny_framework", None)


def outputs(run):
    return [result.output for result in run.values()]


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        (('"small"', '"large"'), "model: small -> large"),
        (('"small"', '"small-2026-08-06"'), "model: small -> small-2026-08-06"),
        (("top_p=0.5", "top_p=0.9"), "top_p: 0.5 -> 0.9"),
        (("top_p=0.5", "top_p=0.5, stop=['x']"), "stop[0]: (not set) -> x"),
        (NEW_PROMPT, "system message:\n      - Be careful.\n      + Be quick."),
        (("str.strip", "str.upper"), "output: Reply 1 -> ' REPLY 1 '"),
    ],
)
def test_an_edit_inside_a_librarys_object_is_refused_with_the_difference(project, edit, shown):
    project.start()
    log = records(project.folder / "run")
    assert shown in project.refusal(edit)
    assert records(project.folder / "run") == log


def test_an_argument_a_variable_and_a_file_that_was_read_earlier_are_edits_too(
    project, monkeypatch
):
    project.start()
    assert "model: small -> large" in project.refusal(arguments=["large"])
    monkeypatch.setenv("CHAIN", "huge")
    assert "model: small -> huge" in project.refusal()
    monkeypatch.delenv("CHAIN")
    (project.folder / "prompt.txt").write_text("Guess.")
    assert "+ Guess." in project.refusal()


def test_a_start_with_nothing_edited_never_runs_the_task(project, capsys, monkeypatch):
    project.edit(("RUN = ", 'with open("args.json", "w") as f: f.write(uuid.uuid4().hex)\nRUN = '))
    project.source += 'NAME = "answers.json"\nwith open(NAME, "w") as f: f.write(uuid.uuid4().hex)'
    project.start(limit=2)
    project.start()
    assert project.calls == ["c", "d"]
    moved = project.folder.rename(project.folder.with_name("moved"))
    project.folder = moved
    monkeypatch.chdir(moved)
    for _ in range(2):
        project.start()
        assert project.calls == []
    assert "Checking" not in capsys.readouterr().err


def test_a_harmless_edit_is_checked_once(project, capsys):
    first = outputs(project.start())
    assert outputs(project.start(COMMENT)) == first
    assert (project.calls, project.paid) == (["a", "b", "c"], 0)
    said = capsys.readouterr().err
    assert "Checking the task against the saved requests of 3 examples" in said
    assert "cannot tell" not in said
    for edits in ([COMMENT], []):
        assert len(project.start(*edits).revisions) == 1 and project.calls == []


def test_each_way_to_go_on_works_as_for_any_other_change(project):
    first = outputs(project.start())
    second = project.start(NEW_PROMPT, on_change="update")
    assert project.paid == 4 and set(outputs(second)).isdisjoint(first)
    assert second.changes == ["task: what it sends or returns (changed)"]
    assert outputs(project.start()) == first and project.calls == []
    assert outputs(project.start(NEW_PROMPT, COMMENT)) == outputs(second) and project.paid == 0
    upper = project.start(("str.strip", "str.upper"), on_change="update")
    assert project.paid == 0 and outputs(upper) == [f" {one.upper()} " for one in first]
    assert project.start(("0.5", "0.6"), on_change="keep").earlier_outputs == 4
    assert project.start(("0.5", "0.6"), COMMENT).earlier_outputs == 4
    project.start(("0.5", "0.7"), on_change="restart")
    assert project.paid == 4


def test_a_merge_keeps_revisions_apart_that_only_the_check_has_told_apart(project):
    first = outputs(project.start())
    second = outputs(project.start(NEW_PROMPT, on_change="update"))
    assert main(["merge", "merged", "run"]) == 0
    assert [outputs(one) for one in evalckpt.open_run("merged").revisions] == [first, second]
    assert outputs(project.start(NEW_PROMPT, ('"run"', '"merged"'))) == second


def test_shards_that_meet_the_same_edit_share_one_revision(project):
    project.start()
    for index in range(2):
        edit = ("KEYWORDS)", f"KEYWORDS)  # part {index}")
        run = project.start(NEW_PROMPT, edit, shard=(index, 2), on_change="update")
    assert (len(run.revisions), run.counts.done) == (2, 4)


@pytest.mark.parametrize("also", [[], [("(example)\n    return", "(example[:1])\n    return")]])
def test_an_update_looks_inside_a_step_that_wraps_the_edited_object(project, also):
    project.edit(
        ("chain.invoke(example)", 'evalckpt.step("ask", lambda q: chain.invoke(q), example)')
    )
    project.start()
    project.start(NEW_PROMPT, *also, on_change="update")
    assert project.paid == 4


def test_a_refusal_for_an_edit_that_inspection_finds_shows_the_difference_too(project):
    project.start()
    refusal = project.refusal(("chain.invoke(example)", 'chain.invoke(example + "?")'))
    assert "task: code (changed)" in refusal and "user message: a -> a?" in refusal
    refusal = project.refusal(("chain.invoke(example)", "chain.invoke(example).upper()"))
    assert "an update may cost no call" in refusal


@pytest.mark.parametrize(
    ("inserted", "before", "after"),
    [
        (
            "PER_START",
            f"time.strftime({LONG_DATE}, time.gmtime(1e9))",
            f"time.strftime({LONG_DATE})",
        ),
        ("PER_START", "time.strftime('%x %X', time.gmtime(1e9))", "time.strftime('%x %X')"),
        ("PER_START", "str(uuid.uuid4())", "str(uuid.uuid4())"),
        ("PER_START", "'one, two, three'", "'three, one, two'"),  # The program imports `random`.
        ("str(time.time())", "0", "0"),
        ("str(random.randrange(10**6))", "0", "0"),
        ("' '.join(random.sample('ABCD', 4))", "0", "0"),
        ("' '.join(random.sample('ABCDEFGHIJKLMNOPQRSTUVWXYZ', 3))", "0", "0"),
    ],
)
def test_a_request_that_differs_by_itself_is_no_edit(project, inserted, before, after):
    if inserted == "PER_START":
        project.edit(("+ open_prompt()", "+ VALUE"))
    else:
        project.edit(("invoke(example)", f"invoke(example + ' ' + {inserted})"), ("0.5", "VALUE"))
    first = outputs(project.start(("VALUE", before)))
    assert outputs(project.start(("VALUE", after), COMMENT)) == first and project.paid == 0
    assert "model: small -> large" in project.refusal(("VALUE", after), arguments=["large"])


@pytest.mark.parametrize(
    "measured", ['{"latency": round(time.time() - began, 1)}', "round(time.time() - began, 1)"]
)
def test_an_output_that_holds_a_latency_is_no_edit(project, endpoint, measured):
    endpoint.answer = lambda body: threading.Event().wait(0.1) or reply("yes")
    timed = f"began = time.time()\n    return chain.invoke(example), {measured}"
    project.edit(("return chain.invoke(example)", timed))
    project.start(workers=4)
    assert project.start(COMMENT).counts.done == 4 and project.paid == 0


def test_setting_a_variable_that_only_a_library_reads_is_an_edit(project, monkeypatch):
    project.edit(('os.environ.get("CHAIN", "small")', 'dict(os.environ).get("LLM_MODEL", "small")'))
    project.start()
    monkeypatch.setenv("LLM_MODEL", "large")
    assert "model: small -> large" in project.refusal()


@pytest.mark.parametrize(
    ("before", "after"),
    [("seed=12345678", "seed=87654321"), ("user='At most 10000000'", "user='At most 20000000'")],
)
def test_a_long_number_is_not_always_a_random_id(project, before, after):
    project.start(("top_p=0.5", before))
    assert "a request differs" in project.refusal(("top_p=0.5", after))


CACHED = """
def ask(question):
    key = str(chain._parts["settings"]) + question
    if key not in sys.replies:
        sys.replies[key] = chain.invoke(question)
    return sys.replies[key]

def task"""


def test_a_cache_of_the_users_is_no_edit_and_is_never_given_a_stale_reply(project, monkeypatch):
    monkeypatch.setattr(sys, "replies", {}, raising=False)
    project.edit(("chain.invoke(example)", "ask(example)"), ("\ndef task", CACHED))
    first = outputs(project.start())
    assert outputs(project.start(COMMENT)) == first
    second = outputs(project.start(("0.5", "0.9"), on_change="update"))
    assert project.paid == 4 and set(second).isdisjoint(first)


def test_a_request_that_another_example_had_made_is_no_edit(project, monkeypatch):
    monkeypatch.setattr(sys, "replies", {}, raising=False)
    shared = 'chain.invoke(ask("shared") + example)'
    project.edit(("chain.invoke(example)", shared), ("\ndef task", CACHED))
    project.start(only=["d"])
    first = outputs(project.start())
    sys.replies.clear()
    assert outputs(project.start(COMMENT)) == first and project.paid == 0


def test_a_request_that_was_refused_and_then_shortened_is_no_edit(project, endpoint):
    endpoint.answer = lambda body: (400, {}, {}) if "long" in str(body) else reply("yes")
    tried = (
        'try:\n        return chain.invoke(example + " long")\n    except OSError:\n        return'
    )
    project.edit(("return chain", f"{tried} chain"))
    project.start()
    assert project.start(COMMENT).counts.done == 4 and project.paid == 0


def test_the_check_makes_no_call_of_a_step_and_says_that_it_cannot_tell(project, capsys):
    paid = 'evalckpt.step("search", CALLS.append, time.time())\n    return chain'
    project.edit(("    CALLS.append(example)\n    return chain", f"    {paid}"))
    project.start()
    project.start(COMMENT)
    assert (project.calls, project.paid) == ([], 0)
    said = capsys.readouterr().err
    assert "cannot tell whether the task has changed: the step 'search'" in said
    assert "chain in main.py (Chain)" in said and "pass rerun=True" in said
    project.start(COMMENT)
    assert "cannot tell" not in capsys.readouterr().err


def test_a_check_that_overruns_is_given_up_and_still_sends_nothing(project, monkeypatch, capsys):
    project.edit(("    CALLS.append(example)", "    sys.gate(example)"))
    gate, threads = threading.Event(), []
    monkeypatch.setattr(sys, "gate", lambda _: None, raising=False)
    project.start()
    monkeypatch.setattr(checker, "SECONDS", 0.5)
    sys.gate = lambda _: (threads.append(threading.current_thread()), gate.wait())
    assert project.start(COMMENT).counts.done == 4
    assert "it took too long" in capsys.readouterr().err
    gate.set()
    (thread,) = threads
    thread.join()
    assert project.paid == 0


@pytest.mark.parametrize("keywords", [{"version": 1}, {"record": False}])
def test_a_task_with_a_version_or_with_no_recorded_request_is_never_run(project, capsys, keywords):
    project.start(**keywords)
    project.start(NEW_PROMPT, **keywords)
    assert project.calls == []
    assert ("chain in main.py (Chain)" in capsys.readouterr().err) == ("record" in keywords)


def test_a_dry_run_calls_nothing_and_leaves_the_edit_for_the_next_start(project, capsys):
    project.start()
    project.start(NEW_PROMPT, dry_run=True)
    assert project.calls == [] and "a dry run does not check" in capsys.readouterr().out
    assert "Be quick" in project.refusal(NEW_PROMPT)


def test_an_edited_judge_scores_again_and_the_task_does_not_run(project, capsys):
    project.edit(WITH_JUDGE)
    first = outputs(project.start())
    assert outputs(project.start(("Be strict", "Be kind"))) == first
    assert project.paid == 4 and "Be strict. -> Be kind." in capsys.readouterr().err
    project.start()
    assert (project.paid, project.calls) == (0, [])


def test_a_start_without_the_scorers_does_not_vouch_for_them(project):
    project.start(WITH_JUDGE)
    project.edit(
        ("Be strict", "Be kind"), ("KEYWORDS)", "KEYWORDS, scorers=SCORERS if CALLS else None)")
    )
    project.edit(
        ("RUN = ", 'SCORERS = {"grade": grade}\nCALLS += KEYWORDS.pop("judged", [])\nRUN = ')
    )
    project.start()
    assert project.paid == 0
    project.start(judged=["yes"])
    assert project.paid == 4


@pytest.mark.parametrize(
    "edit",
    [
        ("def task", "async def task"),
        ('["a", "b", "c", "d"]', 'iter(["a", "b", "c", "d"])'),
        ("return chain.invoke(example)", "return chain.invoke(chain.invoke(example))"),
    ],
)
def test_the_check_works_for_async_tasks_streams_and_several_requests(project, edit):
    project.edit(edit)
    first = outputs(project.start())
    assert outputs(project.start(COMMENT)) == first
    assert "Be quick" in project.refusal(NEW_PROMPT)


def test_an_edit_to_an_examples_own_file_is_not_taken_for_one_to_the_task(project):
    for name in "abcd":
        (project.folder / f"{name}.in").write_text(name)
    project.edit(
        ("invoke(example)", 'invoke(__import__("pathlib").Path(example + ".in").read_text())')
    )
    project.start()
    (project.folder / "a.in").write_text("edited")
    project.start(COMMENT)
    assert project.paid == 1


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

def cell(source):
    result = InteractiveShell.instance().run_cell(source, store_history=True)
    return type(result.error_in_exec).__name__

CHAIN = "chain = Chain({!r}, 'Be careful.', model={!r})"
RUN = "run = evalckpt.evaluate('run', ['a', 'b'], task)"
cell("import evalckpt; from tiny_framework import Chain")
cell(CHAIN.format(sys.argv[1], "small"))
cell("def task(word):\\n    print('called')\\n    return chain.invoke(word)")
for source in [RUN, "len(run)", RUN, CHAIN.format(sys.argv[1], "large"), RUN]:
    print("ended with", cell(source))
"""


@pytest.mark.slow
def test_an_edited_cell_of_a_notebook_is_an_edit_and_another_cell_is_not(script, endpoint):
    (installed := script.folder / "site-packages").mkdir()
    (installed / "tiny_framework.py").write_text(FRAMEWORK)
    script.write(f"sys.path.append({str(installed)!r})\n{NOTEBOOK}")
    printed = script.run(endpoint.url, env=os.environ | {"IPYTHONDIR": str(script.folder)}).stdout
    *unedited, edited, _ = re.split(r"ended with \w+", printed)
    assert [part.count("called") for part in unedited] == [2, 0, 0, 0]
    assert "model: small -> large" in edited and len(endpoint.requests) == 2


@pytest.mark.parametrize("seed", range(4))
def test_any_history_of_unseen_edits_ends_like_a_fresh_run(project, endpoint, no_syncs, seed):
    """An update never sends a request that some revision has had answered already."""
    dice, answered, folder = random.Random(seed), set(), "run"
    endpoint.answer = lambda body: reply(" ".join(m["content"][:12] for m in body["messages"]))
    if seed % 2:
        wrapped = 'evalckpt.step("ask", lambda q: chain.invoke(q), example)'
        project.edit(("chain.invoke(example)", wrapped))
    for turn in range(14):
        word, parser = dice.choice(["careful", "concise"]), dice.choice(["strip", "upper"])
        edits = [("careful", word), ("str.strip", f"str.{parser}"), ('"run"', f'"{folder}"')]
        edits += [("import evalckpt", f"import evalckpt  # {dice.randrange(3)}")]
        keywords = dice.choice([{}, {"limit": 2}, {"shard": (0, 2)}, {"workers": 3}])
        on_change = dice.choice(["update", "update", "refuse"])
        try:
            run = project.start(*edits, on_change=on_change, **keywords)
        except evalckpt.ConfigMismatch:
            assert (on_change, project.paid) == ("refuse", 0)
            continue
        for key, result in run.items():
            assert result.output in (None, getattr(str, parser)(f"Be {word}.\n {key}"))
        sent = {str(body["messages"]) for body in endpoint.requests}
        assert on_change != "update" or answered.isdisjoint(sent)
        answered |= sent
        if dice.random() < 0.2:
            assert main(["merge", f"merged-{turn}", folder]) == 0
            folder = f"merged-{turn}"
