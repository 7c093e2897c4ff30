"""Asking for work again, when the first asking was cut short."""

import os
import signal

import pytest

import evalckpt
from tests.rigs.evals import counts, rows


@pytest.mark.parametrize("again", ["rerun", "rescore"])
@pytest.mark.parametrize("judges", [1, 2])
def test_a_signal_during_the_last_judge_call_costs_nothing_again(attempt, again, judges):
    judged = []

    def judge(example, output):
        judged.append(example["id"])
        if len(judged) == 2 * 200 * judges - (judges - 1):
            os.kill(os.getpid(), signal.SIGTERM)
        return True

    scorers = {f"judge{n}": evalckpt.Scorer(judge, version=1) for n in range(judges)}
    attempt(rows(200), scorers=scorers)
    with pytest.raises(SystemExit):
        attempt(rows(200), scorers=scorers, **{again: True})
    assert attempt(rows(200), scorers=scorers, **{again: True}).state == "complete"
    assert attempt.calls == [] and len(judged) == 2 * 200 * judges
    attempt(rows(200), scorers=scorers, **{again: True})
    assert len(judged) == 3 * 200 * judges


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ({"only": [0, 1]}, [0, 1]),
        ({"only": [0, 8]}, [0, 8]),
        ({"limit": 3}, [0, 1, 2]),
        ({"only": [5, 6, 7, 8, 9]}, [6, 7, 8, 9]),  # all that is left, as a filter would pick it
        ({"shard": (0, 1)}, [6, 7, 8, 9]),
    ],
)
def test_a_request_for_less_than_an_open_rerun_has_left_is_a_new_one(attempt, selection, expected):
    attempt(rows(10))
    attempt.interrupted(rows(10), "é6?", rerun=True)
    attempt(rows(10), rerun=True, **selection)
    assert attempt.calls == [f"é{n}?" for n in expected]
    assert counts(attempt(rows(10))) == (10, 10, 0, 0)
    assert attempt.calls == [f"é{n}?" for n in range(6, 10) if n not in expected]


def test_an_open_rerun_is_finished_by_other_shards_and_says_so(attempt, capsys):
    attempt(rows(20))
    attempt.interrupted(rows(20), "é12?", rerun=True)
    made = []
    for index in range(3):
        attempt(rows(20), rerun=True, shard=(index, 3))
        made += attempt.calls
    assert sorted(made) == [f"é{n}?" for n in range(12, 20)]
    assert "finishes an interrupted rerun" in capsys.readouterr().err
    attempt(rows(20), rerun=True)
    assert len(attempt.calls) == 20


@pytest.mark.parametrize("selection", [{"limit": 2}, {"only": [1]}, {"shard": (0, 2)}])
def test_a_clean_call_on_a_selection_is_partial(attempt, selection):
    assert attempt(rows(9), **selection).state == evalckpt.open_run(attempt.path).state == "partial"
