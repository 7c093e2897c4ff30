"""Any history of edits to the code, updates, restarts, reruns, budgets, batches, outages, offline
starts, crashes, damage, labels, merges and reuse ends like a fresh run that got the same replies.
An update pays for no call on record."""

import itertools
import json
import shutil
import tempfile
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path

import httpx
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import evalckpt
from evalckpt.fs import open_storage
from evalckpt.runner.job import batch_queue
from evalckpt.store.merge.merging import merge
from evalckpt.store.read.run_reader import RunReader
from tests.rigs.endpoint import reply as http_reply
from tests.rigs.folds import fold
from tests.rigs.histories import in_parts, run_histories
from tests.rigs.readings import check_snapshot

pytestmark = pytest.mark.usefixtures("empty_project")

KEYS = [0, 3]
HISTORY = ContextVar("history")  # out of the sight of inspection
crashes = st.none() | st.integers(0, 7)
shards = st.sampled_from([None, None, (0, 2), (1, 2)])
ways = st.sampled_from(["update", "update", "restart"])


class Crash(KeyboardInterrupt):
    pass


def pay(prompt, sample):
    history = HISTORY.get()
    history.may_crash()
    return history.pay(history.call_of(prompt, sample))


def submit(requests):
    history = HISTORY.get()
    replies = {ticket: history.pay(tuple(call)) for ticket, call in requests.items()}
    history.batches[name := min(requests)] = replies
    history.may_crash()
    return name


def collect(name):
    HISTORY.get().may_crash()
    return None if HISTORY.get().is_held else HISTORY.get().batches[name]


def find(tickets):
    return min(tickets) if min(tickets) in HISTORY.get().batches else None


BATCH = evalckpt.Batch(submit, collect, find=find, max_requests=3)


def serve(request):
    """Answer a plain client's request. httpx calls this in place of opening a connection."""
    prompt, sample = json.loads(json.loads(request.content)["messages"][0]["content"])
    if HISTORY.get().failing in ([prompt], [prompt, sample]):
        return httpx.Response(503)
    paid = pay(prompt, sample)
    return httpx.Response(200, json=http_reply(json.dumps(paid.value), usage=paid.usage)[1])


def post(prompt, sample):
    """Return None if the request fails."""
    body = {"model": "m", "messages": [{"role": "user", "content": json.dumps([prompt, sample])}]}
    response = HISTORY.get().client.post("http://127.0.0.1/v1/chat/completions", json=body)
    return reply_in(response.json()["choices"][0]["message"]) if response.is_success else None


def reply_in(output):
    return json.loads(output["content"]) if type(output) is dict else output


def ask(prompt, sample):
    if HISTORY.get().asks_by == "client":
        return post(prompt, sample)
    if HISTORY.get().asks_by == "batch":
        return BATCH(HISTORY.get().call_of(prompt, sample))
    return evalckpt.step("ask", pay, prompt, sample)


def twice():
    """It swallows a halt for the budget or a batch, as a bare `except` in a user's code would."""
    replies = []
    for n in range(2):
        try:
            replies.append(ask("first", n))
        except Crash:
            raise
        except BaseException:
            continue
    return replies


def task_with(prompt, parser):
    def task(key):
        replies = [*evalckpt.step("twice", twice), ask(prompt, 0)]
        HISTORY.get().use(replies)
        return [replies, parser * key]

    return task


def judge_with(threshold):
    def judge(key, output):
        reply = ask("judge", json.dumps(output))
        HISTORY.get().use([reply])
        return evalckpt.Score(threshold, json.dumps(reply))

    return judge


class History(RuleBasedStateMachine):
    """A reply is `[number, config, key, repeat, prompt, sample]`."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.path, self.numbers = self.folder / "run", itertools.count(1)
        self.settings = {"config": 0, "prompt": 0, "parser": 0, "threshold": 0}
        self.on_record = set()  # the calls that an update must not make again
        self.thrown_away = set()  # numbers
        self.identities, self.batches = set(), {}
        self.rerun_elsewhere = set()  # (identity, key), for a key that another identity has rerun
        self.is_held = False  # whether the provider is still working on every batch
        self.client = httpx.Client(transport=httpx.MockTransport(serve))
        self.failing = None  # the prompt, and perhaps the sample, that the server fails
        self.labels = {}  # by key, repeat and output

    def may_crash(self):
        self.left -= 1
        if self.left == -1:
            raise Crash

    def call_of(self, *question):
        now = evalckpt.current()
        return (self.settings["config"], now.key, now.repeat, *question)

    def pay(self, call):
        assert self.way == "restart" or call not in self.on_record, "a call was paid for twice"
        assert not self.is_offline, "an offline start has paid"
        self.on_record.add(call)
        return evalckpt.Output([next(self.numbers), *call], usage={"calls": 1})

    def use(self, replies):
        if evalckpt.current()._job is None:
            return  # The check against the record runs the code before the edit has been saved.
        replies = list(filter(None, replies))
        assert self.thrown_away.isdisjoint(reply[0] for reply in replies), "it has come back"
        assert all(reply[0] > self.afresh_after for reply in replies), "a restart replayed"
        self.may_crash()

    @property
    def identity(self):
        return self.settings["config"], self.settings["prompt"], self.settings["parser"]

    def evaluate(self, way="update", crash=None, **keywords):
        now, identity = self.settings, self.identity
        is_restart = way == "restart" and identity not in self.identities
        self.way, self.afresh_after = way, next(self.numbers) * is_restart
        self.left = -2 if crash is None else crash
        self.is_offline = keywords.get("offline")
        self.identities.add(identity)
        HISTORY.set(self)
        with suppress(Crash, *[evalckpt.RunStopped] * ("budget" in keywords)):
            run = evalckpt.evaluate(
                self.path,
                KEYS,
                task_with(now["prompt"], now["parser"]),
                scorers={"judge": judge_with(now["threshold"])},
                config=now["config"],
                key=int,
                repeats=2,
                on_change=way,
                progress=False,
                **keywords,
            )
            assert not run.errors(), run
            assert not run.outages or self.failing or any(keywords.values()), run
        return self.check()

    def check(self):
        run, now = evalckpt.open_run(self.path), self.settings
        labels = [self.labels.get((r.key, r.repeat, repr(r.output))) for r in run.results()]
        assert [result.labels.get("judge") for result in run.results()] == labels
        assert sum(score.labels for score in run.summary().values()) == sum(map(bool, labels))
        for result in run.filter(lambda result: result.status == "done").results():
            if None in result.output[0] or "null" in result.explanations.values():
                assert result.outage, "a missing reply passes as a result"
                continue
            replies, parsed = result.output
            slot = [now["config"], result.key, result.repeat]
            questions = [["first", 0], ["first", 1], [now["prompt"], 0]]
            assert [reply[1:] for reply in replies] == [slot + one for one in questions]
            assert parsed == now["parser"] * result.key
            steps = [reply_in(step.output) for step in result.steps if step.name != "twice"]
            assert steps == replies or self.is_damaged
            for verdict in map(json.loads, result.explanations.values()):
                assert verdict[2:] == [*slot[1:], "judge", json.dumps(result.output)]
                assert result.raw_scores == {"judge": now["threshold"]}
        return run

    @initialize(crash=crashes, asks_by=st.sampled_from(["client", "step", "batch"]))
    def begin(self, crash, asks_by):
        self.is_damaged, self.asks_by = False, asks_by
        self.evaluate(crash=crash)

    @rule(
        name=st.sampled_from(["config", "prompt", "parser", "parser", "threshold"]),
        value=st.integers(0, 2),
        way=ways,
        crash=crashes,
        shard=shards,
    )
    def edit(self, name, value, way, crash, shard):
        self.settings[name] = value
        self.evaluate(way, crash, shard=shard)

    @rule(way=ways, crash=crashes)
    def start_again(self, way, crash):
        self.evaluate(way, crash)

    @rule(
        what=st.sampled_from(["rerun", "rescore"]),
        key=st.sampled_from(KEYS),
        crash=crashes,
        then_edits=st.booleans(),
    )
    def do_again(self, what, key, crash, then_edits):
        # An unfinished rerun would be finished, and not begun again.
        for result in self.evaluate().filter(lambda result: result.key == key).results():
            replies = [json.loads(result.explanations["judge"])]
            replies += result.output[0] if what == "rerun" else []
            self.thrown_away.update(reply[0] for reply in replies)
        self.on_record = {
            call
            for call in self.on_record
            if call[1] != key
            or (call[3] != "judge" and (what == "rescore" or call[0] != self.settings["config"]))
        }
        self.rerun_elsewhere |= {(other, key) for other in self.identities - {self.identity}}
        self.evaluate(crash=crash, only=[key], **{what: True})
        if then_edits:
            self.edit("parser", next(self.numbers), "update", None, None)

    @rule(value=st.integers(0, 2), more=st.integers(1, 5))
    def edit_on_a_budget(self, value, more):
        cap = self.evaluate().usage.get("calls", 0) + more
        self.settings["prompt"] = value
        spent = self.evaluate(budget={"calls": cap}).usage.get("calls", 0)
        assert spent <= cap + 2 or any(self.batches)  # Those that were left open are paid already.

    @precondition(lambda self: self.asks_by == "batch")
    @rule(value=st.integers(0, 2), is_held=st.booleans(), crash=crashes, shard=shards)
    def edit_and_leave(self, value, is_held, crash, shard):
        self.settings["prompt"], self.is_held = value, is_held
        self.evaluate(crash=crash, shard=shard, wait=False)
        self.is_held = False

    @precondition(lambda self: self.asks_by == "client")
    @rule(failing=st.sampled_from([["first", 1], [0], [1], ["judge"]]), way=ways, crash=crashes)
    def edit_during_an_outage(self, failing, way, crash):
        self.failing, self.settings["parser"] = failing, next(self.numbers)
        self.edit("prompt", int(failing == [1]), way, crash, None)
        self.failing = None

    @rule(name=st.sampled_from(["prompt", "parser"]), crash=crashes)
    def edit_offline(self, name, crash):
        run = evalckpt.open_run(self.path)
        is_whole = run.state == "complete" and not (run.outages or self.is_damaged)
        self.settings[name] = next(self.numbers) + 2
        run = self.evaluate(crash=crash, offline=True)
        if is_whole and crash is None:
            assert run.counts.done == (4 if name == "parser" else 0)

    @rule(choices=st.lists(st.integers(0, 3), min_size=1), takes_back=st.booleans())
    def label(self, choices, takes_back):
        run = evalckpt.open_run(self.path)
        done = [result for result in run.results() if result.status == "done"]
        for result in (done[choice % len(done)] for choice in choices if done):
            value = None if takes_back else next(self.numbers)
            evalckpt.label(run, "judge", {(result.key, result.repeat): value})
            self.labels[result.key, result.repeat, repr(result.output)] = value

    @rule(choice=st.integers(0, 999))
    def damage_a_record(self, choice):
        lines = [
            (file, line)
            for file in sorted(self.path.glob("log/*"))
            for line in file.read_bytes().splitlines()
            if b"\0" not in line
        ]
        if not lines:
            return
        file, line = lines[choice % len(lines)]
        file.write_bytes(file.read_bytes().replace(line, line[:-9] + bytes(9)))
        if (record := json.loads(line))["kind"] == "step":
            replies = record["output"] if record["name"] == "twice" else [record["output"]]
            replies = map(reply_in, replies)
            self.on_record -= {tuple(reply[1:]) for reply in replies}
            self.is_damaged = True
        if record["kind"] == "request":
            replies = (batch.get(record["id"]) for batch in self.batches.values())
            self.on_record -= {tuple(reply.value[1:]) for reply in replies if reply}

    @rule()
    def merge_with_a_copy(self):
        copy = shutil.copytree(self.path, self.folder / str(next(self.numbers)))
        views = [RunReader(open_storage(path)).view() for path in (self.path, copy)]
        self.path = self.folder / str(next(self.numbers))
        merge(open_storage(self.path), views)
        self.check()

    @rule(crash=crashes, shard=shards)
    def go_on_in_a_run_that_reuses_this_one(self, crash, shard):
        # Not a precondition, which Hypothesis needs to be the same whenever it repeats a history.
        # The order of the log's lines can vary, and with it whether a step was damaged.
        if self.is_damaged:
            return
        outputs = [result.output for result in self.evaluate().results()]
        # An earlier revision keeps its outputs after a rerun, but their replies are not reused.
        redone = {key for identity, key in self.rerun_elsewhere if identity == self.identity}
        source, self.path = self.path, self.folder / str(next(self.numbers))
        self.identities, self.rerun_elsewhere, self.labels = set(), set(), {}
        self.evaluate(crash=crash, shard=shard, reuse=[source])
        run = self.evaluate(reuse=[source])
        shutil.rmtree(source)
        for output, result in zip(outputs, run.results(), strict=True):
            assert result.output == output or result.key in redone
        assert redone or not run.usage.get("calls")
        replies = [reply for result in run.results() for reply in result.output[0]]
        replies += [json.loads(result.explanations["judge"]) for result in run.results()]
        self.on_record = {(self.settings["config"], *reply[2:]) for reply in replies}

    def teardown(self):
        try:
            if self.path.exists():
                assert fold(self.path) == fold(self.path, 0)
                check_snapshot(self.path)
                assert self.evaluate().state == "complete"
        finally:
            shutil.rmtree(self.folder)


@in_parts(quick=3, slow=70)
def test_any_history_of_updates_ends_like_a_fresh_run(part, histories, monkeypatch, no_syncs):
    monkeypatch.setattr(batch_queue, "FIRST_POLL_SECONDS", 0)
    run_histories(History, part, histories, steps=15)
