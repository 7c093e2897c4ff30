"""Fail each I/O call in turn, fail again during the resume, and check what is left."""

import errno
import itertools
import json
import os
import shutil
from concurrent.futures import Executor, Future
from contextvars import ContextVar
from random import Random
from unittest import mock

import httpx
import pyglove as pg
import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.dependencies.file_hashes import can_be_trusted, signature_of
from evalckpt.errors import NotARun, StorageError
from evalckpt.fs import disk as system_calls
from evalckpt.fs import open_storage
from evalckpt.store.index import label_files
from evalckpt.store.merge.merging import merge
from evalckpt.store.merge.pruning import prune
from evalckpt.store.planned import update_plan
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.write import snapshots
from tests.rigs.disk import ERRORS, FAULTS, POWER_CUTS, Disk
from tests.rigs.endpoint import reply
from tests.rigs.evals import outputs, uninspected
from tests.rigs.processes import wait_until
from tests.rigs.readings import check_snapshot

pytestmark = pytest.mark.usefixtures("empty_project")

KEYS = [0, 1, 2]
JOB = ContextVar("job")


class Job:
    """Each call gives a new output, so one that is paid for twice, or comes back, shows."""

    may_ride_out = False

    def __init__(self, path, disk):
        self.path, self.disk = path, disk
        self.made = {key: [] for key in KEYS}
        self.acknowledged = {}
        self.late_calls = 0

    def call(self, key):
        assert key not in self.acknowledged, "an acknowledged output was paid for again"
        self.late_calls += self.disk.struck
        self.made[key].append(f"{key}:{len(self.made[key])} " * (5000 if key == 1 else 1))
        return self.made[key][-1]

    def prepare(self):
        pass

    def check(self):
        try:
            found = outputs(evalckpt.open_run(self.path))
            if (self.path / "snapshot").exists():
                check_snapshot(self.path)
        except NotARun:
            found = {}
        assert found.items() >= self.acknowledged.items(), "an acknowledged output was lost"
        assert all(output in self.made[key] for key, output in found.items())
        return found


class Evaluate(Job):
    def task(self, key):
        return evalckpt.step("call", self.call, key)

    def run(self, **keywords):
        def acknowledge(result):
            assert result.scores == {"long": len(result.output)}, result.error
            self.acknowledged[result.key] = result.output

        run = evalckpt.evaluate(
            self.path,
            KEYS,
            uninspected(lambda key: self.task(key)),
            scorers={"long": lambda example, output: len(output)},
            key=int,
            version=1,
            progress=False,
            on_result=uninspected(acknowledge),
            **keywords,
        )
        self.acknowledged = outputs(run)


class Swallowing(Evaluate):
    """The task catches every error of its step, and returns something in its place."""

    def task(self, key):
        try:
            return super().task(key)
        except Exception:
            return "no answer"


class Recorded(Evaluate):
    """A plain client, whose errors the task swallows. The server was down for the last example.

    Each start is made offline first.
    """

    def serve(self, request):
        assert not self.is_offline, "an offline start has paid"
        key = int(json.loads(request.content)["messages"][0]["content"])
        return httpx.Response(200, json=reply(self.call(key))[1])

    def task(self, key):
        body = {"model": "m", "messages": [{"role": "user", "content": str(key)}]}
        try:
            response = self.client.post("http://127.0.0.1/v1/chat/completions", json=body)
            return response.json()["choices"][0]["message"]["content"]
        except (ValueError, StorageError):
            return "no answer"

    def prepare(self):
        self.client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(503)))
        super().run(only=KEYS[-1:])
        self.client, self.acknowledged = httpx.Client(transport=httpx.MockTransport(self.serve)), {}

    def run(self):
        for self.is_offline in (True, False):
            super().run(offline=self.is_offline)
            self.acknowledged = {k: v for k, v in self.acknowledged.items() if v != "no answer"}
        assert len(self.acknowledged) == len(KEYS)

    def check(self):
        results = evalckpt.open_run(self.path).values()
        found = {r.key: r.output for r in results if r.status == "done" and not r.outage}
        assert found.items() >= self.acknowledged.items(), "an acknowledged output was lost"
        assert all(output in self.made[key] for key, output in found.items())
        return found


class ManySnapshots(Evaluate):
    """It takes a snapshot after every example."""

    def run(self):
        with mock.patch.multiple(snapshots, LEAST_RECORDS=1, LEAST_SECONDS=0, _PATIENCE=0):
            super().run()


class Lists(Job):
    def run(self):
        def acknowledge(result):
            self.acknowledged[result.key] = result.output

        def task(keys):
            outputs = [evalckpt.Output(self.call(key), usage={"calls": 1}) for key in keys]
            self.late_calls = min(self.late_calls, 1 + self.late_calls - len(keys))
            return outputs

        keywords = {"batch_size": 2, "budget": {"calls": 99}, "on_result": uninspected(acknowledge)}
        run = evalckpt.evaluate(self.path, KEYS, uninspected(task), key=int, version=1, **keywords)
        self.acknowledged = outputs(run)


class Restart(Evaluate):
    def prepare(self):
        super().run()
        self.old, self.acknowledged = self.acknowledged, {}

    def run(self):
        super().run(config="new", on_change="restart")

    def check(self):
        found = super().check()
        assert found == self.old or not found.items() & self.old.items(), "old and new are mixed"


class Rerun(Restart):
    def run(self):
        Evaluate.run(self, rerun=not self.acknowledged)


class EditedFile(Evaluate):
    """A file that the task reads has been edited, and each example's own file too."""

    def read(self, key):
        return "".join((self.inputs / name).read_text() for name in ("rules", f"{key}.txt"))

    def write(self, text):
        for name in ("rules", *(f"{key}.txt" for key in KEYS)):
            (self.inputs / name).write_text(text)

    def prepare(self):
        self.inputs = self.path.parent.with_name(f"inputs-{self.path.parent.name}")
        self.inputs.mkdir()
        self.write("old")
        self.run()
        self.write("new")
        self.acknowledged = {}

    def acknowledge(self, result):
        assert result.metadata["read"] == self.read(0)
        self.acknowledged[result.key] = result.output

    def run(self):
        def task(key):
            job = JOB.get()
            evalckpt.current().metadata["read"] = job.read(key)
            return job.call(key)

        JOB.set(self)  # Out of the sight of inspection, which would follow the disk and all.
        keywords = {
            "on_change": "restart",
            "on_result": lambda result: JOB.get().acknowledge(result),
        }
        run = evalckpt.evaluate(self.path, KEYS, task, key=int, progress=False, **keywords)
        assert {result.metadata["read"] for result in run.values()} == {self.read(0)}, "stale"
        self.acknowledged = outputs(run)


def ask(key):
    return JOB.get().call(key)


def grade(output):
    JOB.get().graded.append(output)
    return len(output)


class Update(Job):
    """The parser has been edited, so that one output changes, and so has the reading of a judge."""

    def evaluate(self, suffix, **keywords):
        def task(key):
            return evalckpt.step("call", ask, key) + suffix * (key == 2)

        def judge(key, output):
            return evalckpt.step("grade", grade, output) + len(suffix) * 0

        JOB.set(self)
        scorers = {"long": judge, "same": lambda key, output: evalckpt.step("grade", grade, output)}
        keywords |= {"scorers": scorers, "on_change": "update", "progress": False}
        return evalckpt.evaluate(self.path, KEYS, task, key=int, **keywords)

    def prepare(self):
        self.graded = []
        old = outputs(self.evaluate(""))
        self.wanted, self.graded = old | {2: old[2] + "!"}, []

    def call(self, key):
        assert not self.made[key], "an update paid for a call that was on record"
        return super().call(key)

    def run(self):
        def acknowledge(result):
            assert result.scores == dict.fromkeys(["long", "same"], len(result.output))
            JOB.get().acknowledged[result.key] = result.output

        self.acknowledged = outputs(self.evaluate("!", on_result=uninspected(acknowledge)))
        assert self.acknowledged == self.wanted and set(self.graded) <= {self.wanted[2]}

    def check(self):
        run = evalckpt.open_run(self.path)
        assert outputs(run).items() >= self.acknowledged.items(), "an acknowledged output was lost"
        assert all(step.output == self.made[key][0] for key in run for step in run[key].steps)
        return outputs(run)


class AsIfElsewhere(Executor):
    def submit(self, function, *args):
        (future := Future()).set_result(function(*args))
        return future


def in_a_worker(key):
    return evalckpt.step("call", ask, key)


class Workers(Job):
    """A step that the inbox cannot take comes back with the result, so that fault stops nothing."""

    may_ride_out = True

    def run(self):
        JOB.set(self)
        keywords = {"key": int, "version": 1, "progress": False, "executor": AsIfElsewhere()}
        run = evalckpt.evaluate(self.path, KEYS, in_a_worker, **keywords)
        self.acknowledged = outputs(run)
        assert all(len(result.steps) <= 1 for result in run.values()) and not run.errors()


class InBatches(Job):
    """Two rounds of requests to a provider, which must get each of them once."""

    def prepare(self):
        self.provider.lines = {}
        self.provider.expiry = "ignored"  # so that results are deleted once they are durable

    def run(self):
        chat = evalckpt.Chat("m", base_url=self.provider.url, batch=True)
        run = evalckpt.evaluate(
            self.path, KEYS, lambda key: chat(f"{chat(f'a{key}').value}!"), key=int, version=1
        )
        self.acknowledged = outputs(run)
        assert len(self.provider.submitted()) == 6 and run.usage["prompt_tokens"] == 30

    def check(self):
        self.made = {key: [f"A{key}!"] for key in KEYS}
        assert set(self.provider.submitted().values()) <= {1}, "a request was submitted twice"
        return super().check()


class InASuite(Job):
    """Its run has a metric, and is one of two. The other is complete, and must stay so."""

    def sweep(self, names):
        return evalckpt.sweep(
            self.path.parent,
            KEYS,
            lambda config: ask if config["name"] == "asks" else str,
            config={"name": pg.oneof(names)},
            metrics={"size": evalckpt.Metric(len, resamples=2)},
            on_result=uninspected(self.acknowledge) if names[1:] else None,
            key=int,
            version=1,
            progress=False,
        )

    def acknowledge(self, result):
        self.acknowledged[result.key] = result.output

    def prepare(self):
        self.path = self.path.with_name("name=asks")
        self.sweep(["other"])

    def run(self):
        JOB.set(self)
        runs = self.sweep(["asks", "other"])
        self.acknowledged = outputs(runs[0])
        assert [run.metrics["size"].value for run in runs] == [3, 3]

    def check(self):
        for run in evalckpt.find_runs(self.path.parent):
            assert all(metric.value == run.counts.done for metric in run.metrics.values())
        return super().check()


class Decides(Evaluate):
    """The last example answers the question of `until`."""

    def run(self):
        super().run(until=evalckpt.Until(within=6e5, range=(0, 1e6)))
        assert evalckpt.open_run(self.path).decision.n == len(KEYS)

    def check(self):
        found = super().check()
        assert len(found) == len(KEYS) or not (found and evalckpt.open_run(self.path).decision)
        return found


class Judged(Job):
    """A judge compares each output with a baseline's in both orders, and prefers the run's own."""

    def prepare(self):
        self.baseline = self.path.parent.with_name(f"baseline-{self.path.parent.name}")
        evalckpt.evaluate(self.baseline, KEYS, lambda key: "the baseline's", key=int, version=1)

    def run(self):
        JOB.set(self)
        scorers = {"better": evalckpt.Judge(prefer_own, "Which is better?", against=self.baseline)}
        task = uninspected(lambda key: self.call(key))
        run = evalckpt.evaluate(self.path, KEYS, task, scorers=scorers, key=int, version=1)
        self.acknowledged = outputs(run)
        assert [result.scores for result in run.values()] == [{"better": 1}] * len(KEYS)

    def check(self):
        found = super().check()
        results = evalckpt.open_run(self.path).values() if found else ()
        assert all(result.scores in ({}, {"better": 1}) for result in results)
        return found


def prefer_own(prompt):
    assert evalckpt.current().key not in JOB.get().acknowledged, "a verdict was paid for again"
    return "Verdict: B" if prompt.index("the baseline's") < prompt.index("<output-b") else "A"


class Adopt(Job):
    """Another tool has made two of the outputs."""

    def prepare(self):
        table = self.path.parent.with_name(f"table-{self.path.parent.name}.jsonl")
        rows = [{"id": key, "asks": f"q{key}", "output": self.call(key)} for key in KEYS[:2]]
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
        main(["import", str(table), str(self.path), "--key", "id", "--output", "output"])

    def run(self):
        rows = [{"id": key, "asks": f"q{key}"} for key in KEYS]
        task = uninspected(lambda row: self.call(row["id"]))
        run = evalckpt.evaluate(self.path, rows, task, key="id", version=1)
        self.acknowledged = outputs(run)
        assert [len(self.made[key]) for key in KEYS[:2]] == [1, 1], "an imported one was paid for"


class Save(Job):
    def run(self):
        with evalckpt.PerExampleCheckpointer(self.path) as checkpointer:
            for key, _ in checkpointer.pending(iter(KEYS), key=int):
                checkpointer.save(key, output := self.call(key))
                self.acknowledged[key] = output


def attempt(job, fault, call):
    """Returns whether the fault struck."""
    job.disk.arm(fault, call)
    job.late_calls = 0
    try:
        job.run()
    except StorageError as error:
        assert job.disk.struck and "what was saved is kept" in str(error)
    else:
        is_harmless = job.may_ride_out or job.disk.struck_a_snapshot
        assert is_harmless or not job.disk.struck, "a failure was swallowed"
    # One may have begun as the fault struck on another thread.
    assert job.late_calls <= 1 or job.may_ride_out or job.disk.struck_a_snapshot
    if fault in POWER_CUTS:
        job.disk.power_cut(fault)
    job.check()
    return job.disk.struck


def explore(tmp_path, monkeypatch, kind, fault, ignored=(), resumed=None):
    """Many faults leave the same behind. Given a set, `resumed`, each such state resumes once."""
    for call in itertools.count():
        random = Random(f"{fault} {call}")
        job = kind(tmp_path / str(call) / "run", Disk(monkeypatch, random, ignored))
        job.prepare()
        if not attempt(job, fault, call):
            return call
        if kind is Rerun and len(job.acknowledged) == len(KEYS):
            continue  # The rerun is over, so asking again would rightly start another.
        if resumed is not None:
            state = job.disk.state(job.path.parent), repr([job.made, job.acknowledged])
            if state in resumed:
                continue
            resumed.add(state)
        attempt(job, random.choice(FAULTS), random.randrange(40))
        attempt(job, "dropped", None)
        assert len(job.check() or job.acknowledged) == len(KEYS)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        *(Evaluate, Save, Restart, Rerun, EditedFile, Update),
        *(Workers, Lists, InASuite, Adopt, ManySnapshots),
    ],
)
def test_no_fault_loses_an_acknowledged_record_or_gives_a_wrong_one(tmp_path, monkeypatch, kind):
    resumed = set()
    for fault in FAULTS:
        folder = tmp_path / fault.replace("/", "")
        folder.mkdir()
        assert explore(folder, monkeypatch, kind, fault, resumed=resumed) > 25, fault


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Decides, Judged])
def test_no_fault_shows_a_decision_or_a_verdict_without_its_grounds(tmp_path, monkeypatch, kind):
    assert explore(tmp_path, monkeypatch, kind, "reordered") > 25


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["short write"])
def test_no_fault_that_a_task_swallows_gives_a_wrong_result(tmp_path, monkeypatch, fault):
    assert explore(tmp_path, monkeypatch, Swallowing, fault) > 25


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["reordered", "short write"])
def test_no_fault_loses_a_recorded_reply_or_the_mark_of_an_outage(tmp_path, monkeypatch, fault):
    assert explore(tmp_path, monkeypatch, Recorded, fault) > 25


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "reordered", "short write"])
def test_no_fault_submits_a_request_twice(tmp_path, monkeypatch, provider, fault):
    monkeypatch.setattr(InBatches, "provider", provider, raising=False)
    assert explore(tmp_path, monkeypatch, InBatches, fault) > 50


@pytest.mark.parametrize("kind", [Evaluate, Save])
@pytest.mark.parametrize("removed", ["sync", "sync_path"], ids=["file sync", "folder sync"])
def test_the_harness_catches_a_removed_sync(tmp_path, monkeypatch, kind, removed):
    with pytest.raises(AssertionError, match="an acknowledged output was lost"):
        explore(tmp_path, monkeypatch, kind, "dropped", ignored=[removed])


def test_a_record_that_only_a_failed_write_left_is_synced_before_a_resume_relies_on_it(
    tmp_path, monkeypatch
):
    job = EditedFile(tmp_path / "job" / "run", Disk(monkeypatch, Random(0)))
    job.prepare()
    # A file that has only just been edited would be recorded again by the resume.
    wait_until(lambda: can_be_trusted(signature_of(str(job.inputs / "2.txt"))))
    write = system_calls.write

    def write_all_but_the_line_end(descriptor, data):
        if b'"kind":"file"' in bytes(data) and b"2.txt" in bytes(data):
            os.write(descriptor, bytes(data)[:-1])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data)

    full_disk = mock.patch.object(system_calls, "write", write_all_but_the_line_end)
    with full_disk, pytest.raises(StorageError):
        job.run()
    attempt(job, "dropped", None)
    assert len(job.check()) == len(KEYS)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("is_pruned", [False, True], ids=["merge", "prune"])
@pytest.mark.filterwarnings("ignore:The labels are saved, but without the second copy")
def test_a_copy_that_fails_leaves_nothing_wrong(tmp_path, monkeypatch, fault, is_pruned):
    job = Restart(tmp_path / "part", Disk(monkeypatch, Random(0)))
    job.prepare()
    job.run()
    evalckpt.label(job.path, "long", {0: -1})
    if is_pruned:
        del job.acknowledged[1]
    for call in itertools.count():
        disk, out = Disk(monkeypatch, Random(call)), tmp_path / str(call)
        disk.arm(fault, call)
        try:
            if is_pruned:
                list(prune(open_storage(job.path), open_storage(out), 1, ["1"]))
            else:
                merge(open_storage(out), [RunReader(open_storage(job.path)).view()])
        except StorageError:
            assert disk.struck
        disk.power_cut(fault if fault in POWER_CUTS else "dropped")
        try:
            run = evalckpt.open_run(out)
        except NotARun:
            assert disk.struck
            continue
        assert outputs(run).items() <= job.acknowledged.items()
        assert 0 not in outputs(run) or run[0].scores["long"] == -1, "a label was left behind"
        assert run.state != "complete" or outputs(run) == job.acknowledged
        if not disk.struck:
            break
    assert run.state == "complete" and call > 15


@pytest.mark.parametrize("fault", FAULTS)
def test_no_fault_loses_an_acknowledged_label_or_saves_half_of_a_call(tmp_path, monkeypatch, fault):
    warnings = []
    monkeypatch.setattr(label_files, "warn", warnings.append)
    calls = [{0: 1, 1: 1}, {0: None, 1: 2, 2: 2}]
    states = [{}, {0: 1, 1: 1}, {1: 2, 2: 2}]

    def shown(path):
        run = evalckpt.open_run(path)
        assert run.counts.done == len(KEYS) and not run.recovery.damaged
        return {key: result.labels["good"] for key, result in run.items() if result.labels}

    evalckpt.evaluate(tmp_path / "run", KEYS, str, key=int)
    for call in itertools.count():
        path = shutil.copytree(tmp_path / "run", tmp_path / str(call))
        disk, acknowledged = Disk(monkeypatch, Random(call)), 0
        warnings.clear()
        disk.arm(fault, call)
        try:
            for labels in calls:
                evalckpt.label(path, "good", labels)
                acknowledged += 1
        except StorageError:
            assert disk.struck
        else:
            # If only the second copy fails, the labels are saved and a warning says so.
            assert bool(warnings) == bool(disk.struck), "a failure was swallowed"
        disk.power_cut(fault if fault in POWER_CUTS else "dropped")
        assert shown(path) in states[acknowledged : acknowledged + 2]
        if not disk.struck:
            break
        disk.arm("dropped", None)
        for labels in calls[acknowledged:]:
            evalckpt.label(path, "good", labels)
        disk.power_cut("dropped")
        assert shown(path) == states[-1]
    assert call > 15


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_an_export_that_fails_leaves_the_earlier_file_whole(tmp_path, monkeypatch, fault, suffix):
    run = evalckpt.evaluate(tmp_path / "run", range(30), lambda n: Random(n).randbytes(3000))
    target = tmp_path / f"table.{suffix}"
    run.export(target)
    whole = target.read_bytes()
    for call in itertools.count():
        target.write_bytes(b"earlier")
        disk = Disk(monkeypatch, Random(call))
        disk.arm(fault, call)
        try:
            run.export(target)
        except StorageError:
            assert disk.struck
        disk.power_cut("dropped" if fault in (*ERRORS, "kill") else fault)
        if not disk.struck:
            break
        assert target.read_bytes() in (b"earlier", whole)
    assert target.read_bytes() == whole


@pytest.mark.parametrize("fault", FAULTS)
def test_a_suites_list_of_runs_is_whole_or_absent_after_a_fault(tmp_path, monkeypatch, fault):
    for call in itertools.count():
        disk, root = Disk(monkeypatch, Random(call)), tmp_path / str(call)
        disk.arm(fault, call)
        try:
            update_plan(open_storage(root), ["a", "b"])
        except StorageError:
            assert disk.struck
        disk.power_cut("dropped" if fault in (*ERRORS, "kill") else fault)
        listed = len(evalckpt.find_runs(root).not_begun)
        if not disk.struck:
            break
        assert listed in (0, 2)
    assert listed == 2


def test_a_removed_log_acknowledges_nothing_more(path):
    removed = pytest.raises(StorageError, match="was removed or replaced")
    acknowledged = []

    def task(n):
        if n == 2:
            shutil.rmtree(path)

    with removed:
        evalckpt.evaluate(path, range(9), task, key=int, on_result=acknowledged.append)
    assert [result.key for result in acknowledged] == [0, 1]
