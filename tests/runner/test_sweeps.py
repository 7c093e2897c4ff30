import pyglove as pg
import pytest

import evalckpt
from evalckpt.errors import BadInput


class Model(pg.Object):
    size: int


@pytest.fixture
def sweep(path):
    def sweep(config):
        calls = []

        def make_task(point):
            return lambda example: calls.append(point)

        scorers = {"one": lambda example, output: 1}
        runs = evalckpt.sweep(path, iter([0]), make_task, config=config, scorers=scorers)
        return runs, calls

    return sweep


def test_each_combination_is_a_run_and_an_added_value_runs_only_the_new(sweep, path):
    runs, calls = sweep({"model": pg.oneof(["a", "org/b"]), "t": 0.0})
    assert calls == [run.config for run in runs] == [{"model": m, "t": 0.0} for m in ("a", "org/b")]
    runs, calls = sweep({"model": pg.oneof(["a", "org/b"]), "t": pg.oneof([0.7, 0.0])})
    assert calls == [{"model": m, "t": 0.7} for m in ("a", "org/b")]
    frame = runs.to_pandas()
    assert list(frame["run"]) == ["model=a,t=0.7", "model=a", "model=org_b,t=0.7", "model=org_b"]
    assert list(frame["config.t"]) == [0.7, 0, 0.7, 0] and list(frame["score.one"]) == [1] * 4
    assert "4 runs" in repr(runs) and len(evalckpt.find_runs(path)) == 4


@pytest.mark.parametrize(
    ("config", "points"),
    [
        ({"a": 1}, [{"a": 1}]),
        ({"a.b": (1, pg.oneof([2, 3]))}, [{"a.b": (1, 2)}, {"a.b": (1, 3)}]),
        (
            {"a": pg.oneof([{"b": pg.oneof([1, 2])}, [3]])},
            [{"a": {"b": 1}}, {"a": {"b": 2}}, {"a": [3]}],
        ),
        ({"m": Model(pg.oneof([1, 2]))}, [{"m": Model(1)}, {"m": Model(2)}]),
        (pg.Dict(a=pg.oneof([1, 2])), [pg.Dict(a=1), pg.Dict(a=2)]),
    ],
)
def test_choices_are_found_wherever_they_stand(sweep, config, points):
    assert repr(sweep(config)[1]) == repr(points)
    assert sweep(config)[1] == []


def test_values_never_share_a_folder_leave_the_root_or_show_a_secret(sweep, path):
    values = [1, "1", "A", "a", "../../x", "x" * 400, "x" * 401]
    runs, calls = sweep({"v": pg.oneof(values), "api_key": pg.oneof(["sk-one", "sk-two"])})
    assert [run.config["v"] for run in runs] == [point["v"] for point in calls] == values
    names = {folder.name.lower() for folder in path.iterdir()}
    assert len(names) == len(values) and "sk-" not in "".join(names)


def test_a_changed_fixed_value_is_a_mismatch_and_a_range_is_refused(sweep):
    sweep({"a": pg.oneof([1, 2]), "prompt": "old"})
    with pytest.raises(evalckpt.ConfigMismatch, match="prompt"):
        sweep({"a": pg.oneof([1, 2]), "prompt": "new"})
    with pytest.raises(BadInput, match=r"pg\.oneof"):
        sweep({"a": pg.floatv(0.0, 1.0)})
