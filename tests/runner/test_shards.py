import pytest

import evalckpt
from evalckpt.store.examples import in_shard
from tests.rigs import shards
from tests.rigs.evals import counts, outputs, rows
from tests.rigs.processes import finish


@pytest.mark.slow
def test_four_shards_two_killed_resume_as_three(script):
    shards.kill_two_of_four_and_resume_as_three(script, "run")
    shards.has_one_result_for_each_example(script.folder / "run")
    assert len(script.calls) <= 400 + 2 * 2


def test_a_keys_shard_never_changes():
    keys = [0, 1, 2, 3, "0", "a", "é"]
    assert [next(i for i in range(4) if in_shard(key, (i, 4))) for key in keys] == [
        0,
        0,
        0,
        1,
        3,
        0,
        2,
    ]


def test_shards_split_one_selection_and_any_reader_sees_the_whole(attempt):
    for index in range(3):
        run = attempt(rows(50), shard=(index, 3), limit=20)
        assert 0 < len(attempt.calls) < 20
    assert counts(run) == (50, 20, 0, 30) and list(outputs(run)) == list(range(20))


def test_each_shard_finishes_its_own_rerun(attempt):
    attempt(rows(20))
    attempt(rows(20), shard=(0, 2), rerun=True)
    first = attempt.calls[:]
    attempt(rows(20), shard=(1, 2), rerun=True)
    assert sorted(first + attempt.calls) == sorted(row["question"] for row in rows(20))


@pytest.mark.parametrize("racing", [True, False])
def test_shards_that_start_with_different_configs_never_mix(script, racing):
    script.write(f"""
        name = sys.argv[1]
        def task(n):
            note(name)
            while {racing} and len(set(open("calls"))) < 2:
                time.sleep(0.01)
            return name
        shard = "ab".index(name), 2
        run = evalckpt.evaluate("run", range(40), task, config=name, version=1, shard=shard)
        assert {{result.output for result in run.values()}} == {{name, None}}
    """)
    if racing:
        printed = "".join(finish(child).stderr for child in [script.start(n) for n in "ab"])
        assert printed.count("Another writer has started run with different settings") == 1
    else:
        script.run("a")
        assert "ConfigMismatch" in script.run("b", status=1).stderr
    run = evalckpt.open_run(script.folder / "run")
    assert set(outputs(run).values()) == {run.config}
