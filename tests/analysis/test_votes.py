"""The majority vote over repeats, and what a run says about unsure verdicts."""

import itertools
import json
import pickle
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import evalckpt
from evalckpt.analysis.votes import NO_VOTE, RIGHT, majority_at_k
from evalckpt.cli.main import main
from evalckpt.store.values import NoAnswer, ReadScore
from tests.rigs.browser import choose, keys, opened
from tests.rigs.evals import records
from tests.rigs.readings import check_snapshot


def reply(script, example):
    """The script has a character for each repeat's output. `!` fails, and `#` gives up."""
    said = script[example["id"]][evalckpt.current().repeat]
    if said in "!#":
        raise ValueError if said == "!" else evalckpt.GiveUp
    return said


def read(example, output):
    """`a` is right and `-` is no answer. A capital is a fallback, and `z` a conflict."""
    if output == "-":
        return NoAnswer(False)
    answer = output.lower()
    return ReadScore(
        answer == "a", answer=answer, is_fallback=output.isupper(), has_conflict=answer == "z"
    )


def make(path, *said, **keywords):
    rows = [{"id": n, "pair": n // 2} for n in range(len(said))]
    usual = {"scorers": {"ok": read}, "key": "id", "repeats": len(said[0]), "version": 1}
    return evalckpt.evaluate(path, rows, partial(reply, said), **usual | keywords)


def vote_by_hand(votes):
    counts = Counter(vote for vote in votes if vote != NO_VOTE)
    tied = [vote for vote, n in counts.items() if n == max(counts.values())]
    return fmean(vote == RIGHT for vote in tied) if tied else 0


@given(st.lists(st.sampled_from([RIGHT, NO_VOTE, 0, 1, 2, 3]), min_size=1, max_size=9))
def test_the_vote_of_k_is_the_mean_over_every_choice_of_k(votes):
    for k in range(1, len(votes) + 1):
        expected = fmean(map(vote_by_hand, itertools.combinations(votes, k)))
        assert majority_at_k(votes, k) == approx(expected, abs=1e-12)


def test_among_very_many_repeats_the_first_k_vote():
    assert majority_at_k([RIGHT] * 251 + [*[0] * 249, *range(500)], 500) == 1


@pytest.mark.parametrize(
    ("said", "share"),
    [
        *[("aabc", 1), ("abbc", 0), ("a---", 1), ("----", 0), ("a###", 1), ("####", 0)],
        *[("aabb", 1 / 2), ("bbaa", 1 / 2), ("cb-a", 1 / 3), ("aAbc", 1), ("abBc", 0)],
    ],
)
def test_the_commonest_answer_wins_and_a_tie_is_shared(path, said, share):
    vote = make(path, said, "aaaa").summary()["ok"].majority
    assert (vote.k, vote.mean) == (4, approx((share + 1) / 2))


def test_the_vote_has_an_interval_and_is_shown_beside_pass_at_k(path, tmp_path, capsys):
    run = make(path, *["aab"] * 6, *["abb"] * 4)
    vote, wilson = (
        run.summary()["ok"].majority,
        stats.binomtest(6, 10).proportion_ci(0.95, "wilson"),
    )
    assert list(vote.values()) == approx([3, 0.6, stats.sem([1] * 6 + [0] * 4), *wilson])
    assert "pass@3 1.0000, maj@3 0.6000 (95% interval 0.3127 to 0.8318)" in repr(run)
    run.export(tmp_path / "page.html")
    assert "pass@3 100.0%, maj@3 60.0% (95% interval 31.3%" in (tmp_path / "page.html").read_text()
    assert main(["status", str(path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scores"]["ok"]["majority"] == dict(vote)
    clustered = run.summary(cluster="pair")["ok"].majority
    assert clustered.stderr == approx(stats.sem([1, 1, 1, 0, 0])) and clustered.low < vote.low
    by_pair = run.summary(by="pair")
    assert [scores["ok"].majority.mean for scores in by_pair.values()] == [1, 1, 1, 0, 0]


def test_failed_repeats_are_left_out_as_for_pass_at_k(path):
    run = make(path, "aab!", "aabb", "!!!!")
    score = run.summary()["ok"]
    assert (score.majority.k, score.majority.mean) == (max(score.pass_at_k), 0.75) == (3, 0.75)
    counted = run.summary(failed=0)["ok"].majority
    assert (counted.k, counted.mean) == (4, 0.5)


def test_scores_without_answers_have_no_vote_until_they_are_scored_again(path):
    def earlier(example, output):
        return NoAnswer(False) if output == "-" else output == "a"

    scorers = {"ok": earlier, "contains": lambda example, output: ReadScore(output == "a")}
    summary = make(path, "aab", "a--", scorers=scorers).summary()
    assert [(score.pass_at_k[3], score.majority) for score in summary.values()] == [(1, None)] * 2
    assert "answer" not in {name for record in records(path, "score") for name in record}
    assert make(path, "aab", "a--").summary()["ok"].majority.mean == 1
    assert len(records(path, "output")) == 6


def test_a_run_that_never_states_an_answer_loses_the_vote(path):
    assert make(path, "--", "-#").summary()["ok"].majority.mean == 0


def test_answers_that_were_stored_without_repeats_vote_once_there_are_some(path):
    assert make(path, "baa", "bba", repeats=1).summary()["ok"].majority is None
    assert make(path, "baa", "bba").summary()["ok"].majority.mean == 0.5


SAID = ["aAb", "bBa", "z-Z", "abc"]


def findings(path):
    check_snapshot(path)
    run = evalckpt.open_run(path)
    vote = run.summary()["ok"].majority
    return run.fallbacks["ok"], run.conflicts["ok"], run.no_answers["ok"], vote.mean


FOUND = (3, 2, 1, approx(1 / 3))


def test_each_scorer_has_its_own_vote_beside_numeric_scores(path):
    scorers = {
        "last": lambda example, output: ReadScore(output == "b", "why", answer=output),
        "length": lambda example, output: {"n": len(output), "half": 0.5},
        "ok": read,
    }
    run = make(path, *SAID, scorers=scorers)
    assert findings(path) == FOUND and run.summary()["last"].majority.mean == approx(1 / 4)
    assert set(run.to_pandas()["score.length.half"]) == {0.5}


def test_readings_survive_shards_executors_and_a_merge(path, tmp_path):
    make(tmp_path / "a", *SAID, shard=(0, 2))
    with ProcessPoolExecutor(1) as pool:
        make(tmp_path / "b", *SAID, shard=(1, 2), executor=pool)
    assert main(["merge", str(path), str(tmp_path / "a"), str(tmp_path / "b")]) == 0
    assert findings(path) == FOUND


def test_an_update_inherits_readings(path):
    calls = []
    counted = evalckpt.Scorer(lambda *both: calls.append(1) or read(*both), version=1)
    for version in (1, 2):
        make(path, *SAID, scorers={"ok": counted}, version=version, on_change="update")
    assert findings(path) == FOUND and len(calls) == 12 and len(records(path, "score")) == 24


def test_one_line_counts_unsure_verdicts_and_says_how_to_see_them(path, capsys):
    run = make(path, *SAID)
    counts = "3 verdicts rest on a fallback, and 2 outputs state two different answers"
    (line,) = (line for line in repr(run).splitlines() if counts in line)
    assert "key 0, repeat 1" in line and "report" in line
    assert main(["show", str(path), "2", "--repeat", "2", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["fallbacks"] == shown["conflicts"] == ["ok"]
    assert main(["status", str(path), "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["fallbacks"], data["conflicts"]) == ({"ok": 3}, {"ok": 2})
    runs = evalckpt.find_runs(path.parent)
    assert counts in repr(runs) and counts in repr(runs.table())
    for name, outputs in {"fallbacks": "ABZ", "conflicts": "zZ", "no_answers": "-"}.items():
        results = run.filter(lambda result, name=name: getattr(result, name)).results()
        copies = pickle.loads(pickle.dumps(list(results)))
        assert [(r.output, getattr(r, name)) for r in copies] == [(o, ["ok"]) for o in outputs]
    assert "fallback" not in repr(make(path.with_name("sure"), "ab"))


@pytest.mark.slow
def test_the_report_filters_for_unsure_verdicts(path, tmp_path, chromium):
    make(path, *SAID).export(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        page.get_by_role("link", name="3 verdicts rest on a fallback").click()
        assert keys(page) == ["0", "1", "2"]
        assert keys(choose(page, show="the output states two answers (1 example)")) == ["2"]


def board(root, measure, **runs):
    for model, said in runs.items():
        make(root / model, *said, config={"model": model})
    return evalckpt.find_runs(root).table(measure=measure)


def test_a_leaderboard_ranks_and_tests_by_pass_at_k_or_the_vote(path, capsys):
    steady, varied = ["aab"] * 8 + ["bbb"] * 8, ["abb"] * 16
    assert board(path, "mean", steady=steady, varied=varied).best == ["steady", "varied"]
    for measure, best, means in [
        ("pass@k", "varied", [1, 0.5]),
        ("maj@k", "steady", [0.5, 0]),
        ("maj@3", "steady", [0.5, 0]),
    ]:
        table = board(path, measure)
        assert table.best == [best] and list(table.to_pandas()["mean"]) == means
        assert f"ok {measure[:-1]}3" in repr(table) and "50.0%" in repr(table)
    assert list(board(path, "pass@2").to_pandas()["mean"]) == approx([2 / 3, 0.5])
    assert main(["table", str(path), "--measure", "maj@k", "--json"]) == 0
    first, second = json.loads(capsys.readouterr().out)["rows"]
    assert first["cells"]["ok"]["measure"] == "maj@3"
    assert second["p_value"] == approx(stats.binomtest(0, 8).pvalue)


def test_a_leaderboard_says_why_a_run_lacks_the_measure(path):
    make(path / "plain", "aaaa", scorers={"ok": lambda example, output: True})
    table = board(path, "maj@4", four=["aabc"], three=["aab"], one=["a"])
    assert table.best == ["four"]
    for why in ("only 3 scored repeats", "no repeats", "answers are not stored"):
        assert why in repr(table)
    assert "ok maj@3" in repr(board(path, "maj@k"))
    for measure, message in [("maj@9", "No run has maj@9"), ("best", "no measure")]:
        with pytest.raises(evalckpt.BadInput, match=message):
            board(path, measure)
