import itertools
import os
from random import Random

import pytest

import evalckpt
from evalckpt import ConfigMismatch, Scorer
from evalckpt.errors import BadInput
from tests.rigs.evals import counts, is_correct, outputs, records, rows, snapshot

forms = pytest.mark.parametrize("form", [list, iter])


@forms
@pytest.mark.parametrize("key", ["id", None])
def test_shuffling_is_free_and_an_inserted_row_costs_one_call(attempt, key, form):
    examples = rows(21)
    attempt(form(examples[1:]), key=key)
    shuffled = Random(0).sample(examples[1:], 20)
    attempt(form(shuffled), key=key)
    assert attempt.calls == []
    attempt(form([examples[0], *shuffled]), key=key)
    assert attempt.calls == ["é0?"]
    results = list(evalckpt.open_run(attempt.path).values())
    assert [result.input for result in results] == [examples[0], *shuffled]
    assert all(result.output == result.input["answer"] for result in results)


@forms
def test_an_edited_example_runs_again_and_its_old_output_is_never_shown(attempt, form):
    examples = rows(5)
    attempt(form(examples))
    examples[2]["question"] = "edited"
    attempt.interrupted(form(examples), "edited")
    assert evalckpt.open_run(attempt.path)[2].output is None
    assert attempt(form(examples))[2].output == "EDITED"
    assert attempt.calls == ["edited"]


@forms
@pytest.mark.parametrize("key", ["id", None])
def test_a_corrected_answer_outside_inputs_only_scores_again(attempt, key, form):
    examples = rows(4)
    for answer, mean, calls in [("wrong", 0.75, 4), ("É1?", 1, 0), ("wrong", 0.75, 0)]:
        examples[1]["answer"] = answer
        attempt(form(examples), key=key, inputs=["question"])
        run = evalckpt.open_run(attempt.path)
        assert (run.summary()["correct"].mean, len(attempt.calls)) == (mean, calls)
        assert [result.input for result in run.values()] == examples


def test_the_task_is_given_only_its_inputs_and_others_may_be_anything(path):
    examples = [{"q": 1, "handle": object()}]
    for _ in range(2):
        (result,) = evalckpt.evaluate(path, examples, list, inputs=["q"]).values()
    assert (result.output, result.input) == (["q"], {"q": 1, "handle": "<object, not stored>"})
    assert len(records(path, "output")) == 1


def test_failed_examples_and_no_others_run_after_a_shuffle(attempt):
    attempt.faults = dict.fromkeys(["é1?", "é5?", "é7?"], ValueError())
    attempt(rows(10), key=None)
    attempt.faults = {}
    assert attempt(rows(10), key=None, retry_errors=False).counts.failed == 3
    assert attempt.calls == []
    assert counts(attempt(rows(10)[::-1], key=None)) == (10, 10, 0, 0)
    assert attempt.calls == ["é7?", "é5?", "é1?"]


def test_identical_rows_are_separate_examples(attempt):
    assert len(attempt(rows(1) * 2, key=None)) == len(attempt.calls) == 2


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"id": 1}, {"id": 2}, {"id": 1}], r"examples\[0\] and examples\[2\] have the same key 1"),
        ([{"id": 1}, {"di": 2}], r"examples\[1\] has no field 'id'"),
        ([{"id": 1}, {"id": None}], r"examples\[1\] is None"),
        ([{"id": 1.5}], "must be a str or an int"),
        ([{"id": 1, "x": [object()]}], r"examples\[0\]\['x'\]\[0\].*register_type.*inputs="),
        ("data.jsonl", "read_dataset"),
        ({"a": 1}, "mapping"),
        (5, "iterable"),
    ],
)
def test_a_bad_dataset_is_refused_before_anything_is_written(attempt, examples, message):
    with pytest.raises(BadInput, match=message):
        attempt(examples)
    assert not attempt.path.exists()


@pytest.mark.parametrize(
    "keywords",
    [
        *({"workers": 0}, {"repeats": 0}, {"limit": -1}, {"timeout": 0}, {"retries": "2"}),
        *({"only": "a"}, {"only": ["0"]}, {"shard": (2, 2)}, {"on_change": "x"}, {"inputs": []}),
        *({"scorers": [len]}, {"scorers": {"a": lambda output: 1}}, {"executor": 4}, {"key": 1}),
        *({"on_result": 1}, {"scorers": None, "rescore": True}, {"config": {"client": object()}}),
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_bad_keyword_is_refused_by_name(attempt, keywords):
    with pytest.raises(BadInput, match=f"(?i){next(iter(keywords)).rstrip('s')}"):
        attempt(rows(2), **keywords)
    assert not attempt.path.exists()


def test_keys_are_data(path):
    keys = [1, "1", "a/b", "../x", "", "A", "a", "k" * 1000, 2**80, "\0\n", "é"]
    for _ in range(2):
        evalckpt.evaluate(path, keys, repr, key=lambda example: example)
    assert outputs(evalckpt.open_run(path)) == {key: repr(key) for key in keys}
    assert len(records(path, "output")) == len(keys)


def test_identity_depends_on_no_order_and_no_hash_seed(script):
    script.write("""
        config = {"a": 1, "b": {"x", "y", "z", 4}}
        config = dict(reversed(config.items())) if sys.argv[1] == "1" else config
        task = lambda e: note(1) or len(e) in {"p", "q", "r"}
        evalckpt.evaluate("run", [{"s", "t", "u"}], task, config=config)
    """)
    for seed in "012":
        script.run(seed, env={**os.environ, "PYTHONHASHSEED": seed})
    assert script.calls == ["1"]


def test_a_changed_config_is_refused_with_both_values_and_the_ways_out(attempt):
    attempt(rows(3), config={"temperature": 0.0, "max_tokens": 5})
    before = snapshot(attempt.path)
    with pytest.raises(ConfigMismatch) as raised:
        attempt(rows(4), config={"temperature": 0.7, "max_tokens": 6})
    for words in (
        "temperature: 0.0 -> 0.7",
        "max_tokens: 5 -> 6",
        "3 saved",
        '"restart"',
        '"keep"',
    ):
        assert words in str(raised.value)
    assert attempt.calls == [] and snapshot(attempt.path) == before


def test_keep_is_remembered_and_the_summary_says_so(attempt):
    attempt(rows(3), config=1)
    attempt(rows(4), config=2, on_change="keep")
    assert attempt.calls == ["é3?"]
    attempt(rows(5), config=2)
    assert attempt.calls == ["é4?"]
    assert "3 outputs are from earlier settings" in str(evalckpt.open_run(attempt.path))
    assert attempt(rows(5), config=2, rerun=True).earlier_outputs == 0


def test_a_restart_resumes_and_the_old_settings_find_the_old_outputs(attempt):
    attempt(rows(6), config="A")
    attempt.interrupted(rows(6), "é3?", config="B", on_change="restart")
    assert counts(evalckpt.open_run(attempt.path)) == (6, 3, 0, 3)
    attempt(rows(6), config="B", on_change="restart", limit=5)
    assert attempt.calls == ["é3?", "é4?"]
    attempt(rows(6), config="A")
    run = evalckpt.open_run(attempt.path)
    assert (attempt.calls, run.config, run.counts.done) == ([], "A", 6)


@forms
@pytest.mark.parametrize("same_call", [True, False])
@pytest.mark.parametrize("fresh", [True, False])
def test_an_interrupted_rerun_is_finished_and_not_begun_again(attempt, same_call, fresh, form):
    if not fresh:
        attempt(form(rows(6)))
    attempt.interrupted(form(rows(6)), "é3?", rerun=True)
    assert counts(evalckpt.open_run(attempt.path)) == (6, 3, 0, 3)
    attempt(form(rows(6)), rerun=same_call)
    assert attempt.calls == ["é3?", "é4?", "é5?"]
    attempt(form(rows(6)), rerun=True, only=[1, 4])
    assert attempt.calls == ["é1?", "é4?"]


def test_a_rerun_shows_the_new_output_and_a_filter_selects_its_repeats(path):
    made = itertools.count()
    keywords = {"key": int, "repeats": 2}
    run = evalckpt.evaluate(path, [0, 1], lambda _: next(made), **keywords)
    only = run.filter(lambda result: result.output == 1)
    evalckpt.evaluate(path, [0, 1], lambda _: next(made), only=only, rerun=True, **keywords)
    assert [result.output for result in evalckpt.open_run(path).results()] == [0, 4, 2, 3]


def test_a_run_with_only_failures_takes_a_mended_task(path):
    assert evalckpt.evaluate(path, rows(3), lambda row: row["qestion"]).counts.failed == 3
    assert counts(evalckpt.evaluate(path, rows(3), lambda row: row["question"])) == (3, 3, 0, 0)


def test_limit_does_not_shrink_the_dataset(attempt):
    assert counts(attempt(rows(1319), limit=0)) == (1319, 0, 0, 1319)
    run = attempt(rows(1319), limit=10)
    assert len(attempt.calls) == 10 and "10 of 1,319" in str(run) and run.state == "partial"
    attempt(rows(1319))
    assert len(attempt.calls) == 1309


@forms
def test_removed_rows_leave_the_results_and_are_free_to_bring_back(attempt, form):
    attempt(form(rows(5)))
    attempt(form(rows(3)))
    run = evalckpt.open_run(attempt.path)
    assert (run.summary()["correct"].n, list(run.to_pandas()["key"])) == (3, [0, 1, 2])
    assert attempt(form(rows(5))).counts.done == 5 and attempt.calls == []


def test_only_a_new_or_changed_scorer_runs(attempt):
    scored = []

    def longer_than(size):
        return lambda example, output: scored.append(size) or len(output) > size

    attempt(rows(3), scorers={"a": longer_than(0)})
    attempt(rows(3), scorers={"a": longer_than(0), "b": longer_than(1)})
    run = attempt(rows(3), scorers={"a": longer_than(0), "b": longer_than(9)})
    assert (scored, attempt.calls) == ([0] * 3 + [1] * 3 + [9] * 3, [])
    assert run[0].scores == {"a": True, "b": False}
    assert attempt(rows(3), scorers=None)[0].scores == {"a": True, "b": False}
    assert attempt(rows(3), scorers={"b": longer_than(1)})[0].scores == {"b": True}
    assert len(scored) == 9


def test_a_scorers_own_settings_decide_when_it_runs_again(attempt):
    scored = []
    for judge, key, total in [("small", "k-1", 2), ("small", "k-2", 2), ("large", "k-2", 4)]:
        scorer = Scorer(lambda e, o: scored.append(o), config={"judge": judge, "api_key": key})
        attempt(rows(2), scorers={"judge": scorer})
        assert len(scored) == total


def test_an_interrupted_rescore_is_finished_and_not_begun_again(attempt):
    scored = []

    def scorer(example, output):
        scored.append(example["id"])
        if len(scored) == 7:
            raise KeyboardInterrupt
        return len(scored)

    attempt(rows(4), scorers={"s": scorer})
    with pytest.raises(KeyboardInterrupt):
        attempt(rows(4), scorers={"s": scorer}, rescore=True)
    assert evalckpt.open_run(attempt.path).summary()["s"].unscored == 2
    run = attempt(rows(4), scorers={"s": scorer}, rescore=True)
    assert [result.scores["s"] for result in run.values()] == [5, 6, 8, 9]
    assert attempt.calls == []


def test_each_repeat_is_its_own_call_and_is_made_once(attempt):
    attempt.interrupted(rows(4), "é2?", repeats=3)
    run = attempt(rows(4), repeats=5)
    assert len(attempt.calls) == 2 + 2 + 5 + 5
    assert [(r.key, r.repeat) for r in run.results()] == list(itertools.product(range(4), range(5)))
    assert counts(attempt(rows(4), repeats=2)) == (8, 8, 0, 0)


def test_a_task_or_scorer_that_changes_its_example_changes_nothing(path):
    examples = [{"messages": ["hello"]}]

    def task(example):
        example["messages"].append("reply")
        return example["messages"]

    def scorer(example, output):
        output.clear()
        return len(example.pop("messages"))

    for _ in range(2):
        run = evalckpt.evaluate(path, examples, task, repeats=2, scorers={"a": scorer, "b": scorer})
    for result in run.results():
        assert (result.input, result.output) == ({"messages": ["hello"]}, ["hello", "reply"])
        assert result.scores == {"a": 1, "b": 1}
    assert len(records(path, "output")) == 2


def test_an_endless_generator_ends_at_the_limit(attempt):
    def endless():
        return ({"id": n, "question": str(n), "answer": ""} for n in itertools.count())

    assert counts(attempt(endless(), limit=7, workers=3)) == (None, 7, 0, 0)
    assert counts(attempt(endless(), limit=2, rerun=True)) == (None, 7, 0, 0)
    assert attempt.calls == ["0", "1"]


@pytest.mark.parametrize("workers", [1, 8])
def test_a_generator_that_raises_keeps_its_earlier_rows(attempt, workers):
    def broken():
        yield from rows(49)
        raise OSError("the share went away")

    with pytest.raises(OSError, match="went away"):
        attempt(broken(), workers=workers)
    assert counts(evalckpt.open_run(attempt.path)) == (None, 49, 0, 0)
    attempt(rows(60))
    with pytest.raises(OSError, match="went away"):
        attempt(broken(), workers=workers)
    assert counts(evalckpt.open_run(attempt.path)) == (60, 60, 0, 0)


def test_a_generator_that_is_used_up_does_not_empty_the_run(attempt):
    examples = iter(rows(3))
    attempt(examples)
    with pytest.warns(UserWarning, match="read only once"):
        assert counts(attempt(examples)) == (3, 3, 0, 0)


def test_a_generator_may_fill_the_same_dict_again(attempt):
    def refilled():
        shared = {}
        for row in rows(50):
            shared.update(row)
            yield shared

    assert attempt(refilled(), workers=8).summary()["correct"].mean == 1
    assert sorted(attempt.calls) == sorted(row["question"] for row in rows(50))


def test_a_lazy_sequence_that_changes_between_passes_is_refused(path):
    class Shifting:
        reads = itertools.count()

        def __len__(self):
            return 2

        def __getitem__(self, number):
            return [next(self.reads)] * [1, 1][number]

    with pytest.raises(BadInput, match="different when it was read again"):
        evalckpt.evaluate(path, Shifting(), len)


@forms
def test_a_dry_run_says_what_would_happen_and_touches_nothing(attempt, capsys, form):
    attempt(form(rows(2)), dry_run=True)
    assert not attempt.path.exists()
    attempt.faults = {"é0?": ValueError()}
    attempt(rows(4))
    examples = rows(6)
    examples[1]["question"] = "edited"
    before = snapshot(attempt.path)
    scorers = {"correct": is_correct, "new": lambda example, output: 1 / 0}
    run = attempt(form(examples), dry_run=True, scorers=scorers)
    assert capsys.readouterr().out.endswith(
        "2 outputs to reuse, 4 to run (1 failed before, 1 edited, 2 new), "
        "saved outputs to score (new on 2).\n"
    )
    assert counts(run) == (6, 2, 1, 3) and len(run.to_pandas()) == 6
    assert attempt(form(examples), dry_run=True, rerun=True).counts.pending == 6
    assert attempt.calls == [] and snapshot(attempt.path) == before


def test_a_resume_says_in_one_line_what_it_reuses_and_runs(attempt, capsys):
    attempt(rows(3))
    assert capsys.readouterr().err == ""
    attempt(rows(5))
    assert capsys.readouterr() == (
        "",
        f"Resuming {attempt.path}: 3 outputs to reuse, 2 to run (2 new).\n",
    )


@forms
def test_the_bar_starts_at_the_restored_count_and_shows_failures_and_score(attempt, capsys, form):
    examples = rows(10)
    examples[0]["answer"] = "wrong"
    attempt(examples, limit=4)
    attempt.faults = {"é9?": ValueError(), "é8?": ValueError()}
    attempt(form(examples), progress=True)
    frames = [frame for frame in capsys.readouterr().err.split("\r") if "failed, " in frame]
    assert "2 failed, correct 0.8750" in frames[-1]
    if form is list:
        assert " 4/10 " in frames[0] and "0 failed, correct 0.7500" in frames[0]
        assert " 10/10 " in frames[-1]
