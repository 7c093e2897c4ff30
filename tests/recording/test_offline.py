"""`offline=True` makes no paid call, and `record=False` leaves requests alone."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

import evalckpt
from evalckpt import BadInput, Chat, Output, step
from evalckpt.cli.main import main
from tests.recording.test_outages import (
    by_openai,
    fail,
    in_a_step,
    in_async_code,
    in_nested_steps,
    on_threads,
    swallowing,
)
from tests.rigs.endpoint import ask, by_chat
from tests.rigs.evals import counts, outputs


def catching_everything(url, word):
    try:
        return ask(url, word)
    except BaseException:
        return "no answer"


@pytest.mark.parametrize(
    "solve", [ask, by_openai, by_chat, in_a_step, on_threads, in_async_code, catching_everything]
)
def test_an_offline_update_finishes_what_it_can_replay(path, endpoint, capsys, solve):
    def start(words, edition, **keywords):
        task = partial(solve, endpoint.url)
        scorers = {"edition": lambda word, output: edition}
        keywords |= {"key": str, "on_change": "update", "scorers": scorers}
        return evalckpt.evaluate(path, words, partial(edited, task, edition), **keywords)

    def edited(task, edition, word):
        import asyncio

        return asyncio.run(task(word)) if solve is in_async_code else task(word)

    first = outputs(start(["a", "b"], 1))
    endpoint.taken()
    run = start(["a", "b", "c"], 2, offline=True, progress=True)
    assert counts(run) == (3, 2, 0, 1) and outputs(run) == first and not endpoint.requests
    assert run["a"].scores == {"edition": 2} and "1 result needs a model" in capsys.readouterr().err
    assert counts(start(["a", "b", "c"], 2)) == (3, 3, 0, 0)
    assert {prompt[0] for prompt in endpoint.prompts()} == {"c"}


def test_a_judge_that_needs_a_model_leaves_the_other_scorers_to_work(path, endpoint):
    task = partial(ask, endpoint.url)
    evalckpt.evaluate(path, ["a"], task, key=str)
    scorers = {"judge": lambda word, output: bool(task("judge")), "long": lambda word, output: 1}
    run = evalckpt.evaluate(path, ["a"], task, key=str, scorers=scorers, offline=True)
    assert run["a"].scores == {"long": 1} and not run.errors() and endpoint.prompts() == ["a"]


def test_an_unsaved_step_runs_offline_only_if_it_had_steps_inside(path, endpoint, tmp_path):
    def start(edition, **keywords):
        def wrapper(word):
            return [ask(url, word), edition]

        def by_itself(word):
            (tmp_path / f"paid {edition}").mkdir()
            return edition

        def task(word):
            return step("solve", wrapper if word == "a" else by_itself, word)

        return evalckpt.evaluate(path, ["a", "b"], task, key=str, on_change="update", **keywords)

    url = endpoint.url
    start(1)
    assert outputs(start(2, offline=True)) == {"a": ["A", 2]}
    assert not (tmp_path / "paid 2").exists() and endpoint.prompts() == ["a"]


@pytest.mark.parametrize("task", [swallowing, in_a_step, in_nested_steps])
def test_an_offline_start_leaves_an_outage_marked(path, endpoint, task):
    start = partial(evalckpt.evaluate, path, ["a"], partial(task, endpoint.url), key=str)
    fail(endpoint, "a1")
    start()
    fail(endpoint)
    assert start(offline=True).outages == 1 and not endpoint.requests
    assert outputs(start()) == {"a": ["A0", "A1"]} and endpoint.prompts() == ["a1"]


def test_a_task_that_pays_out_of_sight_is_not_called_offline(path):
    def task(word):
        return Output(word, usage={"usd": 1})

    evalckpt.evaluate(path, ["a"], task)
    run = evalckpt.evaluate(path, ["a", "b"], task, offline=True)
    assert counts(run) == (2, 1, 0, 1) and run.usage == {"usd": 1}


def in_a_list(url, words):
    return [catching_everything(url, word) for word in words]


@pytest.mark.parametrize(
    "make_pool",
    [ThreadPoolExecutor, partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))],
)
def test_lists_and_executors_send_nothing_offline(path, endpoint, make_pool):
    with make_pool() as pool:
        for number, (task, size) in enumerate([(catching_everything, None), (in_a_list, 2)]):
            start = partial(evalckpt.evaluate, path / str(number), list("abc"), batch_size=size)
            for executor in (pool, None):
                run = start(partial(task, endpoint.url), executor=executor, offline=True)
                assert counts(run) == (3, 0, 0, 3) and not endpoint.requests


def test_no_batch_is_submitted_offline(path, provider):
    chat = Chat("m", base_url=provider.url, batch=True)
    assert counts(evalckpt.evaluate(path, ["a"], chat, offline=True)) == (1, 0, 0, 1)
    assert not provider.submitted()


@pytest.mark.parametrize("models", ['"m"', '["m", "n"]'])
def test_the_command_works_offline_with_no_key_and_does_not_remember_that(
    path, tmp_path, endpoint, monkeypatch, models
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY")
    (tmp_path / "rows.jsonl").write_text('{"q": "a"}\n')
    (tmp_path / "eval.toml").write_text(
        f'data = "rows.jsonl"\nprompt = "{{q}}"\nbase_url = "{endpoint.url}"\nmodel = {models}'
    )
    main(["run", str(path), "eval.toml", "--offline"])
    assert {counts(run) for run in evalckpt.find_runs(path)} == {(1, 0, 0, 1)}
    assert main(["resume", str(path)]) == 0 and endpoint.taken()
    assert main(["resume", str(path), "--offline"]) == 0 and not endpoint.requests


def test_without_recording_only_a_chats_requests_are_steps(path, endpoint):
    def task(word, url=endpoint.url):
        return swallowing(url, word), by_chat(url, word)

    fail(endpoint, "a1")
    run = evalckpt.evaluate(path, ["a"], task, key=str, record=False)
    assert [one.output["content"] for one in run["a"].steps] == ["A"]
    assert run.usage["usd"] == 1 and not run.outages


def test_the_command_remembers_that_it_does_not_record(script, endpoint, monkeypatch):
    monkeypatch.chdir(script.folder)
    monkeypatch.syspath_prepend(script.folder)
    (script.folder / "rows.jsonl").write_text('{"q": "a"}\n')
    source = f"from tests.rigs.endpoint import ask\ndef solve(row): return ask({endpoint.url!r}, 1)"
    script.write(source, "unrecorded.py")
    assert (
        main(["run", "run", "--data", "rows.jsonl", "--task", "unrecorded:solve", "--no-record"])
        == 0
    )
    assert main(["resume", "run", "--repeats", "2"]) == 0
    assert len(endpoint.requests) == 2 and not evalckpt.open_run("run").usage


def test_a_run_cannot_be_offline_without_recording(path):
    with pytest.raises(BadInput, match="recording cannot be turned off"):
        evalckpt.evaluate(path, ["a"], str, offline=True, record=False)
