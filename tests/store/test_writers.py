"""Writers that are at work at the same time."""

import pytest

import evalckpt
from evalckpt import PerExampleCheckpointer
from tests.rigs.evals import Eval, rows
from tests.rigs.folds import fold
from tests.rigs.needs import ROOT


def test_of_two_writers_that_save_one_key_the_older_wins_for_every_reader(path):
    with (
        PerExampleCheckpointer(path, shard=(0, 2)) as older,
        PerExampleCheckpointer(path, shard=(0, 3)) as newer,
    ):
        newer.save("a", "newer")
        assert evalckpt.open_run(path)["a"].output == "newer"
        older.save("a", "older")
    assert evalckpt.open_run(path)["a"].output == "older"
    assert fold(path) == fold(path, 0)


@pytest.mark.parametrize("seed", range(4))
def test_the_order_in_which_writers_are_read_changes_nothing(path, seed):
    def evaluate(shard, task, name):
        scorers = {"s": evalckpt.Scorer(lambda n, _: evalckpt.Score(1, name), version=1)}
        keywords = {"key": int, "version": 1, "shard": shard, "scorers": scorers}
        evalckpt.evaluate(path, range(6), task, **keywords)

    def older(n):
        """While it is at work, another writer does the same examples, and leaves a step."""
        if n == 0:
            with pytest.raises(KeyboardInterrupt):
                evaluate(None, newer, "newer")
        return 1 / (evalckpt.step("a", int, n) % 2)

    def newer(n):
        if evalckpt.step("a", int, n) == 4:
            raise KeyboardInterrupt
        return 1 / (n % 3)

    evalckpt.evaluate(path, range(6), float, key=int, version=1, only=[5])
    evaluate((0, 1), older, "older")
    assert fold(path) == fold(path, seed)
    golden = ROOT / "tests/golden/format-1/every-record"
    assert fold(golden) == fold(golden, seed)


def test_a_score_that_is_read_before_its_output_counts(path):
    Eval(path)(rows(3), scorers=None)
    Eval(path)(rows(3))
    assert [result.scores for result, _, _ in fold(path, 0)[0]] == [{"correct": True}] * 3
