"""Files that calls read, together with steps, shards, executors, merges and the command."""

import builtins
import functools
import io
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evalckpt
from evalckpt import ConfigMismatch, Scorer
from evalckpt.cli.main import main
from evalckpt.dependencies import file_hashes
from tests.rigs.evals import counts, outputs, snapshot
from tests.rigs.folds import fold

EXAMPLES = [{"id": name, "page": f"pages/{name}.txt"} for name in "abcdef"]


class Project:
    """Its task reads the rules and an example's page. Its judge reads a rubric and a solution."""

    def __init__(self):
        self.calls, self.judged, self.crash_at = [], [], None
        for folder in ("pages", "gold"):
            os.mkdir(folder)
            for example in EXAMPLES:
                Path(folder, f"{example['id']}.txt").write_text("0")
        for name in ("rules.md", "rubric.md"):
            Path(name).write_text("0")

    def ask(self, page):
        self.calls.append(page[6])
        return "".join(Path(name).read_text() for name in ("rules.md", page))

    def task(self, example):
        answer = evalckpt.step("ask", self.ask, example["page"])
        if example["id"] == self.crash_at:
            raise KeyboardInterrupt
        return answer

    def judge(self, example, output):
        self.judged.append(example["id"])
        texts = [Path(name).read_text() for name in ("rubric.md", f"gold/{example['id']}.txt")]
        return int("1" + output + "".join(texts))

    def __call__(self, path="run", examples=EXAMPLES, **keywords):
        self.calls.clear()
        self.judged.clear()
        keywords = {"key": "id", "ignore": "self.crash_at", **keywords}
        return evalckpt.evaluate(path, examples, self.task, scorers={"j": self.judge}, **keywords)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project()


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("workers", [1, 4])
def test_an_examples_own_file_costs_only_its_own_call(project, form, workers, capsys):
    project(workers=workers)
    for name, text, calls, judged in [
        ("pages/b.txt", "1", ["b"], ["b"]),
        ("gold/c.txt", "1", [], ["c"]),
        ("pages/b.txt", "0", [], []),
        ("rubric.md", "1", [], list("abcdef")),
    ]:
        Path(name).write_text(text)
        run = project(examples=form(EXAMPLES), workers=workers)
        assert (project.calls, sorted(project.judged)) == (calls, judged)
        shutil.rmtree("fresh", ignore_errors=True)
        assert list(run.results()) == list(project("fresh").results())
    assert "scores again: rubric.md (changed)" in capsys.readouterr().err


def test_an_output_of_an_edited_file_is_pending_for_readers_and_its_step_is_void(project):
    project.crash_at = "b"
    with pytest.raises(KeyboardInterrupt):
        project()
    for name in "ab":
        Path(f"pages/{name}.txt").write_text("1")
    project.crash_at = "a"
    with pytest.raises(KeyboardInterrupt):
        project()
    assert counts(evalckpt.open_run("run")) == (6, 0, 0, 6)
    project.crash_at = None
    assert (project()["b"].output, project.calls) == ("01", list("bcdef"))


def test_a_cached_file_counts_for_an_example_that_finishes_before_the_one_that_read_it(project):
    load = functools.cache(lambda page: Path(page).read_text())
    examples = [{"id": n, "page": "pages/a.txt"} for n in range(2)]
    has_read, is_saved = threading.Event(), threading.Event()

    def task(example):
        if example["id"] == 0:
            return [load(example["page"]), has_read.set(), is_saved.wait(30)][0]
        return has_read.wait(30) and load(example["page"])

    for text in "01":
        Path("pages/a.txt").write_text(text)
        load.cache_clear()
        run = evalckpt.evaluate(
            "run", examples, task, key="id", workers=2, on_result=lambda _: is_saved.set()
        )
        assert outputs(run) == {0: text, 1: text}


def test_keep_and_restart_go_on_following_the_file(project):
    project()
    for text, choice, calls in [("1", "keep", 0), ("2", "restart", 6), ("3", "keep", 0)]:
        Path("rules.md").write_text(text)
        with pytest.raises(ConfigMismatch, match=r"task: rules.md \(changed\)"):
            project()
        project(on_change=choice)
        assert len(project.calls) == calls
    Path("rules.md").write_text("0")
    assert project()["a"].output == "00" and project.calls == []
    Path("rules.md").unlink()
    with pytest.raises(ConfigMismatch, match=r"rules.md \(gone\)"):
        project()


def test_a_file_that_is_edited_during_the_run_is_not_taken_for_either_version(project):
    with pytest.warns(UserWarning, match="rules.md was edited while"):
        project(on_result=lambda result: Path("rules.md").write_text("1"))
    with pytest.raises(ConfigMismatch, match=r"rules\.md"):
        project()


def test_a_resume_reads_no_file_that_is_unchanged_and_misses_no_edit(project, monkeypatch):
    Path("weights").mkdir()
    Path("weights/part").write_text("0")
    time.sleep(0.05)  # A file that was changed within a tick of the clock is always read again.
    project(watch="weights")
    before, hashed, content_hash = snapshot(Path("run")), [], file_hashes.content_hash
    monkeypatch.setattr(file_hashes, "content_hash", lambda p: hashed.append(p) or content_hash(p))
    project(watch="weights")
    assert hashed == [] and snapshot(Path("run")) == before
    status = os.stat("pages/a.txt")
    Path("pages/a.txt").write_text("1")
    os.utime("pages/a.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    project(watch="weights")
    assert project.calls == ["a"] and {Path(path).name for path in hashed} == {"a.txt"}


def test_shards_and_merges_keep_their_files(project, capsys):
    for index in range(2):
        project(f"part{index}", shard=(index, 2))
    assert main(["merge", "run", "part0", "part1"]) == 0
    Path("pages/a.txt").write_text("1")
    project()
    assert project.calls == project.judged == ["a"]
    Path("rules.md").write_text("1")
    with pytest.raises(ConfigMismatch):
        project()
    project("other")
    assert main(["merge", "mixed", "run", "other"]) == 2
    assert "task: rules.md (changed)" in capsys.readouterr().err
    assert evalckpt.compare("run", "other").config == ["task: rules.md (changed)"]


NAMES = ["rules.md", "rubric.md", "pages/a.txt", "pages/d.txt", "gold/a.txt"]
moves = st.one_of(
    st.tuples(st.sampled_from(NAMES), st.sampled_from("01")),
    st.tuples(st.just("run"), st.sampled_from([None, "a", "d"]), st.sampled_from([None, (0, 2)])),
    st.sampled_from([("merge",), ("rerun",)]),
)


@pytest.mark.slow
@settings(max_examples=40)
@given(history=st.lists(moves, min_size=5, max_size=14))
def test_any_history_of_edited_files_ends_like_a_fresh_run(tmp_path_factory, history):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("history"))
        project = Project()
        project()
        for move, *details in history:
            if move in NAMES:
                Path(move).write_text(*details)
            elif move == "merge":
                assert main(["merge", "merged", "run"]) == 0
                shutil.rmtree("run")
                os.rename("merged", "run")
            else:
                project.crash_at, shard = details or (None, None)
                try:
                    project(on_change="restart", shard=shard, rerun=move == "rerun")
                except KeyboardInterrupt:
                    assert project.crash_at
        project.crash_at = None
        assert list(project(on_change="restart").results()) == list(project("fresh").results())
        assert fold("run") == fold("run", 0)
        project()
        assert project.calls == project.judged == []


def test_watch_works_on_a_scorer_and_on_a_checkpointer(project):
    def evaluate():
        scorer = Scorer(lambda n, output: project.judged.append(n), watch=["gold"], version=1)
        evalckpt.evaluate("run", [1], str, scorers={"s": scorer})

    def loop():
        with evalckpt.PerExampleCheckpointer("loop", watch=[Path("gold")]) as checkpointer:
            checkpointer.save(1, "x")

    for action in (evaluate, evaluate, loop, loop):
        action()
    Path("gold/new.txt").touch()
    evaluate()
    assert project.judged == [1, 1]
    with pytest.raises(ConfigMismatch, match=r"gold \(changed\)"):
        loop()
    with pytest.raises(evalckpt.BadInput, match="no file or folder glod"):
        evalckpt.evaluate("run", [1], str, watch=["glod"])


def test_the_command_watches_ignores_and_remembers_both(script):
    folder = script.folder
    script.write("NOTE = 'a'\ndef solve(e): return note(NOTE)", "tasks.py")
    (folder / "data.csv").write_text("q\n1\n")
    (folder / "weights.bin").write_text("0")
    flags = "--data data.csv --task tasks:solve --watch weights.bin"
    script.evalckpt("run", "run", *flags.split())
    script.write("NOTE = 'bb'\ndef solve(e): return note(NOTE)", "tasks.py")
    assert "name it: --ignore NOTE." in script.evalckpt("resume", "run", status=2).stderr
    script.evalckpt("resume", "run", "--ignore", "NOTE")
    (folder / "weights.bin").write_text("1")
    refusal = script.evalckpt("resume", folder / "run", status=2, cwd="/").stderr
    assert "weights.bin (changed)" in refusal and "NOTE" not in refusal and script.calls == ["a"]


@pytest.mark.slow
@pytest.mark.posix
def test_files_that_a_clusters_workers_read_count(script):
    script.write("""
        from distributed import Client, LocalCluster
        def task(name):
            note(name)
            return [open(file).read() for file in (name + ".txt", "rules.md")]
        if __name__ == "__main__":
            with LocalCluster(
                n_workers=1, processes=True, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            ) as cluster, Client(cluster) as client:
                for edited in ("b.txt", "rules.md", ""):
                    executor = client.get_executor()
                    evalckpt.evaluate("run", list("ab"), task, key=str, executor=executor)
                    open(edited, "w").write("1")
    """)
    for name in ("a.txt", "b.txt", "rules.md"):
        (script.folder / name).write_text("0")
    assert "task: rules.md (changed)" in script.run(status=1).stderr
    assert sorted(script.calls) == list("abb")
    assert outputs(evalckpt.open_run(script.folder / "run"))["b"] == ["1", "0"]


def test_open_is_put_back_however_the_run_ends(project):
    originals = builtins.open, io.open, os.open, os.replace
    project.crash_at = "c"
    with pytest.raises(KeyboardInterrupt):
        project()
    assert (builtins.open, io.open, os.open, os.replace) == originals
