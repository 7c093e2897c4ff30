import json

import pytest

import evalckpt
from tests.rigs.evals import counts
from tests.rigs.preloaded import Preloaded
from tests.rigs.processes import finish

pytestmark = [pytest.mark.slow, pytest.mark.posix]


EXPERIMENT = """
    import json
    import langfun as lf, pyglove as pg
    from langfun.core.eval.v2 import checkpointing

    plugin, options = sys.argv[1], json.loads(sys.argv[2])
    die_at, edited = options.pop("die_at", None), options.pop("edited", None)

    class Answer(pg.Object):
        number: int

    @pg.functor()
    def inputs():
        return [pg.Dict(x=n + 100 * (n == edited), groundtruth=Answer(2 * n)) for n in range(1, 13)]

    class Doubling(lf.eval.v2.Evaluation):
        def process(self, example):
            x = example.input.x
            note(x)
            if x == die_at:
                time.sleep(1)  # langfun's own checkpointers write in the background.
                os.kill(os.getpid(), signal.SIGKILL)
            if x == 3:
                raise ValueError("no threes")
            message = lf.llms.StaticResponse(str(2 * x + (x % 4 == 0)))("Double it.")
            shared = {1: (x, "a")}
            return Answer(int(message.text)), {"message": message, "a": shared, "b": shared}

    experiment = Doubling(inputs=inputs(), metrics=[lf.eval.v2.metrics.Match()], max_workers=4)
    make = evalckpt.langfun_plugin if plugin == "ours" else getattr(checkpointing, plugin)
    options = {"root_dir": "root", "runner": "sequential", "use_cache": "no", **options}
    options["root_dir"] = os.path.abspath(options["root_dir"])
    experiment.run(plugins=[make()], progress_tracker=None, **options)
    print(json.dumps([[float(value), value.total] for value in experiment.metrics[0].values()]))
"""
METRICS = [[8 / 12, 12], [3 / 12, 12], [0, 12], [1 / 12, 12]]


@pytest.fixture(scope="module")
def with_langfun():
    with Preloaded("langfun") as preloaded:
        yield preloaded


@pytest.fixture
def run(script, with_langfun):
    script.write(EXPERIMENT)

    def run(plugin, preloaded=True, **options):
        """Returns the metrics, and the calls that were made."""
        before, arguments = len(script.calls), (plugin, json.dumps(options))
        child = with_langfun.start(script, *arguments) if preloaded else script.start(*arguments)
        printed = finish(child, -9 if "die_at" in options else 0)
        metrics = printed.stdout and json.loads(printed.stdout.splitlines()[-1])
        return metrics, sorted(map(int, script.calls[before:]))

    return run


def test_an_experiment_with_the_plugin_is_killed_and_resumed_to_the_same_metrics(script, run):
    assert run("BulkCheckpointer", root_dir="plain") == (METRICS, list(range(1, 13)))
    run("ours", preloaded=False, die_at=8)  # So the resume has another hash seed.
    assert run("ours", runner="parallel") == (METRICS, [3, 8, 9, 10, 11, 12])
    assert run("ours", force_recompute_metrics=True, reevaluate_upon_previous_errors=False) == (
        METRICS,
        [],
    )
    (saved,) = evalckpt.find_runs(script.folder / "root")
    assert counts(saved) == (12, 11, 1, 0) and saved[3].error.message == "no threes"
    assert (saved[4].output, saved[4].scores) == ({"number": 9}, {"match.is_correct": False})
    assert saved.usage["completion_tokens"] == 19  # one for each digit, counted once


def test_the_plugin_takes_over_earlier_work_and_notices_an_edited_input(script, run):
    run("PerExampleCheckpointer", die_at=8)
    assert run("ours", edited=5)[1] == [3, 8, 9, 10, 11, 12, 105]
    (first,) = (script.folder / "root").iterdir()
    assert run("ours", id="new", warm_start_from=str(first), reprocess=[1]) == (METRICS, [1, 3])


@pytest.mark.parametrize("plugin", ["BulkCheckpointer", "PerExampleCheckpointer"])
def test_checkpoints_that_langfun_wrote_import_whole_and_without_langfun(script, run, plugin):
    run(plugin, die_at=8)
    run(plugin)
    blocked = "sys.modules['langfun'] = sys.modules['pyglove'] = None\n"
    script.write(blocked + "from evalckpt.cli.main import main\nsys.exit(main(sys.argv[1:]))")
    assert "12 examples" in script.run("import", "root", "out").stdout
    imported = evalckpt.open_run(script.folder / "out")
    assert list(imported) == list(range(1, 13)) and imported[3].error.type == "ValueError"
    assert imported.summary(failed=0)["match.is_correct"].mean == METRICS[0][0]
    result = imported[2]
    assert (result.input["x"], result.output["number"], result.metadata["b"]) == (
        2,
        4,
        {1: (2, "a")},
    )
    assert result.usage["completion_tokens"] == 1 and result.seconds > 0


def test_damaged_checkpoints_import_what_is_whole_and_execute_nothing(script):
    def record(number, output):
        kind = "langfun.core.eval.v2.example.Example"
        return json.dumps({"_type": kind, "id": number, "input": "q", "output": output})

    trap = {"_type": "function", "name": "trap.spring"}
    script.write("note('imported')", "trap.py")
    first, second = (script.folder / "root/run_1/Eval" / name for name in ("aaaa", "bbbb"))
    for folder in (first, second):
        folder.mkdir(parents=True)
    lines = [
        record(1, trap),
        record(2, "x")[:-9] + record(3, "kept"),
        "\0\0",
        record(4, "cut")[:-3],
    ]
    (first / "tmp.checkpoint.jsonl").write_text("\n".join(lines))
    (second / "checkpoint_1.jsonl").write_text(record(1, "only") + "\n")
    (second / "1.inprogress").touch()
    printed = script.evalckpt("import", "root", "out", status=1).stdout
    assert (printed.count("damaged: tmp.checkpoint.jsonl"), printed.count("torn:")) == (2, 1)
    a, b = evalckpt.find_runs(script.folder / "out")
    assert ([r.output for r in a.values()], b[1].output, script.calls) == (
        [trap, "kept"],
        "only",
        [],
    )
    assert "not empty" in script.evalckpt("import", "root", "out", status=2).stderr


def test_records_with_shared_objects_are_whole_if_a_kill_took_the_line_end_between_them(script):
    def record(number):
        example = {"_type": "langfun.core.eval.v2.example.Example", "id": number, "output": "x"}
        return json.dumps({"__context__": {"shared_objects": []}, "__root__": example})

    (folder := script.folder / "root/run_1/Eval/aaaa").mkdir(parents=True)
    (folder / "checkpoint.jsonl").write_text(record(1) + record(2) + "\n")
    assert "damaged" not in script.evalckpt("import", "root", "out").stdout
    assert list(evalckpt.open_run(script.folder / "out")) == [1, 2]
