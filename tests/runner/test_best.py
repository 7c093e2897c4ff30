"""`Until(best=True)` in sweeps and suites."""

import json
import shutil
import time
from collections import Counter
from contextlib import suppress
from contextvars import ContextVar
from random import Random

import pyglove as pg
import pytest

import evalckpt
from evalckpt import Until
from evalckpt.analysis.elimination import Elimination
from evalckpt.cli.main import main
from evalckpt.errors import BadInput, RunStopped
from evalckpt.store.sampling import sample_rank

pytestmark = pytest.mark.usefixtures("empty_project", "no_syncs")

SIZE = 120
ORDER = sorted(range(SIZE), key=sample_rank)
SKILLS = {"good": 0.95, "fair": 0.55, "poor": 0.1, "weak": 0.3, "twin": 0.95}
MODELS = ("fair", "good", "poor")
WORLD = ContextVar("world")  # out of the sight of inspection
LOADED = None


def is_right(model, number):
    return Random(f"{model}{number}").random() < SKILLS[model]


def correct(example, output):
    return output


def make_task(config):
    return lambda example: WORLD.get().ask(config["model"], example["id"])


def ideal(models):
    """Return each model's outcome and number of examples, from the elimination alone."""
    elimination = Elimination(models)
    for number in ORDER:
        if not elimination.best:
            elimination.add({model: is_right(model, number) for model in models})
    beaten = {model: ("beaten", defeat.n) for model, defeat in elimination.beaten.items()}
    return dict.fromkeys(models) | beaten | {elimination.best: ("best", elimination.n)}


def outcomes(runs):
    return {r.config["model"]: r.decision and (r.decision.outcome, r.decision.n) for r in runs}


class World:
    def __init__(self, path):
        self.path, self.calls, self.answer = path, [], is_right

    def ask(self, model, number):
        self.calls.append((model, number))
        evalckpt.current().add_usage(usd=1)
        return self.answer(model, number)

    def sweep(self, models=MODELS, examples=None, make=make_task, config=None, **keywords):
        self.calls.clear()
        return evalckpt.sweep(
            self.path,
            examples or [{"id": n} for n in range(SIZE)],
            make,
            config={"model": pg.oneof(list(models)), **(config or {})},
            **{"scorers": {"correct": correct}, "key": "id", "until": Until(best=True)} | keywords,
        )

    def open(self, model):
        return evalckpt.open_run(self.path / f"model={model}")


@pytest.fixture
def world(path):
    token = WORLD.set(world := World(path))
    yield world
    WORLD.reset(token)


def test_the_beaten_are_dropped_with_few_extra_calls_and_a_resume_does_nothing(world, capsys):
    expected, runs = ideal(MODELS), world.sweep()
    assert outcomes(runs) == expected and expected["good"][0] == "best"
    assert len(world.calls) == len(set(world.calls)) <= 1.2 * sum(n for _, n in expected.values())
    assert {r.config["model"]: r.decision.calls for r in runs} == Counter(m for m, _ in world.calls)
    assert capsys.readouterr().err.splitlines() == [
        f"{run.path}: {run.decision}" for run in map(world.open, ("poor", "fair", "good"))
    ]
    files = sorted(world.path.rglob("log/*"))
    assert len(files) < 40
    assert [run.decision for run in world.sweep()] == [run.decision for run in runs]
    assert world.calls == [] and sorted(world.path.rglob("log/*")) == files
    assert all(r.state == "complete" and not r.decision for r in world.sweep(until=None))


@pytest.mark.parametrize("keywords", [{"workers": 2}, {"workers": 32}, {"overlap": False}])
def test_the_decisions_do_not_depend_on_workers_or_the_order_of_finishing(world, keywords):
    world.answer = lambda m, n: is_right(m, n) or time.sleep(0.001) or False
    assert outcomes(world.sweep(MODELS[::-1], **keywords)) == ideal(MODELS)
    assert len(world.calls) == len(set(world.calls)) < SIZE * 1.5


def test_a_task_that_reads_what_make_task_sets_gets_its_own_value_in_each_round(world):
    def load(config):
        global LOADED
        LOADED = config["model"]
        return lambda example: WORLD.get().ask(LOADED, example["id"])

    assert outcomes(world.sweep(make=load, workers=16)) == ideal(MODELS)


def test_an_added_model_reopens_the_contest_and_pays_only_for_what_is_new(world):
    world.sweep(("good", "poor"))
    before = set(world.calls)
    assert outcomes(world.sweep(models := ("good", "poor", "weak"))) == ideal(models)
    assert before.isdisjoint(world.calls) and len(world.calls) < 50


def test_when_the_examples_run_out_the_tied_runs_are_named_and_have_no_decision(world, capsys):
    world.sweep(("good", "poor"))
    runs = world.sweep(("good", "poor", "twin"), sample=30)
    assert [run.decision and run.decision.outcome for run in runs] == [None, "beaten", None]
    (said,) = [line for line in capsys.readouterr().err.splitlines() if "ran out" in line]
    assert said.endswith(f"still tied on 'correct': {runs[0].path}, {runs[2].path}.")


@pytest.mark.parametrize("changed", ["good", "poor"])
def test_a_changed_result_in_a_rival_voids_the_decision(world, changed):
    world.sweep(models := ("good", "poor"))
    world.answer = lambda model, number: not is_right(model, number)
    world.sweep([changed], until=None, only=ORDER[:1], rerun=True)
    assert [world.open(model).decision for model in models] == [None, None]
    assert world.sweep(models)[0].decision.outcome == "best"


def test_tasks_that_share_keys_have_a_contest_each(world):
    def examples(config):
        return ({"id": n, "task": config["task"]} for n in range(SIZE))

    def make(config):
        task = make_task(config)
        return lambda example: task(example) == (example["task"] == "plain")

    config = {"task": pg.oneof(["plain", "opposite"])}
    runs = world.sweep(("good", "poor"), examples, make, config, workers=2)
    best = [tuple(run.config.values()) for run in runs if run.decision.outcome == "best"]
    assert best == [("good", "plain"), ("poor", "opposite")]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"models": ["good"]}, "needs several runs"),
        ({"examples": lambda c: [{"id": 0, "prompt": c["model"]}]}, "no such rival for .*=fair"),
        (
            {
                "examples": [{"id": 0, "hint": 1}],
                "key": None,
                "inputs": lambda c: ["id"] if c["model"] == "good" else ["id", "hint"],
            },
            "same dataset as another run, but other keys",
        ),
        ({"shard": (0, 2)}, "cannot be split into shards"),
    ],
)
def test_runs_that_cannot_be_compared_are_refused_before_any_call(world, keywords, message):
    with pytest.raises(BadInput, match=message):
        world.sweep(**keywords)
    assert world.calls == []


def test_a_graded_score_needs_its_range_and_may_be_better_when_lower(world):
    loss = evalckpt.Scorer(lambda example, output: 5 - 5 * output, lower_is_better=True)
    keywords = {"models": ("good", "poor"), "scorers": lambda config: {"loss": loss}}
    with pytest.raises(BadInput, match=r"The run .* has 5.* for 'loss'.*range"):
        world.sweep(**keywords)
    before = set(world.calls)
    runs = world.sweep(**keywords, until=Until(best=True, range=(0, 5)))
    assert outcomes(runs) == ideal(("good", "poor")) and before.isdisjoint(world.calls)


def test_a_failure_is_the_worst_score_and_is_not_tried_again_in_each_round(world):
    world.answer = lambda model, number: is_right(model, number) or 1 / 0
    runs = world.sweep(models := ("good", "weak"))
    assert outcomes(runs) == ideal(models) and len(world.calls) == len(set(world.calls))
    assert runs[1].decision.failures > 5
    assert outcomes(world.sweep(models)) == ideal(models) and world.calls == []


def test_a_stopped_run_halts_its_contest_and_a_resume_tries_its_failures_again(world):
    world.answer = lambda m, n: 1 / 0 if m == "good" and n in ORDER[6:] else is_right(m, n)
    with pytest.raises(RunStopped, match="1 of 3 runs stopped"):
        world.sweep(max_errors=3)
    assert Counter(model for model, _ in world.calls)["good"] == 9 and len(world.calls) < 40
    world.answer = is_right
    assert outcomes(world.sweep()) == ideal(MODELS)


def test_nothing_is_paid_or_forgotten_while_a_rival_cannot_be_opened(world):
    world.sweep(("good", "poor"))
    with pytest.raises(ZeroDivisionError):
        world.sweep(make=lambda config: 1 / 0 if config["model"] == "fair" else make_task(config))
    assert world.calls == []


def test_a_rerun_makes_each_needed_call_once_and_metrics_are_computed_at_the_end(world):
    world.sweep(models := ("good", "poor"))
    first = list(world.calls)
    for _ in range(2):
        runs = world.sweep(models, rerun=True, metrics={"size": len})
        assert outcomes(runs) == ideal(models) and world.calls == first
    assert runs[0].metrics["size"].value == len(first) / 2


def test_repeats_and_lists_give_one_observation_for_each_example(world):
    def make(config):
        return lambda examples: [is_right(config["model"], one["id"]) for one in examples]

    models = ("good", "poor")
    assert outcomes(world.sweep(models, make=make, batch_size=8, repeats=2)) == ideal(models)


def test_a_dry_run_calls_and_writes_nothing(world, capsys):
    world.sweep(dry_run=True)
    assert capsys.readouterr().out.count("ends sooner if") == 3
    assert world.calls == [] and not world.path.exists()


def test_a_question_about_one_run_is_asked_of_each_even_if_scorers_depend_on_the_config(world):
    runs = world.sweep(until=Until(within=0.3), scorers=lambda config: {"correct": correct})
    assert [run.decision.outcome for run in runs] == ["precise"] * 3


@pytest.mark.slow
def test_a_batch_api_gets_large_rounds_and_no_request_twice(world, provider):
    def make(config):
        model = config["model"]
        return evalckpt.Chat(model, prompt=model + "{id}", base_url=provider.url, batch=True)

    def scorers(config):
        return {"correct": lambda example, output: is_right(config["model"], example["id"])}

    models = ("good", "poor")
    sweeps = (world.sweep(models, make=make, scorers=scorers, wait=False) for _ in range(20))
    assert next(filter(lambda found: all(found.values()), map(outcomes, sweeps))) == ideal(models)
    assert list(provider.submitted().values()) == [1] * 200


def test_runs_in_a_bucket_keep_their_decisions(world, tmp_path):
    world.path = f"memory://{tmp_path.name}"
    world.sweep(models := ("good", "poor"))
    assert outcomes(evalckpt.find_runs(world.path)) == ideal(models)


def test_a_suite_has_a_contest_for_each_dataset_and_a_resume_keeps_the_question(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    rows = (json.dumps({"id": n, "yes": "yes", "no": "no"}) for n in range(30))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    (tmp_path / "rivals.py").write_text("def yes(row): return 'yes'\ndef no(row): return 'no'\n")
    (tmp_path / "suite.toml").write_text(
        'data = "rows.jsonl"\nkey = "id"\nscorer = "exact"\n'
        '[models.yes]\ntask = "rivals.py:yes"\n[models.no]\ntask = "rivals.py:no"\n'
        '[datasets.yes]\ntarget = "yes"\n[datasets.no]\ntarget = "no"\n'
    )
    for command in ("run suite suite.toml --until-best --progress", "resume suite"):
        assert main([*command.split(), "--json"]) == 0
        runs = json.loads(capsys.readouterr().out)["runs"]
        assert [run["decision"]["outcome"] for run in runs] == ["best", "beaten", "beaten", "best"]
        assert [run["counts"]["done"] for run in runs] == [12] * 4
    assert main(["resume", runs[0]["path"]]) == 2
    said = capsys.readouterr().err
    assert f"evalckpt resume {tmp_path / 'suite'}" in said and "--no-until" in said
    assert main(["resume", runs[0]["path"], "--no-until"]) == 0
    assert evalckpt.open_run(runs[0]["path"]).state == "complete"


def copy_as_a_kill_would_leave_it(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*lock*"))


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_history_of_kills_stops_and_other_rivals_ends_with_the_same_decisions(world, seed):
    random, paid = Random(seed), []
    for number, stop in enumerate(random.sample(["kill", "interrupt", "budget", "sample"], 4)):
        last, killed = random.randrange(1, 14), world.path.with_name(f"killed-{number}")

        def answer(model, key, stop=stop, last=last, killed=killed):
            if stop in ("kill", "interrupt") and len(world.calls) == last:
                world.calls.pop()
                if stop == "kill":
                    copy_as_a_kill_would_leave_it(world.path, killed)
                raise KeyboardInterrupt
            return is_right(model, key)

        world.answer = answer
        keywords = {
            "budget": {"budget": {"usd": len(paid) + last}, "workers": random.choice([1, 4])},
            "sample": {"sample": last, "workers": random.choice([1, 4])},
        }.get(stop, {"overlap": random.random() < 0.5})
        with suppress(KeyboardInterrupt, RunStopped):
            world.sweep(random.sample([*MODELS, "weak"], 3), **keywords)
        world.path = killed if killed.exists() else world.path
        paid += world.calls
    world.answer = is_right
    assert outcomes(world.sweep(workers=random.choice([1, 4]))) == ideal(MODELS)
    assert len(paid + world.calls) == len({*paid, *world.calls})


def test_tasks_with_the_same_examples_each_have_a_best_run(world):
    runs = world.sweep(config={"task": pg.oneof(["x", "y"])})
    best = [run.config for run in runs if run.decision.outcome == "best"]
    assert best == [{"model": "good", "task": "x"}, {"model": "good", "task": "y"}]


@pytest.mark.parametrize("budget", [5, 20, 45, 70])
def test_a_search_that_the_budget_stopped_never_stars_the_worst_run(world, budget):
    with pytest.raises(RunStopped):
        world.sweep(("poor", "good", "twin"), budget={"usd": budget})
    board = evalckpt.find_runs(world.path).table()
    assert "poor" not in board.best and "use `until`" not in repr(board)
    assert board.best or "No row is starred" in repr(board)


def test_a_beaten_run_has_no_star_even_if_it_is_the_only_one_with_a_mean(world):
    world.sweep(("good", "poor"))
    shutil.rmtree(world.path / "model=good")
    assert world.open("poor").decision.outcome == "beaten"
    assert evalckpt.find_runs(world.path).table().best == []


def test_the_winners_of_separate_searches_name_their_rivals_and_are_not_both_shown(world):
    def shown():
        board = evalckpt.find_runs(world.path).table()
        cells = {row["name"]: row["cells"]["correct"] for row in board._as_json()}
        return board, [name for name, cell in cells.items() if cell["decision"] == "best"]

    good, poor = world.sweep(("good", "poor"))
    assert good.decision.rivals == (poor.path,) and shown()[1] == ["good"]
    assert f"is the best, ahead of {poor.path}, decided" in repr(world.open("good"))
    world.sweep(("fair", "weak"), sample=8)
    assert shown()[1] == []
    assert world.sweep(("fair", "poor"))[0].decision.outcome == "best"
    board, winners = shown()
    assert winners == [] and "each the best only in a separate search" in repr(board)


def test_the_winner_says_that_its_rivals_results_failed(world):
    world.answer = lambda model, number: is_right(model, number) / (model != "good")
    fair, good = world.sweep(("fair", "good"), max_errors=None)
    assert (fair.decision.outcome, fair.decision.failures) == ("best", 0)
    assert fair.decision.rival_failures == good.decision.failures == good.decision.n
    assert f"its rivals had {good.decision.n} failed or unscored results" in str(fair.decision)
