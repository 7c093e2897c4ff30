"""The runs of a sweep share their workers, limits and display, and not their troubles."""

import asyncio
import json
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pyglove as pg
import pytest

import evalckpt
from evalckpt.cli.main import main
from tests.rigs.endpoint import reply
from tests.rigs.gsm8k import SIZE
from tests.rigs.processes import finish

MODEL = None


def config(*models, **more):
    return {"model": pg.oneof(list(models)), **more}


class Gauge:
    def __init__(self):
        self.now = self.most = 0
        self._lock = threading.Lock()

    def add(self, change):
        with self._lock:
            self.now += change
            self.most = max(self.most, self.now)


def test_tasks_by_models_is_one_call(path):
    data = {"sums": [{"q": 1, "a": 2}, {"q": 2, "a": 5}], "words": [{"q": "x", "a": "xx"}]}

    def sweep():
        return evalckpt.sweep(
            path,
            lambda config: iter(data[config["task"]]),
            lambda config: lambda row: row["q"] * config["model"],
            config=config(2, 3, task=pg.oneof(list(data))),
            scorers=lambda config: {config["task"]: lambda row, output: output == row["a"]},
            metrics=lambda config: {"size": len},
        )

    runs = sweep()
    assert runs.table().to_pandas()["mean"].to_dict() == {"2": 0.75, "3": 0}
    assert [run.metrics["size"].value for run in runs] == [2, 1, 2, 1]
    assert [run.recovery.restored for run in sweep()] == [2, 1, 2, 1]


@pytest.mark.parametrize("kind", ["threads", "async", "executor", "lists"])
def test_a_slow_tail_leaves_no_worker_idle_and_the_workers_are_never_exceeded(path, kind):
    gauge, last_has_begun = Gauge(), threading.Event()

    def make_task(config):
        def task(n):
            gauge.add(1)
            if config["model"] == "c":
                last_has_begun.set()
            is_tail = (config["model"], n) == ("a", 0)
            has_waited = last_has_begun.wait(20) if is_tail else not time.sleep(0.002)
            gauge.add(-1)
            return has_waited

        async def awaited(n):
            return await asyncio.to_thread(task, n)

        return {"async": awaited, "lists": lambda some: [task(some[0])]}.get(kind, task)

    with ThreadPoolExecutor(8) as pool:
        more = {"executor": {"executor": pool}, "lists": {"batch_size": 1}}.get(kind, {})
        runs = evalckpt.sweep(
            path, range(20), make_task, config=config(*"abc"), workers=3, version=1, **more
        )
    assert all(result.output is True for run in runs for result in run.values())
    assert gauge.most == 3


@pytest.mark.parametrize("workers", [1, 4])
def test_a_run_that_stops_or_cannot_begin_does_not_stop_the_others(path, workers, capsys):
    def sweep(*models):
        def make_task(config):
            if config["model"] == "absent":
                raise FileNotFoundError("no such weights")
            return lambda n: 1 / (config["model"] != "broken")

        return evalckpt.sweep(path, range(50), make_task, config=config(*models), workers=workers)

    with pytest.raises(evalckpt.RunStopped, match=r"1 of 2 runs stopped early: .*model=broken"):
        sweep("broken", "a")
    with pytest.raises(FileNotFoundError):
        sweep("absent", "b")
    assert [run.counts.done for run in evalckpt.find_runs(path)] == [50, 50, 0]
    assert "model=absent has stopped. FileNotFoundError: no such weights" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 16])
@pytest.mark.parametrize("size", [2, 30])
def test_the_budget_is_the_whole_suites_across_resumes_and_in_any_order(path, workers, size):
    def sweep(models, cap):
        def task(n):
            time.sleep(0.002)
            return evalckpt.Output(n, usage={"usd": 1})

        keywords = {"config": config(*models), "workers": workers, "budget": {"usd": cap}}
        with pytest.raises(evalckpt.RunStopped, match="budget"):
            evalckpt.sweep(path, range(size), lambda _: task, **keywords)
        return sum(run.usage.get("usd", 0) for run in evalckpt.find_runs(path))

    models = [f"m{n}" for n in range(120 // size)][:20]
    spent = sweep(models, 15)
    assert 15 <= spent <= 17
    assert sweep(models[::-1], 15) == spent
    assert 35 <= sweep(models[::-1], 35) <= 37


def test_the_rate_is_the_whole_suites(path):
    times = []
    keywords = {"config": config(*"abcd"), "workers": 8, "rate": {"requests": 1200}, "version": 1}
    evalckpt.sweep(path, range(3), lambda _: lambda n: times.append(time.monotonic()), **keywords)
    assert max(times) - min(times) > 10 * 0.05


def test_runs_wait_for_their_batches_together(path, provider):
    def make_task(config):
        return evalckpt.Chat(config["model"], "{q}", base_url=provider.url, batch=True)

    rows, events = [{"q": "a"}, {"q": "b"}], []

    def batch(config):
        def submit(requests):
            events.append(config["model"])
            held[config["model"]] = requests
            return config["model"]

        def collect(name):
            return dict.fromkeys(held[name], name) if len(events) == 3 else None

        return evalckpt.Batch(submit, collect)

    held = {}
    runs = evalckpt.sweep(path / "own", rows, batch, config=config(*"xyz"), version=1)
    assert [[result.output for result in run.values()] for run in runs] == [[m, m] for m in "xyz"]
    runs = evalckpt.sweep(path / "chat", rows, make_task, config=config(*"xyz"))
    assert [run.counts.done for run in runs] == [2, 2, 2]


def test_a_task_that_reads_what_make_task_sets_never_overlaps_the_next(path):
    def task(n):
        time.sleep(0.1 * (n == 3))
        return MODEL

    def make_task(config):
        global MODEL
        MODEL = config["model"]
        return task

    for run in evalckpt.sweep(path, range(4), make_task, config=config(*"abc"), workers=4):
        assert {result.output for result in run.values()} == {run.config["model"]}


def test_a_task_with_values_of_its_own_overlaps_unless_it_is_told_not_to(path):
    def sweep(root, **keywords):
        begun = {name: threading.Event() for name in "ab"}

        def make_task(config):
            name = config["model"].lower()
            settings = {}
            settings["wait"] = name == "a"

            def task(n):
                begun[name].set()
                return begun["b"].wait(patience) if settings["wait"] else None

            return task

        runs = evalckpt.sweep(
            root, [0], make_task, config=config(*"ab"), workers=2, key=int, **keywords
        )
        return runs[0][0].output

    patience = 20
    assert sweep(path / "1") is True
    patience = 0.2
    assert sweep(path / "2", overlap=False) is False


def test_callbacks_run_on_the_callers_thread_and_their_error_ends_all(path):
    threads = []
    keywords = {"config": config(*"abc"), "workers": 4, "version": 1}
    evalckpt.sweep(
        path / "1",
        range(9),
        lambda _: str,
        on_result=lambda _: threads.append(threading.current_thread()),
        **keywords,
    )
    assert threads == [threading.current_thread()] * 27
    with pytest.raises(ZeroDivisionError):
        evalckpt.sweep(
            path / "2",
            range(999),
            lambda _: lambda n: time.sleep(0.01),
            on_result=lambda _: 1 / 0,
            **keywords,
        )
    assert len(evalckpt.find_runs(path / "2")) == 1


def test_there_is_one_bar(path, capsys):
    evalckpt.sweep(path, range(5), lambda _: str, config=config(*"abc"), workers=2, progress=True)
    (bar,) = capsys.readouterr().err.strip().split("\n")
    assert "15/15" in bar and "3 of 3 runs, 0 failed" in bar.rpartition("\r")[2]


SUITE = """
import json
import pyglove as pg
from concurrent.futures import ProcessPoolExecutor
from functools import partial

rows = [json.loads(line) | {"id": n} for n, line in enumerate(open(sys.argv[1]))]
models = [name for name in rows[0] if name[0].isdigit()]

def solve(model, row):
    note(f"{model}/{row['id']}")
    return row[model]["solution"]

def number(text):
    return text.rpartition("A:")[2].strip().replace(",", "")

if __name__ == "__main__":
    evalckpt.sweep(
        "suite",
        lambda config: rows,
        lambda config: partial(solve, config["model"]),
        config={"model": pg.oneof(models), "task": "gsm8k"},
        scorers={"correct": lambda row, output: number(output) == number(row["ground_truth"])},
        key="id",
        workers=4,
        executor=ProcessPoolExecutor(2) if sys.argv[2:] else None,
    )
"""


@pytest.mark.slow
def test_four_models_make_one_suite_that_is_killed_and_has_the_published_counts(script, recordings):
    script.write(SUITE)
    for calls in (700, SIZE + 5, 3 * SIZE):
        script.kill_at(script.start(recordings.file), calls)
    script.run(recordings.file)
    assert len(set(script.calls)) == 4 * SIZE and len(script.calls) <= 4 * SIZE + 3 * 4
    table = script.evalckpt("table", "suite").stdout
    for model, count in recordings.correct.items():
        (line,) = (line for line in table.splitlines() if line.split()[0] == model)
        assert f"({count} of 1,319)" in line and ("*" in line) == (model == "175b_verification")


@pytest.mark.slow
@pytest.mark.parametrize("pool", [[], ["pool"]])
def test_an_interrupt_reaches_every_run_and_is_reported_once(script, made_up, pool):
    script.write(SUITE)
    child = script.start(made_up.file, *pool)
    script.wait_for_calls(child, SIZE + 1)
    child.send_signal(signal.SIGINT)
    assert finish(child, -signal.SIGINT).stderr.count("Interrupted. Finished work is saved") == 1
    script.run(made_up.file, *pool)
    assert len(script.calls) == 4 * SIZE


@pytest.mark.slow
def test_an_example_that_kills_the_process_is_found_beside_other_runs(script):
    script.write("""
        import pyglove as pg

        def make_task(config):
            def task(n):
                time.sleep(0.2)
                if (config["model"], n) == ("b", 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.2)
            return task

        evalckpt.sweep("suite", range(2), make_task, config={"model": pg.oneof(["a", "b", "c"])},
                       workers=6, key=int)
    """)
    assert any(script.run(status=None).returncode == 0 for _ in range(9))
    assert [run.counts.failed for run in evalckpt.find_runs(script.folder / "suite")] == [0, 1, 0]


@pytest.fixture
def project(tmp_path, endpoint, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, field in (("sums", "q"), ("words", "text")):
        rows = [
            {field: f"{name}{n}", "q": f"{name}{n}", "answer": f"{name}{n}".upper()}
            for n in range(8)
        ]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    endpoint.answer = lambda body: reply(
        body["messages"][-1]["content"].upper() * (body["model"] == "good") or "?"
    )
    common = f'base_url = "{endpoint.url}"\nprompt = "{{q}}"\ntarget = "answer"\nscorer = "exact"\n'
    return lambda more: (tmp_path / "suite.toml").write_text(common + more)


@pytest.mark.parametrize(
    "settings",
    [
        'model = ["good", "org/bad"]\ndata = ["sums.jsonl", "words.jsonl"]',
        'models = ["good", "org/bad"]\ndatasets = {sums = "sums.jsonl", words = "words.jsonl"}',
        '[models.good]\n[models."org/bad"]\ntemperature = 1\n[datasets.sums]\ndata = "sums.jsonl"\n'
        '[datasets.words]\ndata = "words.jsonl"\nprompt = "{text}"',
    ],
)
def test_a_settings_file_makes_a_suite_that_resumes_from_anywhere(
    project, endpoint, tmp_path, monkeypatch, capsys, settings
):
    project(settings)
    assert (
        main(["run", "suite", "suite.toml", "--budget", "prompt_tokens=50", "--workers", "3"]) == 1
    )
    first = endpoint.taken()
    assert 10 <= len(first) <= 12
    (tmp_path / "suite.toml").unlink()
    monkeypatch.chdir("/")
    assert main(["resume", str(tmp_path / "suite")]) == 1 and endpoint.taken() == []
    assert main(["resume", str(tmp_path / "suite"), "--budget", "prompt_tokens=999"]) == 0
    asked = Counter(
        (body["model"], body["messages"][-1]["content"]) for body in first + endpoint.taken()
    )
    assert len(asked) == asked.total() == 32 and "100.0% (8 of 8)" in capsys.readouterr().out
    frame = evalckpt.find_runs(tmp_path / "suite").table().to_pandas()
    assert frame.T.to_dict("list") == {"good": [1, 1, 1, 0], "org/bad": [0, 0, 0, 0]}
    assert main(["resume", str(tmp_path / "suite/model=good,task=sums")]) == 0
    assert endpoint.taken() == []


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ('model = ["a", 1]\ndata = "sums.jsonl"', [], "list of texts"),
        ('model = []\ndata = "sums.jsonl"', [], "list of texts"),
        ('model = ["a"]', [], "--data is missing"),
        ('data = "sums.jsonl"\n[models.a]\nworkers = 2', [], "holds for the whole suite"),
        ('data = "sums.jsonl"\n[models.a]\ntemprature = 2', [], "did you mean 'temperature'"),
        ('model = ["a"]\ndata = "sums.jsonl"', ["--model", "b"], "from its settings file"),
    ],
)
def test_a_slip_in_a_suites_settings_costs_nothing(
    project, tmp_path, capsys, settings, flags, message
):
    project(settings)
    assert main(["run", "suite", "suite.toml", *flags]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "suite").exists()


def test_a_missing_dataset_stops_only_its_runs_and_a_dry_run_writes_nothing(
    project, tmp_path, capsys
):
    project('model = ["good"]\ndata = ["gone.jsonl", "sums.jsonl"]')
    assert (
        main(["run", "suite", "suite.toml", "--dry-run"]) == 2 and not (tmp_path / "suite").exists()
    )
    assert main(["run", "suite", "suite.toml"]) == 2
    assert "There is no file" in capsys.readouterr().err
    assert [run.counts.done for run in evalckpt.find_runs("suite")] == [8]
