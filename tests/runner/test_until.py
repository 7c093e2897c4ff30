"""`until` ends a run once its question is answered, with a decision that only the results fix."""

import asyncio
import json
import re
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pyglove as pg
import pytest
from statsmodels.stats.proportion import proportion_confint

import evalckpt
from evalckpt import BadInput, Until
from evalckpt.cli.main import main
from evalckpt.store.sampling import sample_rank
from tests.rigs.evals import records, snapshot, uninspected
from tests.rigs.processes import wait_until

pytestmark = pytest.mark.usefixtures("empty_project", "no_syncs")

ROWS = [{"id": n} for n in range(200)]
ORDER = sorted(range(200), key=sample_rank)
SCORERS = {"s": evalckpt.Scorer(uninspected(lambda row, output: output), version=1)}


def right(share):
    return lambda key: Random(f"{share} {key}").random() < share


def always(value):
    return lambda key: value


def failing(keys, otherwise, error=RuntimeError):
    def answer(key):
        if key in keys:
            raise error("no")
        return otherwise(key)

    return answer


class Runs:
    """Evaluates a function of the key, whose output is its score. `calls` has the last keys."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, answer, until=None, name="run", rows=ROWS, task=None, **keywords):
        self.calls = []

        def call(row):
            self.calls.append(row["id"])
            return answer(row["id"])

        keywords = {"key": "id", "version": 1, "scorers": SCORERS, "until": until} | keywords
        task = task(call) if task else call
        return evalckpt.evaluate(self.folder / name, rows, uninspected(task), **keywords)

    def against(self, answer, **keywords):
        return Until(against=self(answer, name="base", **keywords))

    def decision(self, name="run"):
        return evalckpt.open_run(self.folder / name).decision


@pytest.fixture
def ask(tmp_path):
    return Runs(tmp_path)


def without_time(text):
    """On a busy machine even instant calls add up to a second, which a decision then mentions."""
    return re.sub(r" \(about [\d.]+ s of call time\)| and [\d.]+ s of call time", "", text)


def as_async(call):
    async def task(row):
        await asyncio.sleep(0)
        return call(row)

    return task


def as_lists(call):
    return lambda rows: list(map(call, rows))


# The decision


@pytest.mark.parametrize(("share", "outcome"), [(0.9, "better"), (0.1, "worse")])
@pytest.mark.parametrize("task", [None, as_async])
def test_one_worker_stops_at_the_deciding_example(ask, capsys, share, outcome, task):
    until = ask.against(right(0.5))
    run = ask(right(share), until, task=task, rows=iter(ROWS))
    n = run.decision.n
    assert (run.decision.outcome, run.decision.total, run.decision.calls) == (outcome, 200, n)
    assert ask.calls == ORDER[:n] and n < 100 and run.state == "partial"
    sentence = (
        f"On 's', this run is {outcome} than {until.against.path}, decided after {n} of 200 "
        f"examples, which saved {200 - n} of 200 calls."
    )
    assert without_time(capsys.readouterr().err) == f"{sentence}\n"
    assert sentence in without_time(repr(run))


def test_the_sentence_has_the_dollars_saved(ask):
    run = ask(always(evalckpt.Output(True, usage={"usd": 0.5})), ask.against(always(False)))
    assert (run.decision.n, run.decision.usd_saved) == (9, 95.5)
    assert without_time(str(run.decision)).endswith("saved 191 of 200 calls (about $95.50).")


def test_workers_and_the_order_of_finishing_change_nothing(ask):
    until, answer = ask.against(right(0.5)), right(0.8)
    expected = ask(answer, until).decision

    def slow_if_wrong(key):
        time.sleep(0 if answer(key) else 0.005)
        return answer(key)

    with ThreadPoolExecutor(4) as pool:
        ways = [{"workers": 64}, {"executor": pool}, {"workers": 8, "task": as_async}]
        for number, way in enumerate([*ways, {"batch_size": 8, "workers": 2, "task": as_lists}]):
            run = ask(slow_if_wrong, until, str(number), **way)
            assert run.decision == expected
            assert run.decision.calls == len(ask.calls) == run.summary()["s"].n


def test_one_slow_example_holds_the_others_back(ask):
    def answer(key):
        if key == ORDER[0]:
            wait_until(lambda: len(ask.calls) >= 16)
            time.sleep(0.05)
        return True

    assert ask(answer, ask.against(always(False)), workers=4).decision.calls == 16


def test_all_of_many_workers_are_used_and_their_calls_are_kept(ask):
    until, together = ask.against(always(False)), threading.Barrier(128, timeout=60)
    run = ask(lambda key: key not in ORDER[:128] or together.wait() >= 0, until, workers=128)
    assert run.decision.n == 9 and run.decision.calls == run.summary()["s"].n >= 128


def test_calls_that_wait_for_the_rate_limit_are_not_made(ask):
    paid, is_used_up = [], threading.Event()

    def pay(key):
        paid.append(key)
        return evalckpt.Output(True, usage={"tokens": 1e6 if key == ORDER[5] else 1e-6})

    def answer(key):
        if key == ORDER[5]:  # This example decides. It uses up the rate once the next has begun.
            wait_until(lambda: ORDER[6] in ask.calls)
        elif key not in ORDER[:5]:
            is_used_up.wait()
        evalckpt.step("pay", pay, key)
        if key == ORDER[5]:
            is_used_up.set()
        return True

    # Under a rate the first call runs alone, so it must be one that waits for no other.
    ask(always(True), sample=3)
    run = ask(answer, Until(within=0.4), workers=2, rate={"tokens": 1})
    assert run.decision.calls == 6 and set(paid) == set(ORDER[3:6])


def test_a_tolerance_ends_a_run_that_is_as_good(ask, capsys):
    base = ask(right(0.5), name="base")
    assert ask(right(0.5), Until(against=base, tolerance=0.1)).decision.outcome == "no worse"
    assert ask(right(0.5), Until(against=base)).decision is None
    assert "The examples ran out before a decision: after 200" in capsys.readouterr().err


def test_within_ends_at_the_first_wilson_interval_that_is_narrow_enough(ask):
    decision = ask(right(0.5), Until(within=0.1)).decision

    def reach(n):
        yes = sum(map(right(0.5), ORDER[:n]))
        low, high = proportion_confint(yes, n, method="wilson")
        return max(high - yes / n, yes / n - low)

    assert decision.outcome == "precise"
    assert decision.n == next(n for n in range(1, 200) if reach(n) <= 0.1)
    assert decision.mean == pytest.approx(sum(map(right(0.5), ORDER[: decision.n])) / decision.n)


def test_within_holds_on_the_far_side_of_a_perfect_score(ask):
    score = ask(right(1.0), Until(within=0.05)).summary()["s"]
    assert score.mean == 1 and 0.95 <= score.low < 0.951


def test_a_mean_and_its_precision_have_the_digits_that_matter(ask, capsys):
    decision = ask(always(1234.5), Until(within=2, range=(1230, 1240))).decision
    assert "is known to within 2, at 1,234.5, decided" in str(decision)
    assert ask(lambda key: key % 2, Until(within=0.0686), "short").decision is None
    assert "is known to within 0.06864, not 0.0686." in capsys.readouterr().err


def test_a_decided_run_says_how_to_retry_a_failure_that_came_after_its_decision(ask, capsys):
    until = ask.against(always(False))
    ask(failing({ORDER[11]}, always(True)), sample=12)
    decision = ask(always(True), until).decision
    assert (decision.n, decision.failures, ask.calls) == (9, 0, [])
    assert "run once with sample=12 in place of until" in capsys.readouterr().err
    ask(always(True), sample=12)
    assert ask.calls == [ORDER[11]] and not ask(always(True), until).errors()
    assert "failures again" not in capsys.readouterr().err


@pytest.mark.parametrize("baseline", ["base", "base.csv"])
def test_in_a_copied_project_a_decision_follows_the_copy_of_its_baseline(tmp_path, baseline):
    first, second = Runs(tmp_path / "first"), Runs(tmp_path / "second")

    def set_baseline(project, answer):
        project(answer, name="base", rerun=True).export(project.folder / "base.csv")

    set_baseline(first, always(False))
    first(always(True), Until(against=first.folder / baseline))
    shutil.copytree(first.folder, second.folder)
    shutil.copytree(first.folder / "run", tmp_path / "alone" / "run")
    set_baseline(first, always(True))
    assert second.decision().outcome == "better"
    assert first.decision() is None and Runs(tmp_path / "alone").decision() is None
    set_baseline(first, always(False))
    set_baseline(second, always(True))
    assert second.decision() is None


def test_equal_values_at_the_start_do_not_end_a_run(ask):
    assert ask(always(7), Until(within=0.5, range=(0, 10))).decision.n == 50


def test_an_example_with_repeats_is_one_observation(ask):
    decision = ask(always(True), ask.against(always(False)), repeats=3).decision
    assert (decision.n, decision.calls, decision.calls_saved) == (9, 27, 573)


def test_the_score_is_the_first_unless_it_is_named_and_may_point_down(ask):
    judge = evalckpt.Scorer(
        uninspected(lambda row, output: {"z": output, "cost": 10 * output}),
        version=1,
        lower_is_better=["cost"],
    )
    scorers = {"judge": judge, **SCORERS}
    base = ask(always(0), name="base", scorers=scorers)
    for until, score, outcome in [
        (Until(against=base), "judge.z", "better"),
        (Until(within=0.4), "judge.z", "precise"),
        (Until(against=base, score="judge.cost", range=(0, 10)), "judge.cost", "worse"),
    ]:
        decision = ask(always(1), until, scorers=scorers).decision
        assert (decision.score, decision.outcome) == (score, outcome)
    with pytest.raises(BadInput, match=r"No result has the score 'judge\.y'"):
        ask(always(1), Until(within=0.2, score="judge.y"), scorers=scorers)


# Failures


@pytest.mark.parametrize(
    "answer",
    [
        failing(ORDER[1:], always(True)),
        failing(ORDER[1:], always(True), evalckpt.GiveUp),
        lambda key: key == ORDER[0] or None,
        lambda key: key == ORDER[0] or "no score",
    ],
)
def test_a_result_with_no_score_counts_as_the_worst_and_is_not_tried_again(ask, answer):
    until = ask.against(always(True))
    decision = ask(answer, until).decision
    assert (decision.outcome, decision.n, decision.failures) == ("worse", 10, 9)
    assert "9 failed or unscored results counted as the worst score" in str(decision)
    assert ask(always(True), until).decision == decision and not ask.calls


def test_failures_can_be_tried_again_in_the_way_that_is_said(ask, capsys):
    until = ask.against(always(True))
    ask(failing(ORDER, None), until)
    assert "run once with sample=9 in place of until" in capsys.readouterr().err
    assert ask(always(True), sample=9).decision is None and len(ask.calls) == 9


@pytest.mark.parametrize("value", [True, False])
def test_a_baselines_failures_decide_nothing(ask, value):
    until = ask.against(failing(ORDER[1:], always(value)), max_errors=999)
    assert ask(always(value), until).decision is None


# Baselines


def test_only_what_the_baseline_has_finished_unchanged_is_run(ask, capsys):
    until = ask.against(always(False), only=ORDER[::2])
    rows = [row | {"edited": 1} if row["id"] == ORDER[0] else row for row in ROWS]
    decision = ask(always(True), until, rows=rows).decision
    assert ask.calls == ORDER[2:20:2] and decision.total == 99
    assert "Leaving out 101 examples" in capsys.readouterr().err


@pytest.mark.parametrize("is_path", [False, True])
def test_the_baseline_may_be_an_earlier_revision(ask, path, is_path):
    first = ask(always(False))
    until = Until(against=f"{path}@1" if is_path else first)
    decision = ask(always(True), until, version=2, on_change="update").decision
    assert (decision.outcome, decision.against) == ("better", f"{path}@1")
    assert ask(always(True), until, version=2).decision == decision and not ask.calls
    with pytest.raises(BadInput, match="cannot be compared with itself"):
        ask(always(True), Until(against=path), version=2)


def test_a_decision_says_that_it_rests_on_kept_outputs(ask, path):
    ask(right(0.9))
    until = Until(against=f"{path}@1", tolerance=0.2)
    decision = ask(always(False), until, version=2, on_change="keep").decision
    assert not ask.calls and decision.earlier_outputs == decision.n
    assert f"rests on {decision.n} outputs kept from earlier settings" in str(ask.decision())


def test_kept_outputs_of_a_stopped_run_still_get_the_sequential_test(ask):
    until = ask.against(right(0.3))
    ask(always(True), until)
    kept = ask(always(True), version=2, on_change="keep", limit=0)
    assert evalckpt.compare(until.against, kept).scores["s"].test == "sequential"
    assert [row.stopped_early for row in kept.history()] == [True, True]
    finished = ask(always(True), version=2)
    assert evalckpt.compare(until.against, finished).scores["s"].test == "McNemar"


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_the_baseline_may_be_a_table_and_must_stay_the_same(ask, tmp_path, suffix):
    table, keys = tmp_path / f"base.{suffix}", {"key": lambda row: f"{row['id']:04}"}
    base = ask(right(0.5), name="base", **keys)
    base.export(table, columns=["key", "status", "score"])
    decision = ask(right(0.9), Until(against=table), **keys).decision
    assert decision.n == ask(right(0.9), Until(against=base), "other", **keys).decision.n
    ask(right(0.6), name="new", **keys).export(table)
    assert ask.decision() is None


def test_a_different_scorer_is_pointed_out(ask, capsys):
    until = ask.against(always(False))
    ask(always(True), until, scorers={"s": evalckpt.Scorer(SCORERS["s"].function, version=2)})
    assert "The scorer 's' is not the same as in the baseline" in capsys.readouterr().err


def test_a_baseline_that_cannot_serve_is_refused_before_any_call(ask, tmp_path):
    for against, message in [
        (tmp_path / "absent", "absent"),
        (ask(always(1), name="a", scorers={"t": SCORERS["s"]}), "has no score 's'. It has: t"),
        (ask(always(1), name="b", key=lambda row: str(row["id"])), "no key is in both"),
        (ask(always(0.5), name="c"), r"neither 0 nor 1.*Until\(range="),
        (ask(always(1), name="d", limit=0), "no scored result yet"),
    ]:
        with pytest.raises(evalckpt.EvalckptError, match=message):
            ask(always(True), Until(against=against))
        assert not ask.calls


@pytest.mark.parametrize("span", [None, (0, 2)])
def test_a_score_out_of_range_stops_the_run_and_loses_nothing(ask, span):
    with pytest.raises(BadInput, match="This run has 3 for 's'"):
        ask(always(3), Until(within=0.3, range=span), workers=4)
    paid = set(ask.calls)
    assert ask(always(3), Until(within=0.3, range=(0, 5))).decision and paid.isdisjoint(ask.calls)


@pytest.mark.parametrize(
    "question",
    [
        {},
        {"within": 0},
        {"within": 3, "range": (0, 3)},
        {"within": "0.1"},
        {"within": float("nan")},
        {"within": 0.1, "against": "a"},
        {"within": 0.1, "range": (1, 1)},
        {"within": 0.1, "range": 5},
        {"within": 0.1, "score": 1},
        {"tolerance": 0.1},
        {"against": "a", "tolerance": -0.1},
        {"against": 5},
        {"best": "yes"},
    ],
)
def test_a_question_that_makes_no_sense_is_refused(question):
    with pytest.raises(BadInput, match="Until"):
        Until(**question)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"until": 0.1}, "must be an evalckpt.Until"),
        ({"until": Until(best=True)}, "in a sweep"),
        ({"until": Until(within=0.1, score="t")}, "The scorers are: s"),
        ({"shard": (0, 2)}, "cannot be split into shards"),
        ({"scorers": None}, "Name the scorers"),
    ],
)
def test_a_question_that_the_run_cannot_answer_is_refused(ask, path, keywords, message):
    with pytest.raises(BadInput, match=message):
        ask(always(True), **{"until": Until(within=0.1)} | keywords)
    assert not path.exists()


# The stored decision


def test_a_resume_writes_nothing_and_another_question_starts_from_the_saved_results(ask, path):
    narrow = ask(right(0.5), Until(within=0.1)).decision
    before = snapshot(path / "log")
    assert ask(right(0.5), Until(within=0.1)).decision == narrow
    assert snapshot(path / "log") == before
    assert ask(right(0.5), Until(within=0.4)).decision.n < narrow.n and not ask.calls
    assert ask(right(0.5), Until(within=0.09)).decision and ask.calls[0] == ORDER[narrow.n]


def test_a_run_without_until_is_finished_and_has_no_decision(ask):
    for calls in (194, 0):
        assert ask(always(True), Until(within=0.4)).decision.n == 6
        assert ask(always(True)).decision is None and len(ask.calls) == calls


def test_a_decision_is_not_shown_once_its_results_have_changed(ask, path):
    until, yes = ask.against(always(False)), always(True)
    first = next(key for key in range(200, 9999) if sample_rank(key) < sample_rank(ORDER[0]))
    changes = [
        {"version": 2, "on_change": "restart", "limit": 0},
        {"scorers": {"s": evalckpt.Scorer(SCORERS["s"].function, version=2)}, "sample": 9},
        {"rerun": True, "sample": 1},
        {"rows": [row | {"edited": 1} for row in ROWS], "limit": 0},
        {"rows": [*ROWS, {"id": first}], "limit": 0},
    ]
    for number, change in enumerate(changes):
        assert ask(yes, until, str(number)).decision
        assert ask(yes, name=str(number), **change).decision is None
    assert ask.decision("0@1").outcome == "better"

    run = ask(yes, until)
    assert run.filter(lambda result: True).decision is None
    assert ask(yes, rows=[*ROWS, {"id": -1}], limit=0).decision == run.decision
    (log, *_) = sorted(path.glob("log/*"))
    log.write_bytes(log.read_bytes().replace(b'"output":true', b'"output":TRUE', 1))
    assert ask.decision() is None
    assert ask(yes, until).decision == run.decision and ask.calls == ORDER[:1]


def test_a_changed_baseline_hides_the_decision_and_a_removed_one_does_not(ask, tmp_path):
    ask(always(True), ask.against(always(False)))
    ask(always(True), name="base", rerun=True, sample=1)
    assert ask.decision() is None
    shutil.rmtree(tmp_path / "base")
    assert ask.decision().outcome == "better"


def test_a_decision_survives_a_merge_and_a_prune_if_its_results_do(ask, path, tmp_path):
    ask(always(False))
    decision = ask(always(True), Until(against=f"{path}@1"), version=2, on_change="update").decision
    shutil.copytree(path, tmp_path / "finished")
    ask(always(True), name="finished", version=2)
    for name, command, expected in [
        ("a", ["merge", "OUT", path], decision),
        ("b", ["prune", path, "OUT", "--keep", "1"], decision),
        ("c", ["prune", path, "OUT", "--forget", ORDER[0]], None),
        ("d", ["merge", "OUT", path, tmp_path / "finished"], None),
    ]:
        assert main([str(tmp_path / name if word == "OUT" else word) for word in command]) == 0
        assert ask.decision(name) == expected


@pytest.mark.parametrize("lost", [b"x-decision", b"end"])
def test_a_kill_after_the_deciding_result_costs_no_call(ask, path, lost):
    until = ask.against(always(True))
    decision = ask(failing(ORDER[:2], always(False)), until).decision
    for file in [*path.glob("log/*"), *path.glob("copies/*")]:
        data = file.read_bytes()
        file.write_bytes(data[: data.rindex(b"\n", 0, data.index(b'"kind":"%b"' % lost)) + 1])
    assert evalckpt.open_run(path).state == "interrupted"
    run = ask(always(True), until)
    assert (run.decision, run.state, ask.calls) == (decision, "partial", [])


@pytest.mark.slow
def test_a_killed_run_reaches_the_same_decision(ask, script):
    script.write(
        """
        from random import Random

        def task(row):
            note(row["id"])
            time.sleep(0.01 if sys.argv[1:] else 0)
            return Random(f"0.5 {row['id']}").random() < 0.5

        rows, until = [{"id": n} for n in range(200)], evalckpt.Until(within=0.1)
        scorers = {"s": lambda row, output: output}
        evalckpt.evaluate(
            "killed", rows, task, scorers=scorers, key="id", version=1, workers=4, until=until
        )
        """
    )
    script.kill_at(script.start("slowly"), 30)
    script.run()
    assert ask.decision("killed") == ask(right(0.5), Until(within=0.1)).decision
    assert len(script.calls) <= ask.decision("killed").calls + 4


# With other features


def test_a_sample_is_a_cap_and_a_budget_stops_the_run_only_before_the_decision(ask):
    paid = always(evalckpt.Output(True, usage={"usd": 1}))
    until = ask.against(always(False))
    assert ask(paid, until, sample=3).decision is None and len(ask.calls) == 3
    with pytest.raises(evalckpt.RunStopped):
        ask(paid, until, budget={"usd": 5})
    assert ask(paid, until, budget={"usd": 9}).decision.calls == 9


def test_a_dry_run_says_whether_the_question_is_answered(ask, path, capsys):
    ask(always(True), Until(within=0.4), dry_run=True)
    assert "ends sooner if" in capsys.readouterr().out and not path.exists()
    ask(always(True), Until(within=0.3))
    ask(always(True), Until(within=0.4), dry_run=True)
    assert "there is nothing to run" in capsys.readouterr().out
    assert len(records(path, "x-decision")) == 1


def test_each_rerun_decides_anew_and_metrics_cover_what_ran(ask):
    keywords = {"metrics": {"size": evalckpt.Metric(len, resamples=2)}, "rerun": True}
    for _ in range(3):
        run = ask(always(True), Until(within=0.4), **keywords)
        assert run.decision.n == run.metrics["size"].value == len(ask.calls) == 6
    assert ask(always(True), Until(within=0.4), rescore=True).decision.n == 6 and not ask.calls


def test_a_long_list_is_given_in_rounds(ask):
    run = ask(always(True), Until(within=0.4), task=as_lists, batch_size=1000)
    assert run.decision.n == 6 and sorted(ask.calls) == sorted(ORDER[:100])


@pytest.mark.parametrize("wait", [True, False])
def test_a_batch_api_is_given_rounds(path, provider, wait):
    chat = evalckpt.Chat("m", prompt="q{id}", base_url=provider.url, batch=True)
    keywords = {"scorers": {"s": lambda row, output: row["id"] % 2}, "key": "id", "wait": wait}
    rows, until = [{"id": n} for n in range(500)], Until(within=0.09)
    runs = (evalckpt.evaluate(path, rows, chat, until=until, **keywords) for _ in range(20))
    run = next(run for run in runs if run.decision)
    assert 100 < run.decision.n < 200 and run.decision.calls == 200
    assert list(provider.submitted().values()) == [1] * 200


def test_each_run_of_a_sweep_stops_by_itself(ask, tmp_path):
    runs = evalckpt.sweep(
        tmp_path / "sweep",
        ROWS,
        lambda config: lambda row: config["answer"],
        config={"answer": pg.oneof([0, 1])},
        until=ask.against(right(0.5)),
        scorers=SCORERS,
        key="id",
        workers=4,
    )
    assert [run.decision.outcome for run in runs] == ["worse", "better"]


def test_a_run_in_a_bucket_stops_and_keeps_its_decision(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    keywords = {"scorers": SCORERS, "until": Until(within=0.4), "workers": 2}
    run = evalckpt.evaluate(url, ROWS, lambda row: True, **keywords)
    assert run.decision.n == 6 and evalckpt.open_run(url).decision == run.decision


def test_the_command_keeps_its_question_until_it_is_replaced_or_dropped(
    ask, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    ask(always(0), name="base", scorers={"size": SCORERS["s"]})
    (tmp_path / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    (tmp_path / "sized.py").write_text(
        "def task(row): return 2\ndef size(row, output): return output\n"
    )
    (tmp_path / "eval.toml").write_text(
        'data = "rows.jsonl"\nkey = "id"\ntask = "sized.py:task"\nscorer = "sized.py:size"\n'
        '[until]\nagainst = "base"\nrange = [0, 2]\n'
    )
    for command, outcome, done in [
        ("run run eval.toml", "better", 9),
        ("resume run", "better", 9),
        ("status run", "better", 9),
        ("resume run --until-within 0.2 --until-range 0 4", "precise", 35),
        ("resume run", "precise", 35),
        ("resume run --no-until", None, 200),
        ("resume run", None, 200),
    ]:
        assert main([*command.split(), "--json"]) == 0
        shown = json.loads(capsys.readouterr().out)
        assert (shown["decision"] or {}).get("outcome") == outcome
        assert shown["counts"]["done"] == done
