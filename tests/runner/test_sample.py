"""`sample=N` works on a random part of the dataset, which depends on nothing but the keys."""

import asyncio
import itertools
import json
import sys
import weakref

import pandas
import pyglove as pg
import pytest

import evalckpt
from evalckpt.cli.main import main
from evalckpt.runner.plan import source
from evalckpt.store.sampling import sample_rank

ROWS = [{"id": n, "question": f"q{n}", "answer": n} for n in range(40)]
ORDER = sorted(range(40), key=sample_rank)


class Lazy:
    """A sequence that refills one dict."""

    def __init__(self, rows):
        self.rows, self.row = rows, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, number):
        self.row.update(self.rows[number])
        return self.row


any_dataset = pytest.mark.parametrize("kind", [list, iter, Lazy])


@pytest.fixture
def ask(tmp_path):
    """Evaluate, and return the ids of the examples that the task was called with."""

    def ask(rows=ROWS, name="run", **keywords):
        calls = []

        def task(row):
            calls.append(row["id"])
            return row["question"]

        keywords = {"key": "id", "version": 1} | keywords
        ask.run = evalckpt.evaluate(tmp_path / name, rows, task, **keywords)
        return calls

    return ask


@any_dataset
def test_a_larger_sample_contains_a_smaller_one_and_the_run_can_be_finished(ask, kind):
    assert ask(kind(ROWS), sample=5) == ORDER[:5]
    assert ask.run.state == "partial"
    assert [result.key for result in ask.run.results() if result.output] == sorted(ORDER[:5])
    assert ask(kind(ROWS), sample=5) == ask(kind(ROWS), sample=2) == []
    assert ask(kind(ROWS), sample=12) == ORDER[5:12]
    assert ask(kind(ROWS)) == sorted(ORDER[12:])
    assert ask.run.state == "complete"
    assert [result.output for result in ask.run.results()] == [row["question"] for row in ROWS]


def test_the_order_is_the_same_on_every_machine_and_in_every_release(ask):
    assert ask(sample=5) == [29, 20, 0, 22, 25]
    assert ask(name="text", key=lambda row: str(row["id"]), sample=5) == [14, 10, 31, 20, 3]


@pytest.mark.parametrize("key", ["id", "question", None])
def test_the_order_of_rows_and_the_kind_of_dataset_change_nothing(ask, key):
    datasets = [ROWS, ROWS[::-1], iter(ROWS[::-1]), Lazy(ROWS[::-1]), pandas.DataFrame(ROWS)]
    first, *others = [ask(rows, str(n), key=key, sample=7) for n, rows in enumerate(datasets)]
    assert len(first) == 7 and all(other == first for other in others)


@pytest.mark.parametrize("size", [0, 1, 40, 41, 10**30])
@any_dataset
def test_a_sample_may_be_empty_or_larger_than_the_dataset(ask, kind, size):
    assert ask(kind(ROWS), sample=size) == ORDER[:size]
    assert (ask.run.state == "complete") == (size >= 40)


@pytest.mark.parametrize("size", [-1, 0.1, 5.0, True, "5"])
def test_a_size_that_is_no_whole_number_is_refused(ask, path, size):
    with pytest.raises(evalckpt.BadInput, match="sample must be a whole number"):
        ask(sample=size)
    assert not path.exists()


@any_dataset
def test_the_sample_is_drawn_from_what_only_and_limit_leave(ask, kind):
    calls = ask(kind(ROWS), only=range(0, 40, 2), limit=10, sample=4)
    assert calls == [n for n in ORDER if n % 2 == 0 and n < 20][:4]


@any_dataset
def test_the_shards_of_a_sample_are_together_the_sample(ask, kind):
    shards = [ask(kind(ROWS), sample=12, shard=(index, 3)) for index in range(3)]
    assert all(shards) and sorted(itertools.chain(*shards)) == sorted(ORDER[:12])
    assert ask(kind(ROWS), sample=12) == []


@any_dataset
def test_the_repeats_of_an_example_come_together(ask, kind):
    assert ask(kind(ROWS), sample=2, repeats=2) == [n for n in ORDER[:2] for _ in range(2)]
    assert ask(kind(ROWS), sample=3, repeats=3) == ORDER[:2] + [ORDER[2]] * 3


@any_dataset
def test_a_rerun_redoes_the_sample_and_keeps_the_rest(ask, kind):
    ask(kind(ROWS))
    assert ask(kind(ROWS), sample=3, rerun=True) == ORDER[:3]
    assert ask.run.state == "complete"


@any_dataset
def test_an_edit_runs_again_only_inside_the_sample_and_is_never_shown_stale(ask, kind):
    ask(kind(ROWS), sample=6)
    edited = [row | {"question": "new"} if row["id"] in ORDER[2:6] else row for row in ROWS]
    assert ask(kind(edited), sample=4) == ORDER[2:4]
    assert {result.key for result in ask.run.results() if result.output} == set(ORDER[:4])


def test_an_endless_stream_is_sampled_up_to_its_limit(ask):
    def endless():
        return ({"id": n, "question": "q"} for n in itertools.count())

    assert ask(endless(), limit=40, sample=5) == ORDER[:5]
    assert ask(endless(), limit=40, sample=6) == ORDER[5:6]


def test_a_stream_that_breaks_costs_no_call_and_loses_no_result(ask, path):
    def breaking():
        yield from ROWS[:30]
        raise OSError("The connection was lost.")

    ask(iter(ROWS), sample=3)
    with pytest.raises(OSError, match="was lost"):
        ask(breaking(), sample=9)
    assert ask(iter(ROWS), sample=9) == ORDER[3:9]


def test_only_the_sample_of_a_stream_is_held_in_memory(ask):
    alive, most = weakref.WeakValueDictionary(), [0]

    class Attachment:
        def __deepcopy__(self, memo):
            return self

    def stream():
        for n in range(300):
            alive[n] = attachment = Attachment()
            most.append(len(alive))
            yield {"id": n, "question": "q", "attachment": attachment}

    assert len(ask(stream(), sample=5, inputs=["id", "question"])) == 5
    assert 5 <= max(most) < 12


@pytest.mark.parametrize("kind", [list, Lazy])
def test_a_sample_of_several_blocks_keeps_its_order_and_its_rows(ask, kind, monkeypatch):
    monkeypatch.setattr(source, "_FIRST_BLOCK", 2)
    assert ask(kind(ROWS), sample=35) == ORDER[:35]
    assert all(result.output in (None, f"q{result.key}") for result in ask.run.results())


@any_dataset
def test_a_dry_run_counts_the_sample(ask, kind, capsys):
    ask(kind(ROWS), sample=2)
    assert ask(kind(ROWS), sample=5, dry_run=True) == []
    assert "2 outputs to reuse, 3 to run (3 new)" in capsys.readouterr().out


def test_a_metric_covers_the_results_that_there_are(ask):
    metric = evalckpt.Metric(lambda results: sum(result.key for result in results), resamples=2)
    ask(sample=5, metrics={"total": metric})
    assert ask.run.metrics["total"].value == sum(ORDER[:5])


@any_dataset
def test_malformed_targets_refuse_a_sample_only_if_the_dataset_is_mostly_so(ask, kind):
    def with_bad(keys):
        return kind([row | {"answer": "none"} if row["id"] in keys else row for row in ROWS])

    scorers = {"right": evalckpt.Match("number", "answer")}
    assert ask(with_bad(ORDER[:3]), sample=4, scorers=scorers) == ORDER[:4]
    with pytest.raises(evalckpt.BadInput, match="cannot use 30 of the 40 targets"):
        ask(with_bad(ORDER[:30]), "other", sample=4, scorers=scorers)


def test_aevaluate_and_each_run_of_a_sweep_draw_the_same_sample(tmp_path):
    keywords = {"key": "id", "sample": 5, "workers": 3}
    configs = {"model": pg.oneof(["a", "b"])}
    runs = evalckpt.sweep(
        tmp_path / "all", iter(ROWS), lambda config: repr, config=configs, **keywords
    )
    run = asyncio.run(evalckpt.aevaluate(tmp_path / "one", ROWS, repr, **keywords))
    drawn = [{result.key for result in one.results() if result.output} for one in [*runs, run]]
    assert drawn == [set(ORDER[:5])] * 3


def test_the_command_draws_the_same_rows_for_each_model_and_a_resume_keeps_the_sample(
    tmp_path, monkeypatch, endpoint
):
    def asked(*command):
        before = len(endpoint.requests)
        assert main(list(command)) == 0
        prompts = [request["messages"][0]["content"] for request in endpoint.requests[before:]]
        return [min(prompt.split()) for prompt in prompts]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    for name, rows in {"a": ROWS[:12], "b": ROWS[11::-1]}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "b.toml").write_text('data = "b.jsonl"\nsample = 3\nprompt = "{question} {id}"')
    model = ["--base-url", endpoint.url, "--model"]
    flags = ["--data", "a.jsonl", "--prompt", "{id} {question}", "--sample", "3"]
    first = asked("run", "a", *flags, *model, "one")
    assert len(first) == 3 and asked("run", "b", "b.toml", *model, "two") == first
    for name in "ab":
        assert asked("resume", name) == []
        assert len(asked("resume", name, "--sample", "5")) == 2
        assert asked("resume", name) == []
        assert len(asked("resume", name, "--all")) == 7


@pytest.mark.parametrize("size", [None, 30])
@any_dataset
def test_until_goes_through_the_sample_order_and_a_sample_caps_it(ask, kind, size):
    def until(within):
        scorers = {"even": lambda row, output: row["id"] % 2 == 0}
        return ask(kind(ROWS), scorers=scorers, sample=size, until=evalckpt.Until(within=within))

    calls, decision = until(0.3), ask.run.decision
    assert calls == ORDER[: decision.n] and decision.n < decision.total == (size or 40)
    assert until(0.3) == [] and ask.run.decision == decision
    assert until(0.01) == ORDER[decision.n : size] and ask.run.decision is None
