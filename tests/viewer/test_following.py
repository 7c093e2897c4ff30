"""What the viewer notices of changes, where it reads, and where its labels go."""

import shutil

import pytest

import evalckpt
from evalckpt.fs import open_storage
from evalckpt.fs.local import LocalStorage
from evalckpt.store.labels import NewLabel
from evalckpt.store.sampling import sample_rank
from evalckpt.viewer import served_folder
from evalckpt.viewer.changes import Change, RunWatcher
from evalckpt.viewer.confinement import ConfinedStorage
from evalckpt.viewer.queries import figures, follower
from evalckpt.viewer.site import Site
from tests.rigs.processes import wait_until
from tests.viewer.test_queries import evaluate, queries_of, settled

WITHDRAWN = "no longer has a decision"


def make(path, output, **keywords):
    scorers = {"ok": lambda n, output: output}
    return evalckpt.evaluate(
        path, range(40), lambda n: output, key=int, scorers=scorers, **keywords
    )


def test_a_label_goes_to_the_score_that_the_page_shows_and_keeps_its_note(path):
    names = ["is  ok", "long" * 60]
    run = evaluate(path, 1, scorers={name: lambda example, output: True for name in names})
    queries = queries_of(path)
    for score in queries.describe()["scores"]:
        for value, note in ((False, "a \x1b b"), (True, None)):
            queries.label(score["name"], NewLabel("0", 0, value, note, run[0].output_hash))
    result = evalckpt.open_run(path)[0]
    assert result.labels == dict.fromkeys(names, True)
    assert result.label_notes == dict.fromkeys(names, "a \x1b b")


def test_a_review_goes_by_the_label_of_the_first_finished_repeat(path):
    first, second, third = sorted(range(3), key=sample_rank)

    def task(example):
        return 1 // ((example["id"], evalckpt.current().repeat) != (second, 0))

    def reviewed_after(slot):
        evalckpt.label(path, "even", {slot: True})
        return int(settled(queries_of(path), sort="sample", review="even")["opened"]["key"])

    evaluate(path, 3, task, repeats=3, max_errors=9)
    slots = [(first, 1), (first, 0), (second, 2), (second, 1)]
    assert list(map(reviewed_after, slots)) == [first, second, second, third]


@pytest.mark.parametrize("baseline", ["old", "old.csv"])
def test_a_change_of_the_baseline_withdraws_the_decision_on_both_pages(path, baseline):
    make(path / "old", False).export(path / "old.csv")
    run = make(path / "new", True, until=evalckpt.Until(against=path / baseline))
    site = Site(path, None)
    wait_until(lambda: "stderr" in site.heading(""))
    assert "is better than" in site.heading("new") and WITHDRAWN not in site.heading("")
    evalckpt.label(path / "old", "ok", dict.fromkeys(run.sample(1), True))
    evalckpt.open_run(path / "old").export(path / "old.csv")
    wait_until(lambda: all(WITHDRAWN in site.heading(name) for name in ("new", "")))
    assert "is better than" not in site.heading("new")


@pytest.mark.posix
def test_nothing_is_listed_through_a_link_in_a_baseline_or_among_the_locks(path, monkeypatch):
    make(path / "runs/old", False)
    make(path / "runs/new", True, until=evalckpt.Until(against=path / "runs/old"))
    for name in ("old/log", "new/locks"):
        shutil.move(path / "runs" / name, outside := path / name.replace("/", "-"))
        (path / "runs" / name).symlink_to(outside)
    listed, original = [], LocalStorage.list

    def spy(self, folder=""):
        listed.append((path / self.address / folder).resolve())
        return original(self, folder)

    monkeypatch.setattr(LocalStorage, "list", spy)
    root = ConfinedStorage(open_storage(path / "runs"))
    assert root.child("old").lock_folder and not root.child("new").lock_folder
    assert not root.may_follow(f"{path}/old-log@1")
    assert "is better than" in Site(path / "runs", None).heading("new")
    assert all(one.is_relative_to((path / "runs").resolve()) for one in listed)


def test_steps_in_the_inbox_of_a_run_on_another_machine_are_a_change(path):
    watcher = RunWatcher(storage := open_storage(path), watches_inbox=True)
    watcher.check("unknown")
    storage.put("inbox/step", b"step")
    assert [watcher.check("unknown") for _ in range(2)] == [Change.GROWN, Change.NONE]
    storage.remove("inbox/step")
    assert watcher.check("unknown") is Change.GROWN


def test_the_searches_of_two_tabs_both_finish_in_the_background(path, monkeypatch):
    evaluate(path, 30)
    monkeypatch.setattr(follower, "_SCAN_SECONDS", 0)
    queries = queries_of(path)
    with monkeypatch.context() as patch:
        patch.setattr(follower.Follower, "_start_background_work", lambda _: None)
        assert queries.page({"q": "17"})["progress"]
    settled(queries, q="23")
    assert queries.page({"q": "17"})["total"] == 1


def test_a_failure_of_the_background_reader_is_shown_until_it_ends(path, monkeypatch):
    def fail(view):
        raise evalckpt.StorageError("The disk is gone.")

    def shows(words):
        wait_until(lambda: queries.refresh() and words in queries.heading())

    evaluate(path, 4, metrics={"size": len})
    monkeypatch.setattr(figures, "_FEW_ROWS", 0)
    monkeypatch.setattr(figures, "_SECONDS_AFTER_FAILURE", 0)
    with monkeypatch.context() as patch:
        patch.setattr(figures, "Run", fail)
        queries = queries_of(path)
        shows("agreement: The disk is gone.")
    shows("size (metric)")
    assert "Cannot compute" not in queries.heading()


def test_a_folder_shows_a_large_runs_score_before_it_ranks_the_run(path, monkeypatch):
    pages = []
    make(path / "large", True)
    monkeypatch.setattr(served_folder, "_SLOW_RESULTS", 10)
    monkeypatch.setattr(served_folder.ServedFolder, "_show", lambda _, html: pages.append(html))
    served_folder.ServedFolder(open_storage(path), "").heading()
    wait_until(lambda: len(pages) == 3)
    assert all("#run=large" in page for page in pages)
    assert "ok: 40 of 40" in pages[1] and "Reading" in pages[1] and "no rival" in pages[2]
