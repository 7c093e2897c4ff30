"""`evalckpt view`, as a real process on loopback."""

import errno
import json
import os
import shutil
import signal
import socket
import sys

import pytest

import evalckpt
from evalckpt.analysis.run import view_of
from evalckpt.cli.main import main
from evalckpt.fs import disk
from evalckpt.store.labels import NewLabel
from evalckpt.viewer.changes import Change, RunWatcher
from evalckpt.viewer.site import Site
from tests.rigs.processes import Script, finish, send, wait_until
from tests.rigs.viewer import Viewer


def make(path, examples=range(4), word="answer", **keywords):
    return evalckpt.evaluate(
        path,
        examples,
        lambda n: f"{word} {n}",
        key=lambda n: n,
        scorers={"ok": lambda n, output: n != 0},
        **keywords,
    )


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def shows(viewer, words, run=""):
    wait_until(lambda: words in viewer.ask("heading", run=run), 30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`runs`, which is served, and beside it the run `private`."""
    folder = tmp_path_factory.mktemp("view")
    make(folder / "private", word="secret")
    make(folder / "runs/good", config={"model": "good"})
    return folder


@pytest.fixture(scope="module")
def viewer(folder):
    script = Script(folder)
    yield Viewer(script, "runs")
    script.close()


def test_a_request_needs_the_token_and_this_machines_host_and_origin(viewer):
    for target in ("/", "/api/heading", "/api/page", "/api/picture", "/elsewhere"):
        refused = [viewer.request(target, token=token) for token in ("", "é", viewer.token[:-1])]
        refused += [
            viewer.request(target, headers=headers)
            for headers in (
                {"Host": "example.com"},
                {"Host": f"127.0.0.1.example.com:{viewer.port}"},
                {"Origin": "https://example.com"},
                {"Origin": "null"},
                {"Origin": f"http://127.0.0.1:{viewer.port + 1}"},
            )
        ]
        assert {status for status, _, _ in refused} == {403}
    assert viewer.request("/api/label", "{}", token="")[0] == 403
    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    status, headers, html = viewer.request("/", headers=tunnel)
    assert status == 200 and "connect-src 'self'" in html and viewer.token not in html
    assert (headers["Referrer-Policy"], headers["Cache-Control"]) == ("no-referrer", "no-store")
    assert (headers["X-Content-Type-Options"], headers["X-Frame-Options"]) == ("nosniff", "DENY")


def test_no_name_leads_out_of_the_folder(viewer, folder):
    private = folder / "private"
    for name in (
        "../private",
        "good/../../private",
        r"..\private",
        private,
        private.as_uri(),
        "\0",
    ):
        assert viewer.request("/api/page", run=name)[0] == 404
        assert "has no run named" in viewer.ask("heading", run=name)
    assert viewer.request("/good/evalckpt.json")[0] == 404
    assert viewer.request("/api/picture", run="good", name="../../private/evalckpt.json")[0] == 404


@pytest.mark.posix
def test_no_link_leads_out_of_the_folder(viewer, folder):
    (folder / "runs/linked").symlink_to(folder / "private")
    (log,) = (folder / "private/log").iterdir()
    (folder / "runs/partly/log").mkdir(parents=True)
    (folder / "runs/partly/log" / log.name).symlink_to(log)
    for name in ("linked", "partly"):
        assert "leads out of runs" in viewer.ask("page", run=name)["error"]
        shows(viewer, f"{name} does not open")


def test_a_baseline_outside_the_folder_is_not_read(viewer, folder):
    def against(baseline, word):
        scorers = {"ok": lambda n, output: output == "right"}
        until = baseline and evalckpt.Until(against=folder / baseline)
        path = folder / ("runs/new" if baseline else "old")
        return evalckpt.evaluate(
            path, range(60), lambda n: word, key=int, scorers=scorers, until=until
        )

    against(None, "wrong")
    assert against("old", "right").decision.outcome == "better"
    shutil.rmtree(folder / "old")
    against(None, "right")
    assert evalckpt.open_run(folder / "runs/new").decision is None
    assert "has not checked" in viewer.ask("heading", run="new")


def test_a_folder_shows_new_runs_and_survives_an_unreadable_one(viewer, folder):
    (folder / "runs/newer").mkdir()
    (folder / "runs/newer/evalckpt.json").write_text('{"format": 99, "tool": "evalckpt"}')
    make(folder / "runs/deep/later", config={"model": "later"}, limit=2)
    shows(viewer, "run=deep%2Flater")
    front = viewer.ask("heading")
    assert "run=good" in front and "newer does not open" in front and "2 of 4 done" in front
    assert viewer.ask("describe") is None
    assert viewer.ask("describe", run="deep/later")["scores"][0]["name"] == "ok"


def test_a_run_that_is_removed_or_replaced_is_explained_and_opened_again(viewer, folder):
    make(path := folder / "runs/replaced", word="first")
    assert "first 1" in viewer.request("/api/page", run="replaced")[2]
    shutil.rmtree(path)
    shows(viewer, "there is nothing there", "replaced")
    assert viewer.ask("describe", run="replaced") is None
    for size in (3, 2):
        make(folder / "next", range(size), word="second")
        shutil.rmtree(path, ignore_errors=True)
        (folder / "next").rename(path)
        shows(viewer, f"{size} of {size} done", "replaced")
        assert "first 1" not in viewer.request("/api/page", run="replaced")[2]


def test_the_viewer_writes_labels_and_nothing_else(viewer, folder):
    run = make(path := folder / "runs/labelled", [0, 7, "7"])
    shutil.rmtree(path / "snapshot", ignore_errors=True)
    shutil.rmtree(path / "locks")
    before, version = files(path), viewer.ask("version", run="labelled")
    for action in ("heading", "describe", "page"):
        assert viewer.request(f"/api/{action}", run="labelled", q="answer")[0] == 200
    good = {"key": "7", "score": "ok", "value": False, "output_hash": run[7].output_hash}
    for bad in ({"output_hash": "0"}, {"output_hash": ""}, {"key": "8"}, {"value": "no"}):
        assert viewer.label("labelled", **good | bad)[0] == 400
    assert "1 MiB" in viewer.label("labelled", **good, note="x" * (1 << 20))[1]["error"]
    assert viewer.request("/api/label", json.dumps(good), run="labelled")[0] == 400
    assert files(path) == before and viewer.ask("version", run="labelled") == version

    assert viewer.label("labelled", **good, note="<b>")[0] == 200
    other = {"key": '"7"', "value": True, "output_hash": run["7"].output_hash}
    assert viewer.label("labelled", **good | other)[0] == 200
    run = evalckpt.open_run(path)
    assert [result.labels for result in run.values()] == [{}, {"ok": False}, {"ok": True}]
    assert run[7].label_notes == {"ok": "<b>"}
    assert {n: data for n, data in files(path).items() if not n.startswith("labels")} == before
    assert "1 of 3" in viewer.ask("heading", run="labelled")
    evalckpt.label(path, "ok", {7: None})
    shows(viewer, "2 of 3", "labelled")


def test_a_label_for_a_read_only_run_says_so(path, monkeypatch):
    def refuse(path):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    label = NewLabel("1", 0, False, None, make(path)[1].output_hash)
    monkeypatch.setattr(disk, "create", refuse)
    with pytest.raises(evalckpt.StorageError, match=r"not saved\. If .*run is read-only"):
        Site(path, None).run("").label("ok", label)


@pytest.mark.posix
def test_it_waits_for_a_run_opens_the_users_browser_and_ends_quietly(script):
    make(script.folder / "gsm8k")
    script.write("note(sys.argv[1])", "browser.py")
    browser = os.environ | {"BROWSER": f"{sys.executable} browser.py %s"}
    viewer = Viewer(script, "gsm8", "--port", "0", env=browser)
    shows(viewer, "There is no run at gsm8 yet")
    assert not (script.folder / "gsm8").exists()
    make(script.folder / "gsm8")
    shows(viewer, "gsm8: 4 of 4 done")
    wait_until(lambda: script.calls == [viewer.address])
    with socket.create_connection(("127.0.0.1", viewer.port)) as unfinished:
        unfinished.sendall(b"GET /")
        send(viewer.process, signal.SIGTERM)
        (line,) = finish(viewer.process, 130).stderr.splitlines()
    assert line.endswith("Did you mean gsm8k?")


def test_a_revision_can_be_viewed_until_ctrl_c(script):
    make(script.folder / "run", word="first", config=1)
    make(script.folder / "run", word="second", config=2, on_change="update")
    viewer = Viewer(script, "run@1")
    assert "first 1" in viewer.request("/api/page")[2]
    send(viewer.process, signal.SIGINT)
    assert finish(viewer.process, 130).stderr == "Serving run@1. Press Ctrl-C to stop.\n"


@pytest.mark.posix
def test_a_text_browser_is_not_opened(script):
    (lynx := script.folder / "lynx").write_text("#!/bin/sh\necho lynx >> calls\n")
    lynx.chmod(0o755)
    script.write("from evalckpt.cli import view; view._open_browser('about:blank')")
    script.run(env={"PATH": str(script.folder), "TERM": "xterm", "PYTHONPATH": ":".join(sys.path)})
    assert script.calls == []


def test_what_cannot_be_served_is_refused_with_the_reason(folder, viewer, capsys, monkeypatch):
    def refusal(path, *flags):
        assert main(["view", str(folder / path), "--no-browser", *flags]) == 2
        printed = capsys.readouterr()
        assert not printed.out
        return printed.err

    assert "Give another --port" in refusal("private", "--port", str(viewer.port))
    assert "there is no @5" in refusal("private@5")
    assert "Not a directory" in refusal("private/evalckpt.json")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install uvicorn starlette" in refusal("private")


@pytest.mark.parametrize("bucket", ["memory"], indirect=True)
def test_every_check_of_a_run_in_a_bucket_sees_new_labels(bucket):
    run = make(bucket.url(), storage_options=bucket.options)
    watcher = RunWatcher(view_of(run).storage, watches_inbox=True)
    watcher.check(run.state)
    assert watcher.check(run.state) is Change.NONE
    evalckpt.label(run, "ok", {0: True})
    assert watcher.check(run.state) is Change.GROWN


@pytest.mark.slow
@pytest.mark.posix
def test_a_folder_in_a_bucket_is_followed_and_labelled(script, s3):
    root, options = s3.url(), {"storage_options": s3.options}
    run = make(f"{root}/a", limit=2, **options)
    viewer = Viewer(script, root, "--no-browser", "--storage-options", json.dumps(s3.options))
    shows(viewer, "run=a")
    shows(viewer, "2 of 4 done", "a")
    make(f"{root}/a", **options)
    label = {"key": "0", "score": "ok", "value": True, "output_hash": run[0].output_hash}
    assert viewer.label("a", **label)[0] == 200
    assert "4 of 4 (100" in viewer.ask("heading", run="a")
    assert evalckpt.open_run(f"{root}/a", **options)[0].labels == {"ok": True}
