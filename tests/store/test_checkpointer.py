from concurrent.futures import ThreadPoolExecutor

import pytest

import evalckpt
from evalckpt import Output, PerExampleCheckpointer, Score
from evalckpt.errors import BadInput, RunLocked
from tests.rigs.evals import counts, outputs, rows, snapshot


def loop(path, examples, stop_at=None, **keywords):
    made = []
    with PerExampleCheckpointer(path, **keywords) as checkpointer:
        for key, example in checkpointer.pending(examples, key="id"):
            if key == stop_at:
                break
            made.append(key)
            checkpointer.save(key, example["question"].upper())
    return made


@pytest.mark.parametrize("form", [list, iter])
def test_pending_yields_what_is_new_or_edited(path, form):
    examples = rows(5)
    assert loop(path, form(examples), stop_at=3) == [0, 1, 2]
    examples[1]["question"] = "edited"
    assert loop(path, form(examples)) == [1, 3, 4]
    before = snapshot(path)
    assert loop(path, form(examples)) == []
    assert snapshot(path) == before
    run = evalckpt.open_run(path)
    assert [result.input for result in run.values()] == examples
    assert run[1].output == "EDITED"


def test_a_saved_result_is_there_at_once_and_after_reopening(path):
    with PerExampleCheckpointer(path, config={"model": "m"}, custom={"note": 1}) as checkpointer:
        assert "a" not in checkpointer
        output = Output("x", usage={"tokens": 3}, metadata={"why": (1,)})
        checkpointer.save("a", output, input={"q": 1}, scores={"ok": Score(True, "so")}, seconds=2)
        assert evalckpt.open_run(path)["a"].output == checkpointer["a"].output == "x"
    with PerExampleCheckpointer(path, config={"model": "m"}) as checkpointer:
        assert "a" in checkpointer and checkpointer.recovery.restored == 1
        result = checkpointer["a"]
        with pytest.raises(KeyError):
            checkpointer["b"]
    assert (result.input, result.scores, result.explanations) == (
        {"q": 1},
        {"ok": True},
        {"ok": "so"},
    )
    assert (result.usage, result.metadata, result.seconds) == ({"tokens": 3}, {"why": (1,)}, 2)
    assert evalckpt.open_run(path).custom == {"note": 1}


def test_several_calls_of_pending_add_up_to_one_dataset(path):
    examples = rows(6)
    for _ in range(2):
        with PerExampleCheckpointer(path) as checkpointer:
            for part in (examples[:3], examples[3:]):
                for key, _ in checkpointer.pending(part, key="id"):
                    checkpointer.save(key, key)
        assert counts(evalckpt.open_run(path)) == (6, 6, 0, 0)
    assert loop(path, examples[:2]) == []
    assert list(evalckpt.open_run(path)) == [0, 1]
    assert loop(path, examples) == []


def test_an_error_in_the_loop_removes_no_example(path):
    loop(path, rows(6))
    with pytest.raises(ZeroDivisionError), PerExampleCheckpointer(path) as checkpointer:
        list(checkpointer.pending(rows(2), key="id"))
        raise ZeroDivisionError
    assert counts(evalckpt.open_run(path)) == (6, 6, 0, 0)


def test_a_failed_example_is_pending_again(path):
    with PerExampleCheckpointer(path) as checkpointer:
        for key, _ in checkpointer.pending(rows(2), key="id"):
            checkpointer.save(key, "x", error=ValueError("no") if key else None)
        assert 1 not in checkpointer
    assert str(evalckpt.open_run(path)[1].error) == "ValueError: no"
    assert loop(path, rows(2)) == [1]


def test_saving_again_replaces_and_repeats_stay_apart(path):
    with PerExampleCheckpointer(path) as checkpointer:
        checkpointer.save("a", 1)
        checkpointer.save("a", 2)
        checkpointer.save("a", 3, repeat=1)
    assert [result.output for result in evalckpt.open_run(path).results()] == [2, 3]


def test_an_output_saved_with_no_input_answers_the_first_example_under_its_key(path):
    with PerExampleCheckpointer(path) as checkpointer:
        checkpointer.save(0, "old")
    assert loop(path, rows(1)) == []
    assert evalckpt.open_run(path)[0].input == rows(1)[0]
    assert loop(path, [{"id": 0, "question": "edited"}]) == [0]


def test_many_threads_save_at_once(path):
    with PerExampleCheckpointer(path) as checkpointer, ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda n: checkpointer.save(n, n * n), range(2000)))
    run = evalckpt.open_run(path)
    assert outputs(run) == {n: n * n for n in range(2000)}
    assert not run.recovery.damaged


def test_a_changed_config_is_refused_and_the_lock_is_let_go(path):
    loop(path, rows(2), config={"t": 0})
    with pytest.raises(evalckpt.ConfigMismatch, match="t: 0 -> 1"):
        loop(path, rows(2), config={"t": 1})
    assert loop(path, rows(2), config={"t": 1}, on_change="restart") == [0, 1]


def test_a_second_writer_in_the_same_process_is_refused(path):
    with PerExampleCheckpointer(path), pytest.raises(RunLocked, match="this process"):
        PerExampleCheckpointer(path)


@pytest.mark.parametrize(
    "keywords", [{"repeat": -1}, {"scores": [1]}, {"scores": {"a": "good"}}, {"seconds": -1}]
)
def test_a_bad_argument_to_save_is_refused(path, keywords):
    with PerExampleCheckpointer(path) as checkpointer, pytest.raises(BadInput):
        checkpointer.save("a", 1, **keywords)
    with pytest.raises(evalckpt.EvalckptError, match="closed"):
        checkpointer.save("a", 1)


@pytest.mark.posix
def test_a_forked_child_is_told_that_it_cannot_save(script):
    script.write("""
        with evalckpt.PerExampleCheckpointer("run") as checkpointer:
            checkpointer.save("before", 1)
            if os.fork() == 0:
                try:
                    checkpointer.save("child", 2)
                except evalckpt.StorageError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
            checkpointer.save("after", 3)
    """)
    assert "A forked process cannot write" in script.run().stdout
    run = evalckpt.open_run(script.folder / "run")
    assert list(run) == ["before", "after"] and not run.recovery.damaged


def test_the_checkpointer_has_only_its_documented_members(path):
    with PerExampleCheckpointer(path) as checkpointer:
        public = {name for name in dir(checkpointer) if not name.startswith("_")}
    assert public == {"close", "pending", "recovery", "save"}
