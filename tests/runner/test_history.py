"""Any history of edits, crashes, damage, copies, labels, merges and prunes ends like a fresh run.

It also makes the fewest calls. Every call has a number, which is saved with what it made.
"""

import copy
import itertools
import json
import shutil
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import evalckpt
from evalckpt.fs import open_storage
from evalckpt.store.examples import in_shard
from evalckpt.store.merge.merging import merge
from evalckpt.store.merge.pruning import prune
from evalckpt.store.read.run_reader import RunReader
from evalckpt.store.sampling import sample_rank
from evalckpt.store.values import ReadScore
from tests.rigs.evals import records, uninspected
from tests.rigs.folds import fold
from tests.rigs.histories import in_parts, run_histories
from tests.rigs.readings import check_snapshot

pytestmark = pytest.mark.usefixtures("empty_project")

keys = st.integers(0, 5)
small = st.integers(0, 2)
shards = st.sampled_from([None, (0, 2), (1, 2)])
samples = st.none() | st.integers(1, 3)
crashes = st.none() | st.tuples(st.sampled_from(["task", "after step", "scorer"]), small)


class Crash(KeyboardInterrupt):
    pass


@dataclass
class Model:
    """What one folder holds. A *piece* of work is `(config, key, question, repeat)`."""

    path: Path
    steps: dict = field(default_factory=dict)  # piece: its call
    outputs: dict = field(default_factory=dict)  # piece: its call
    scores: dict = field(default_factory=dict)  # (piece, answer, scorer): its call
    replaced: set = field(default_factory=set)  # the calls that reruns have thrown away
    rerun: set = field(default_factory=set)  # slots
    rescored: set = field(default_factory=set)  # slots
    unfinished: set = field(default_factory=set)  # the configs that have an open rerun
    has_gaps: bool = False  # whether it is damaged or merged
    labels: set = field(default_factory=set)  # (its number in the slot, whether taken back, piece)

    def label_of(self, piece):
        given = (one for one in self.labels if one[2] == tuple(piece))
        number, is_taken_back, _ = max(given, default=(0, True, None))
        return None if is_taken_back else number

    def drop(self, calls, is_replaced):
        for table in (self.steps, self.outputs, self.scores):
            for name in [name for name, call in table.items() if call in calls]:
                del table[name]
        self.scores = {name: c for name, c in self.scores.items() if name[0] in self.outputs}
        self.replaced |= calls if is_replaced else set()


def slot(piece):
    return piece[0], piece[1], piece[3]


def checksum(results):
    """A metric that any change to the results would alter."""
    facts = sorted(repr([r.key, r.repeat, r.metadata["call"], r.scores]) for r in results)
    return zlib.crc32(repr(facts).encode())


class History(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.numbers = itertools.count(1)
        self.run, self.other = Model(self.folder / "run"), None
        self.dataset = {key: {"id": key, "question": 0, "answer": 0} for key in (0, 3, 4)}
        self.config, self.scorer, self.repeats = 0, 0, 1
        self.snapshots = [b""]  # all that any folder has had

    def evaluate(self, model, form=list, crash=None, **keywords):
        """Each call is checked against the model, and added to it."""
        counts = dict.fromkeys(["task", "after step", "scorer"], 0)

        def may_crash(place):
            counts[place] += 1
            if crash == (place, counts[place] - 1):
                raise Crash

        def ask(*piece):
            assert piece not in model.steps, "a step was paid for twice"
            assert not keywords.get("offline"), "an offline start has paid"
            model.steps[piece] = next(self.numbers)
            return [model.steps[piece], *piece]

        def task(example):
            may_crash("task")
            context = evalckpt.current()
            piece = (self.config, context.key, example["question"], context.repeat)
            assert piece not in model.outputs, "an output was paid for twice"
            assert evalckpt.step("ask", ask, *piece)[0] == model.steps.get(piece), "a stale step"
            may_crash("after step")
            context.metadata["call"] = model.outputs[piece] = next(self.numbers)
            return list(piece)

        def take_list(examples):
            may_crash("task")
            pieces = [(self.config, one["id"], one["question"], 0) for one in examples]
            assert model.outputs.keys().isdisjoint(pieces), "an output was paid for twice"
            model.outputs.update((piece, next(self.numbers)) for piece in pieces)
            return [evalckpt.Output([*p], metadata={"call": model.outputs[p]}) for p in pieces]

        def scorer(example, output):
            may_crash("scorer")
            name = tuple(output), example["answer"], self.scorer
            assert name not in model.scores, "a score was paid for twice"
            model.scores[name] = next(self.numbers)
            value = sum(output) + 10 * example["answer"] + 100 * self.scorer
            why = json.dumps([model.scores[name], *name])
            return ReadScore(value, why, answer=str(value), is_fallback=value % 2 == 1)

        run = evalckpt.evaluate(
            model.path,
            (form if self.dataset else list)(self.dataset.values()),
            uninspected(take_list if keywords.get("batch_size") else task),
            scorers={"s": evalckpt.Scorer(uninspected(scorer), version=self.scorer)},
            config=self.config,
            version=1,
            key="id",
            inputs=["id", "question"],
            repeats=self.repeats,
            on_change="restart",
            progress=False,
            **keywords,
        )
        assert not run.errors(), run
        return run

    def wanted(self, shard=None, sample=None):
        drawn = sorted(self.dataset, key=sample_rank)[:sample]
        return [
            (self.config, key, row["question"], repeat)
            for key, row in self.dataset.items()
            for repeat in range(self.repeats)
            if key in drawn and in_shard(key, shard)
        ]

    def score_of(self, piece):
        return piece, self.dataset[piece[1]]["answer"], self.scorer

    @rule(form=st.sampled_from([list, iter]), shard=shards, crash=crashes)
    def start_again(self, form, shard, crash):
        self.resume(form, shard, crash)

    @rule(form=st.sampled_from([list, iter]), shard=shards, crash=crashes, size=st.integers(1, 3))
    def start_again_on_a_sample(self, form, shard, crash, size):
        before = set(self.run.outputs)
        self.resume(form, shard, crash, sample=size)
        assert self.run.outputs.keys() - before <= set(self.wanted(shard, size))

    @precondition(lambda self: self.repeats == 1)  # A list does not say which repeat each is.
    @rule(form=st.sampled_from([list, iter]), shard=shards, crash=crashes, size=st.integers(1, 3))
    def start_again_with_lists(self, form, shard, crash, size):
        self.resume(form, shard, crash, batch_size=size)

    @rule(shard=shards, crash=crashes)
    def start_again_with_a_metric(self, shard, crash):
        self.resume(list, shard, crash, metrics={"all": evalckpt.Metric(checksum, resamples=2)})

    @rule(form=st.sampled_from([list, iter]), crash=crashes, within=st.sampled_from([6000, 7000]))
    def start_until_it_is_decided(self, form, crash, within):
        before, until = set(self.run.outputs), evalckpt.Until(within=within, range=(0, 10_000))
        with suppress(Crash):
            decision = self.evaluate(self.run, form, crash, until=until).decision
            assert decision == evalckpt.open_run(self.run.path).decision
            n = examples_needed(within, self.dataset)
            assert (decision and decision.n) == n
            assert self.run.outputs.keys() - before <= set(self.wanted(sample=n))

    @rule(shard=shards, crash=crashes)
    def start_offline(self, shard, crash):
        with suppress(Crash):
            self.evaluate(self.run, list, crash, shard=shard, offline=True)
            saved = self.run.steps.keys() & self.wanted(shard)
            assert all(self.score_of(piece) in self.run.scores for piece in saved)

    def resume(self, form=list, shard=None, crash=None, sample=None, **keywords):
        """Returns whether it crashed."""
        try:
            self.evaluate(self.run, form, crash, shard=shard, sample=sample, **keywords)
        except Crash:
            return True
        assert all(self.score_of(piece) in self.run.scores for piece in self.wanted(shard, sample))
        if shard is None and sample is None:
            self.run.unfinished.discard(self.config)
        return False

    @rule(
        what=st.sampled_from(["rerun", "rescore"]),
        shard=shards,
        sample=samples,
        crash=crashes,
        again=crashes,
    )
    def do_again(self, what, shard, sample, crash, again):
        run = self.run
        if self.config in run.unfinished:
            self.resume()  # An unfinished rerun would be finished, not begun again.
        slots = set(map(slot, self.wanted(shard, sample)))
        calls = {call for name, call in run.scores.items() if slot(name[0]) in slots}
        if what == "rerun":
            tables = (run.steps, run.outputs)
            calls = {call for t in tables for piece, call in t.items() if slot(piece) in slots}
        run.drop(calls, is_replaced=True)
        (run.rerun if what == "rerun" else run.rescored).update(slots)
        if self.resume(list, shard, crash, sample, **{what: True}):
            run.unfinished.add(self.config)
            if again:
                self.resume(list, shard, again, sample, **{what: True})

    @rule(key=keys, question=small, answer=small)
    def edit_or_add(self, key, question, answer):
        self.dataset[key] = {"id": key, "question": question, "answer": answer}

    @precondition(lambda self: self.run.outputs)
    @rule(choices=st.lists(st.tuples(keys, st.sampled_from([False, False, True])), min_size=1))
    def label(self, choices):
        run, labels = evalckpt.open_run(self.run.path), self.run.labels
        done = [result for result in run.results() if result.status == "done"]
        for choice, takes_back in choices[:3] if done else ():
            piece = tuple(done[choice % len(done)].output)
            number = 1 + max((n for n, _, one in labels if one[1::2] == piece[1::2]), default=0)
            evalckpt.label(run, "s", {piece[1::2]: None if takes_back else number})
            labels.add((number, takes_back, piece))

    @rule(key=keys)
    def remove_and_reorder(self, key):
        self.dataset = {k: row for k, row in reversed(self.dataset.items()) if k != key}

    @rule(name=st.sampled_from(["config", "scorer", "repeats"]), value=st.integers(1, 2))
    def change(self, name, value):
        setattr(self, name, value)

    @precondition(lambda self: self.run.path.exists())
    @rule(choice=st.integers(0, 999))
    def damage_a_record(self, choice):
        lines = [
            (file, line)
            for file in sorted(self.run.path.glob("log/*"))
            for line in file.read_bytes().splitlines()
            if b"\0" not in line
        ]
        if not lines:  # A short log may be damaged throughout.
            return
        file, line = lines[choice % len(lines)]
        file.write_bytes(file.read_bytes().replace(line, line[:-9] + bytes(9)))
        self.run.drop({made_by(json.loads(line))[0]}, is_replaced=False)
        self.run.has_gaps = True

    @precondition(lambda self: self.run.path.exists())
    @rule(which=st.integers(1, 4), changed=st.none() | st.integers(0, 9999))
    def put_back_or_damage_a_snapshot(self, which, changed):
        data = bytearray(self.snapshots[-which % len(self.snapshots)])
        if data and changed is not None:
            data[changed % len(data)] ^= 1
        (self.run.path / "snapshot").write_bytes(data)

    @precondition(lambda self: self.run.path.exists())
    @rule()
    def copy_or_turn_to_the_copy(self):
        if self.other is None:
            self.other = copy.deepcopy(self.run)
            self.other.path = shutil.copytree(self.run.path, self.folder / str(next(self.numbers)))
        self.run, self.other = self.other, self.run

    @precondition(lambda self: self.other)
    @rule(keeps_a_part=st.booleans())
    def merge(self, keeps_a_part):
        parts = [self.run, self.other]
        for part in parts:
            self.evaluate(part, limit=0)  # Only runs with the same settings can be merged.
        views = [RunReader(open_storage(part.path)).view() for part in parts]
        merged, reversed_ = (
            merged_from(self.folder / str(next(self.numbers)), v) for v in (views, views[::-1])
        )
        assert vars(merged) | {"path": None} == vars(reversed_) | {"path": None}
        for name in ("replaced", "rerun", "rescored", "unfinished", "labels"):
            setattr(merged, name, getattr(self.run, name) | getattr(self.other, name))
        held = {*merged.steps.values(), *merged.outputs.values(), *merged.scores.values()}
        assert not held & merged.replaced, "what a rerun replaced has come back"
        for part, other in (parts, parts[::-1]):
            check_nothing_is_lost(part, other, merged)
        self.run, self.other = merged, self.other if keeps_a_part else None

    @precondition(lambda self: self.run.path.exists())
    @rule(keep=st.none() | st.integers(1, 2), key=st.none() | keys)
    def prune(self, keep, key):
        run, path = self.run, self.folder / str(next(self.numbers))
        self.evaluate(run, limit=0)
        forget = [str(key)] if key in self.dataset else []
        list(prune(open_storage(run.path), open_storage(path), keep, forget))
        configs = {revision.config for revision in evalckpt.open_run(path).revisions}
        assert self.config in configs and len(configs) <= (keep or 3)

        def remains(piece):
            return piece[0] in configs and str(piece[1]) not in forget

        self.run = model_of(path)
        assert all(map(remains, [*self.run.steps, *self.run.outputs]))
        run.steps, run.outputs = (
            {piece: call for piece, call in table.items() if remains(piece)}
            for table in (run.steps, run.outputs)
        )
        run.scores = {name: call for name, call in run.scores.items() if remains(name[0])}
        check_nothing_is_lost(run, Model(path), self.run)
        self.run.replaced, self.run.rerun = run.replaced, run.rerun
        self.run.rescored, self.run.unfinished = run.rescored, run.unfinished & configs
        self.run.labels = {one for one in run.labels if str(one[2][1]) not in forget}
        self.other = None  # It may hold what a rerun replaced, which a prune may have forgotten.

    @invariant()
    def the_snapshot_changes_nothing(self):
        if (file := self.run.path / "snapshot").exists():
            check_snapshot(self.run.path)
            self.snapshots += {file.read_bytes()} - set(self.snapshots)

    @invariant()
    def nothing_is_stale(self):
        if self.run.path.exists():
            run = evalckpt.open_run(self.run.path)
            done = [result for result in run.results() if result.status == "done"]
            assert all(metric.value == checksum(done) for metric in run.metrics.values())
            if run.decision:
                first = sorted(run, key=sample_rank)[: run.decision.n]
                assert all(result.scores for result in run.results() if result.key in first)
            for result in run.filter(lambda result: result.status == "done").results():
                assert self.run.outputs[tuple(result.output)] == result.metadata["call"]
                assert result.output[:2] == [run.config, result.key]
                assert result.input is None or result.input["question"] == result.output[2]
                assert result.fallbacks == [name for name, n in result.raw_scores.items() if n % 2]
                assert result.labels.get("s") == self.run.label_of(result.output)
                for call, *_ in map(json.loads, result.explanations.values()):
                    assert call in self.run.scores.values()

    def teardown(self):
        try:
            if self.run.path.exists():
                assert fold(self.run.path) == fold(self.run.path, 0) == fold(self.run.path, 1)
            self.resume()
            fresh = self.evaluate(Model(self.folder / "fresh"))
            labels = {(r.key, r.repeat): self.run.label_of(r.output) for r in fresh.results()}
            evalckpt.label(fresh, "s", labels)
            assert evalckpt.open_run(self.run.path).summary() == fresh.summary()
            assert list(evalckpt.open_run(self.run.path).results()) == list(fresh.results())
        finally:
            shutil.rmtree(self.folder)


def examples_needed(within, dataset):
    """The scores all lie at the low end of their range, so the interval hardly depends on them."""
    needed = {7000: 2, 6000: 3}[within]
    return needed if needed <= len(dataset) else None


def made_by(record):
    """The call that made a record, and what it was for."""
    if record["kind"] == "output":
        return record["metadata"]["call"], tuple(record["output"])
    if record["kind"] == "step":
        return record["output"][0], tuple(record["output"][1:])
    if record["kind"] == "score":
        call, piece, answer, scorer = json.loads(record["explanations"][""])
        return call, (tuple(piece), answer, scorer)
    return None, None


def merged_from(path, views):
    merge(open_storage(path), views)
    return model_of(path)


def model_of(path):
    kinds = [map(made_by, records(path, kind)) for kind in ("step", "output", "score")]
    return Model(path, *({name: call for call, name in kind} for kind in kinds), has_gaps=True)


def check_nothing_is_lost(part, other, merged):
    """Where a part cannot tell what its rerun replaced, the other's work may be taken for that."""

    def is_safe(piece, call):
        return call not in other.replaced and not (other.has_gaps and slot(piece) in other.rerun)

    for piece, call in part.outputs.items():
        assert piece in merged.outputs or not is_safe(piece, call)
    for piece, call in part.steps.items():
        if piece not in part.outputs and is_safe(piece, call):
            assert piece in merged.outputs or piece in merged.steps
    for name in part.scores:
        if is_safe(name[0], part.outputs[name[0]]) and slot(name[0]) not in other.rescored:
            assert name in merged.scores


@in_parts(quick=6, slow=150)
def test_any_history_ends_like_a_fresh_run(part, histories, no_syncs):
    run_histories(History, part, histories, steps=30)
