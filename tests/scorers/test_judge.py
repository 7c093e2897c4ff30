"""`Judge` in a run: what it is sent, what is paid for, and how two runs are compared."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import evalckpt
from evalckpt import BadInput, Chat, Judge, Until
from evalckpt.cli.main import main
from tests.rigs import needs
from tests.rigs.endpoint import post, reply
from tests.rigs.judge import judging, outputs_in, verdict_on

pytestmark = pytest.mark.usefixtures("empty_project", "no_syncs", "short_pauses")

ROWS = [{"id": n, "question": f"q{n}", "answer": f"a{n}"} for n in range(4)]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


@pytest.fixture
def chat(endpoint):
    endpoint.answer = judging
    return Chat("judge", base_url=endpoint.url)


def run_with(path, texts, judge=None, rows=ROWS, **keywords):
    """Evaluate a task that gives each example its text, or raises it."""

    def task(example):
        if isinstance(text := texts[example["id"]], Exception):
            raise text
        return text

    keywords = {"key": "id", "version": 1, "progress": False, **keywords}
    return evalckpt.evaluate(path, rows, task, scorers=judge and {"j": judge}, **keywords)


def scores(run):
    return [result.scores.get("j") for result in run.results()]


def sent(example, rubric="Right?", output="text", **settings):
    prompts = []
    Judge(lambda prompt: prompts.append(prompt) or "yes", rubric, **settings)(example, output)
    return prompts[0]


def test_only_an_edit_to_the_judge_is_paid_for_and_the_task_never_runs_again(path, endpoint, chat):
    run = run_with(path, ["good", "bad", "good good", "bad"], Judge(chat, "Right?"))
    assert scores(run) == [True, False, True, False] and len(endpoint.taken()) == 4
    assert run[0].explanations == {"j": "I have counted.\nVerdict: yes"}
    assert run.usage_by["scorer"]["j"]["prompt_tokens"] == 20
    other = Chat("other", base_url=endpoint.url)
    for judge, calls in [
        (Judge(chat, "Right?\n"), 0),
        (Judge(chat, "Right, given {answer}?"), 4),
        (Judge(other, "Right?"), 4),
        (Judge(chat, "Right?"), 0),
        (Judge(chat, "Right?", scale=(1, 5)), 4),
    ]:
        run = run_with(path, [], judge)
        assert len(endpoint.taken()) == calls and run.counts.done == 4
    assert scores(run) == [2, 1, 3, 1]


def test_the_judge_sees_the_question_and_the_reference_but_no_label_or_other_output():
    row = {"id": 7, "Instruction": "Q", "ground_truth": "R", "response_2": "X", "human_label": "X"}
    assert "<example>\nInstruction: Q\nground_truth: R\n</example>" in sent(row | {"topic": "X"})
    assert "<example>\narticle: Q\n</example>" in sent({"id": 7, "article": "Q", "label": "X"})
    assert "<example>\nresponse_2: X\n</example>" in sent(row, fields=["response_2"])
    assert "<example>" not in sent(row, fields=[])
    assert "question: Why?" in sent("Why?")
    prompt = sent(row, "Is {output} like {ground_truth}?", {"n": [1]})
    assert "Is (the output below) like R?" in prompt and "ground_truth" not in prompt
    assert outputs_in(prompt) == ['{"n":[1]}']
    parts = sent({"question": "Q", "image": PNG}, output=PNG)
    assert [part["type"] for part in parts] == ["text", "image_url"] * 2 + ["text"]


def test_mistakes_are_refused_before_any_call(path, tmp_path, endpoint, chat):
    for settings in ({"scale": (5, 1)}, {"scale": (1, 5), "against": "a"}, {"against": 3}):
        with pytest.raises(BadInput):
            Judge(chat, "Right?", **settings)
    other = run_with(tmp_path / "other", "abcd", rows=[row | {"question": "?"} for row in ROWS])
    for judge, message in [
        (Judge(chat, "Like {anser}?"), "no field 'anser'"),
        (Judge(chat, "Right?", fields=["anser"]), "no field 'anser'"),
        (Judge(chat, "Better?", against=tmp_path / "absent"), "Run it first"),
        (Judge(chat, "Better?", against=other), "no example in common"),
    ]:
        with pytest.raises(BadInput, match=message):
            run_with(path, "abcd", judge)
    with pytest.raises(BadInput, match="this run itself"):
        run_with(other.path, "abcd", Judge(chat, "Better?", against=other.path))
    assert not path.exists() and not endpoint.requests


def callers(url):
    def by_own_client(prompt):
        return post(url, prompt)["choices"][0]["message"]["content"]

    async def by_async_function(prompt):
        return await asyncio.to_thread(by_own_client, prompt)

    chat = Chat("judge", base_url=url)
    return [chat, by_own_client, by_async_function, lambda prompt: chat.acomplete(prompt)]


@pytest.mark.parametrize("caller", range(4))
@pytest.mark.parametrize("bad", [reply("Hmm."), reply("Verdict: A", "length")])
def test_a_resume_asks_again_only_for_the_unreadable_order(tmp_path, endpoint, chat, caller, bad):
    base = run_with(tmp_path / "base", ["bad"], rows=ROWS[:1])
    judge = Judge(callers(endpoint.url)[caller], "Better?", against=base)
    endpoint.replies = [reply("Verdict: A"), bad]
    run = run_with(tmp_path / "new", ["good"], judge, ROWS[:1])
    assert scores(run) == [None] and "The judge's reply" in run[0].score_errors["j"].message
    second = endpoint.prompts()[1]
    assert scores(run_with(tmp_path / "new", [], judge, ROWS[:1])) == [1]
    assert endpoint.prompts() == [second]


def test_a_refusal_is_an_error_and_no_unreadable_reply_is_retried(path, endpoint, chat):
    refusal = reply(None)
    refusal[1]["choices"][0]["message"]["refusal"] = "No."
    endpoint.replies = [refusal, reply("Hmm.")]
    run = run_with(path, ["good"] * 2, Judge(chat, "Right?"), ROWS[:2], retries=1)
    assert scores(run) == [None, None] and "refusal" in run[0].score_errors["j"].message
    assert len(endpoint.requests) == 2


def test_the_judge_sees_the_tasks_inputs_whatever_their_names_but_not_a_saved_output(path):
    prompts = []
    judge = evalckpt.Scorer(Judge(lambda p: prompts.append(p) or "yes", "Right?"), version=1)
    row = {"id": 0, "text_to_correct": "T", "search_results": "S", "response": "out", "label": 1}
    inputs = ["text_to_correct", "search_results", "response"]
    evalckpt.evaluate(path, [row], lambda row: row["response"], scorers={"j": judge}, inputs=inputs)
    assert "<example>\ntext_to_correct: T\nsearch_results: S\n</example>" in prompts[0]


def test_a_missing_sdk_is_named_before_any_call_and_a_dry_run_needs_none(
    path, chat, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(evalckpt.MissingExtra, match="pip install openai"):
        run_with(path, "abcd", Judge(chat, "Right?"))
    assert not path.exists()
    run_with(path, "abcd", Judge(chat, "Right?"), dry_run=True, progress=None)
    printed = "".join(capsys.readouterr())
    assert "    settings\n" in printed and "self.chat" not in printed


def test_a_stop_between_the_orders_loses_no_call(tmp_path, endpoint, chat):
    judge = Judge(chat, "Better?", against=run_with(tmp_path / "base", ["bad"] * 4))
    with pytest.raises(evalckpt.RunStopped):
        run_with(tmp_path / "new", ["good"] * 4, judge, budget={"prompt_tokens": 5})
    assert len(endpoint.requests) == 1
    assert scores(run_with(tmp_path / "new", ["good"] * 4, judge)) == [1] * 4
    assert len(endpoint.requests) == 8


def test_wins_need_both_orders_and_failures_never_help(tmp_path, endpoint, chat):
    rows = [{"id": n, "question": f"q{n}"} for n in range(10)]
    theirs = ["bad", "good", "same", "one", "x", "x", "x", ValueError(), "x"]
    ours = ["good", "bad", "same", "two", "first", evalckpt.GiveUp("no"), ValueError()]
    base_rows = [*rows[:8], {"id": 8, "question": "other"}]
    run_with(tmp_path / "base", theirs, rows=base_rows)
    endpoint.answer = lambda body: reply("[[A]]") if "\\nfirst" in str(body) else judging(body)
    judge = Judge(chat, "Better?", against=tmp_path / "base")
    run = run_with(tmp_path / "new", ours + ["good"] * 3, judge, rows)
    assert scores(run) == [1, 0, 0.5, 0.5, 0.5, 0, None, None, None, None]
    assert len(endpoint.requests) == 8 and "other content" in run[8].explanations["j"]
    run = evalckpt.open_run(run.path)
    assert list(run.wins["j"].values())[1:] == [1, 3, 3, pytest.approx(0.625), 5, 1, 2]
    assert run.summary()["j"].mean == pytest.approx(2.5 / 7)
    assert "1 win, 3 ties and 3 losses" in repr(run)
    assert "In 1 of 5 comparisons the verdict changed when the outputs were swapped" in repr(run)
    assert main(["merge", str(tmp_path / "merged"), run.path]) in (0, 1)
    assert evalckpt.open_run(tmp_path / "merged").wins == run.wins


@pytest.mark.parametrize("caller", range(2))
def test_a_baseline_that_changes_costs_only_its_new_pairs(tmp_path, endpoint, chat, caller):
    base, new = tmp_path / "base", tmp_path / "new"
    judge = Judge(callers(endpoint.url)[caller], "Better?", against=base)
    for texts, keywords, expected, calls in [
        (["bad"] * 4, {"limit": 2}, [1, 1, None, None], 4),
        (["bad"] * 4, {}, [1, 1, 1, 1], 4),
        (["good good"], {"rerun": True, "only": [0]}, [0, 1, 1, 1], 2),
        ([], {}, [0, 1, 1, 1], 0),
    ]:
        run_with(base, texts, **keywords)
        assert scores(run_with(new, ["good"] * 4, judge)) == expected
        assert len(endpoint.taken()) == calls


def test_an_earlier_revision_is_a_baseline_for_repeats_in_shards(path, endpoint, chat):
    run_with(path, ["bad"] * 4)
    judge = Judge(chat, "Better?", against=f"{path}@1")
    keywords = {"version": 2, "on_change": "update", "repeats": 2}
    for index in (0, 1, 0):
        with ThreadPoolExecutor(2) as pool:
            run = run_with(path, ["good"] * 4, judge, shard=(index, 2), executor=pool, **keywords)
    assert (run.wins["j"].wins, run.wins["j"].compared, len(endpoint.requests)) == (4, 8, 16)


def test_both_orders_go_into_one_batch(tmp_path, provider):
    provider.answer = judging
    base = run_with(tmp_path / "base", ["bad"] * 4)
    sizes, waiting = [], {}

    def submit(requests):
        sizes.append(len(requests))
        waiting.update(requests)
        return "batch"

    own = evalckpt.Batch(submit, lambda _: {name: verdict_on(p) for name, p in waiting.items()})
    for name, chat in enumerate([own, Chat("judge", base_url=provider.url, batch=True)]):
        judge = Judge(chat, "Better?", against=base)
        assert scores(run_with(tmp_path / str(name), ["good"] * 4, judge)) == [1] * 4
    assert sizes == [8] and provider.sizes() == [8]


def test_a_subclass_keeps_the_baseline_unless_it_gives_scores_of_its_own(tmp_path, chat):
    class Preset(Judge):
        def __init__(self, against):
            super().__init__(chat, "Better?", against=against)

    class Doubled(Preset):
        def __call__(self, example, output):
            return 2 * super().__call__(example, output).value

    base = run_with(tmp_path / "base", ["bad"] * 4)
    assert run_with(tmp_path / "a", ["good"] * 4, Preset(base.path)).wins["j"].wins == 4
    doubled = run_with(tmp_path / "b", ["good"] * 4, Doubled(base.path))
    assert scores(doubled) == [2] * 4 and doubled.wins == {}


def test_an_exported_table_is_no_baseline_for_a_judge(path, tmp_path, chat):
    run_with(tmp_path / "base", ["bad"] * 4).export(table := tmp_path / "base.csv")
    with pytest.raises(BadInput, match=r"must be a run, but .* names an exported table"):
        run_with(path, ["good"] * 4, Judge(chat, "Better?", against=table))


def test_until_and_give_ups_know_the_scale(path):
    rows = [{"id": n, "question": "q"} for n in range(200)]
    judge = Judge(verdict_on, "How good?", scale=(1, 10))
    run = run_with(path, ["good good"] * 200, judge, rows, until=Until(within=2))
    assert run.decision.range == (1, 10) and run.decision.n < 200
    with pytest.raises(BadInput, match="whole range, 0 to 1"):
        run_with(path, [], Judge(verdict_on, "Right?"), rows, until=Until(within=2))
    run = run_with(path.parent / "b", ["good good", evalckpt.GiveUp("no")], judge, rows[:2])
    assert scores(run) == [3, 1] and run.summary()["j"].mean == 2


@pytest.mark.parametrize("lower", [False, True])
def test_the_gate_counts_giving_up_as_the_worst_mark(tmp_path, lower):
    rows = [{"id": n, "question": "q"} for n in range(20)]
    judge = evalckpt.Scorer(Judge(verdict_on, "How good?", scale=(1, 5)), lower_is_better=lower)
    a, one, many = (
        run_with(tmp_path / str(n), [evalckpt.GiveUp("no")] * n + ["good good"] * 20, judge, rows)
        for n in (0, 1, 15)
    )
    assert not evalckpt.compare(a, one).regressions()
    assert '"yes"' not in " ".join(evalckpt.compare(a, one).notes)
    (reason,) = evalckpt.compare(a, many).regressions()
    assert "j is worse by 1.5" in reason
    if not lower:  # Turned round, the mark that giving up has got would help.
        assert main(["compare", a.path, one.path, "--fail-if-worse", "--lower-is-better=j"]) == 1
    bounds = ["least=j=2.9", "least=j=2.95", "most=j=3.1", "most=j=3.05"]
    assert [main(["status", one.path, f"--at-{bound}"]) for bound in bounds] == [0, 1, 0, 1]


def test_a_strict_gate_allows_for_a_fall_to_the_lowest_mark(tmp_path):
    rows = [{"id": n, "question": "q"} for n in range(20)]
    judge = Judge(verdict_on, "How good?", scale=(1, 10))
    a, b = (run_with(tmp_path / n, ["good" * 8, "good" * 9] * 10, judge, rows) for n in "ab")
    assert evalckpt.compare(a, b).regressions(0.5, strict=True)
    assert not evalckpt.compare(a, b).regressions(1.5, strict=True)


def test_a_second_judge_of_a_stopped_run_gets_the_sequential_test(tmp_path):
    rows = [{"id": n, "question": "q"} for n in range(100)]
    scorers = {"ok": Judge(verdict_on, "Good?"), "j": Judge(verdict_on, "How good?", scale=(1, 5))}
    given = {"scorers": scorers, "key": "id", "progress": False}
    a = evalckpt.evaluate(tmp_path / "a", rows, lambda _: "bad", **given)
    b = evalckpt.evaluate(
        tmp_path / "b", rows, lambda _: "good" * 3, until=Until(against=a), **given
    )
    diff = evalckpt.compare(a, b).scores["j"]
    assert diff.test == "sequential" and diff.n < 100 and -4 <= diff.low < 3 < diff.high <= 4


def test_a_sweep_of_async_tasks_shares_one_judge(tmp_path, chat):
    pg = pytest.importorskip("pyglove")

    def make_task(config):
        async def task(example):
            return config["text"]

        return task

    scorers = {"j": Judge(chat, "Better?", against=run_with(tmp_path / "base", ["good"] * 4))}
    config = {"text": pg.oneof(["bad", "good good"])}
    runs = evalckpt.sweep(
        tmp_path / "all", ROWS, make_task, config=config, scorers=scorers, key="id", workers=3
    )
    assert sorted(run.summary()["j"].mean for run in runs) == [0, 1]


def test_llmbar_has_the_same_winner_in_both_orders_for_95_of_100(tmp_path, endpoint, chat):
    pairs = json.loads(needs.data("llmbar/natural-gpt-4.json").read_text("utf-8"))
    rows, recorded = [pair | {"id": n} for n, pair in enumerate(pairs)], {}
    for row in rows:
        for swap, order in ((False, "12"), (True, "21")):
            shown = tuple(row[f"output_{n}"] for n in order)
            recorded[shown] = row["results"][0][f"swap = {swap}"]["completion"][0]
    endpoint.answer = lambda body: reply(
        recorded[tuple(outputs_in(body["messages"][0]["content"]))]
    )
    base = run_with(tmp_path / "2", [row["output_2"] for row in rows], rows=rows)
    judge = Judge(chat, "Which follows the instruction better?", against=base)
    run = run_with(tmp_path / "1", [row["output_1"] for row in rows], judge, rows)
    wins = run.wins["j"]
    assert (wins.wins + wins.losses, wins.ties, wins.order_decided) == (95, 5, 5)
    assert sum(r.scores["j"] == (r.input["label"] == 1) for r in run.values()) == 93


class TestTheCommand:
    @pytest.fixture(autouse=True)
    def files(self, empty_project, tmp_path, monkeypatch, endpoint):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "path", sys.path[:])
        (tmp_path / "data.csv").write_text("topic,right,label\ngood,good,X\nbad,fine,X\n")
        (tmp_path / "rubric.txt").write_text("Right?\n")
        echo = lambda body: reply(body["messages"][0]["content"])  # noqa: E731
        endpoint.answer = lambda body: (judging if body["model"] == "j" else echo)(body)
        self.flags = f"--data data.csv --model m --prompt {{topic}} --base-url {endpoint.url}"

    def test_a_resume_judges_again_after_an_edit_to_the_file(self, tmp_path, endpoint, monkeypatch):
        monkeypatch.setenv("JUDGE_KEY", "sk-judge")
        flags = "--judge j --rubric-file rubric.txt --scorer exact --target right"
        assert not main(f"run a {self.flags} {flags} --judge-api-key-env JUDGE_KEY".split())
        asked = endpoint.taken()[1]
        assert "<example>\ntopic: good\nright: good\n</" in asked["messages"][0]["content"]
        assert asked["key"] == "Bearer sk-judge"
        assert not main(["resume", "a"]) and not endpoint.requests
        (tmp_path / "rubric.txt").write_text("Is it right?\n")
        assert not main(["resume", "a"])
        assert not main("resume a --rubric Clear? --judge-scale 1 5".split())
        assert [request["model"] for request in endpoint.requests] == ["j"] * 4
        found = [result.scores for result in evalckpt.open_run("a").values()]
        assert found == [{"exact": True, "judge": 2}, {"exact": False, "judge": 1}]

    def test_a_suite_compares_each_model_with_a_baseline(self, tmp_path, endpoint, capsys):
        assert not main(f"run base {self.flags}".split())
        (tmp_path / "suite.toml").write_text(
            f'data = "data.csv"\nmodel = ["m", "n"]\nprompt = "good {{topic}}"\n'
            f'base-url = "{endpoint.url}"\n'
            '[judge]\nmodel = "j"\nrubric-file = "rubric.txt"\nagainst = "base"\n'
        )
        assert not main(["run", "all", "suite.toml"]) and len(endpoint.taken()) == 2 + 4 + 8
        assert not main(["resume", "all"]) and not endpoint.requests
        capsys.readouterr()
        assert not main(["status", evalckpt.find_runs("all")[0].path, "--json"])
        assert json.loads(capsys.readouterr().out)["wins"]["judge"]["wins"] == 2

    def test_a_failed_request_is_retried_but_an_unreadable_reply_waits_for_a_resume(self, endpoint):
        endpoint.replies = [reply("good"), (500, {}, {}), reply("Hmm.")]
        assert main(f"run a {self.flags} --judge j --rubric Right? --limit 1".split()) == 1
        assert [request["model"] for request in endpoint.taken()] == ["m", "j", "j"]
        main(["resume", "a"])
        assert next(iter(evalckpt.open_run("a").values())).scores == {"judge": True}

    def test_mistakes_are_named_before_any_call(self, endpoint, capsys):
        for flags, message in {
            "--judge j": "needs either --rubric or --rubric-file",
            "--rubric Right?": "--rubric needs --judge",
            "--judge j --rubric-file absent.txt": "absent.txt",
            "--judge j --rubric {absent}": "no field 'absent'",
            "--judge j --rubric R --judge-scale 5 1": "lowest and the highest",
            "--judge j --rubric R --judge-against absent": "Run it first",
        }.items():
            assert main(f"run a {self.flags} {flags}".split()) == 2
            assert message in capsys.readouterr().err
        assert not endpoint.requests
