"""An executor's worker runs what the driver has inspected, or the run stops."""

import json
import shutil
import sys
import textwrap

import pytest

from tests.rigs import needs

pytestmark = pytest.mark.slow

DRIVER = """
import concurrent.futures, contextlib, functools, importlib, json, multiprocessing, os, sys
from pathlib import Path
import evalckpt

sys.dont_write_bytecode = True
os.environ["PYTHONDONTWRITEBYTECODE"] = "1"

@contextlib.contextmanager
def workers(*initializer):
    if sys.argv[1] != "dask":
        context = multiprocessing.get_context(sys.argv[1])
        with concurrent.futures.ProcessPoolExecutor(1, context, *initializer) as pool:
            yield pool
        return
    from distributed import Client, LocalCluster
    with LocalCluster(
        n_workers=1, threads_per_worker=1, processes=True, host="127.0.0.1",
        dashboard_address="127.0.0.1:0", local_directory="dask",
    ) as cluster, Client(cluster) as client:
        for function in initializer:
            client.run(function)
        yield client.get_executor()

def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))

def start(name, task, executor, **keywords):
    try:
        run = evalckpt.evaluate(name, [1, 2], task, executor=executor, **keywords)
        found = next(iter(run.results()))
        print(json.dumps([name, found.output or str(found.error)]))
    except evalckpt.RunStopped as error:
        assert evalckpt.open_run(name).counts.pending == 2
        print(json.dumps([name, "stopped: " + str(error).split("differ: ")[1].split(". ")[0]]))
"""


def play(script, engine, main, **modules):
    """Run `main` as a script's main part, and return what each `start` gave."""
    for name, source in modules.items():
        (script.folder / f"{name}.py").write_text(textwrap.dedent(source))
    top, _, body = textwrap.dedent(main).rpartition("# main\n")
    source = f"{DRIVER}{top}\nif __name__ == '__main__':\n{textwrap.indent(body, '    ')}"
    (script.folder / "main.py").write_text(source)
    return dict(map(json.loads, script.run(engine).stdout.splitlines()))


@pytest.mark.parametrize("engine", ["fork", "spawn", "forkserver", "dask"])
def test_workers_that_stay_up_during_an_edit_stop_the_run(script, engine):
    tasks = """
        PROMPT = "old"
        def shout(text):
            return text.upper()
        def task(n):
            return shout(PROMPT)
        def lazy(n):
            from prompts import TEXT
            return TEXT
    """
    main = """
        import tasks
        # main
        with workers() as pool:
            start("first", tasks.task, pool)
            start("lazy", tasks.lazy, pool)
            edit("tasks.py", "def shout", "# A comment.\\ndef shout")
            importlib.reload(tasks)
            start("comment", tasks.task, pool)
            tasks.PROMPT = "set"
            start("set", tasks.task, pool)
            start("version", tasks.task, pool, version=1)
            start("ignored", tasks.task, pool, ignore=["PROMPT"])
            edit("tasks.py", "upper", "title")
            importlib.reload(tasks)
            start("code", tasks.task, pool)
            edit("tasks.py", "old", "newer")
            importlib.reload(tasks)
            start("both", tasks.task, pool)
            edit("prompts.py", "old", "newer")
            start("lazy edited", tasks.lazy, pool)
            pool.submit(exec, "import importlib, tasks, prompts; importlib.reload(tasks);"
                "importlib.reload(prompts)", {}).result()
            start("reloaded", tasks.task, pool)
            start("lazy reloaded", tasks.lazy, pool)
            edit("tasks.py", '"newer"', '"new" + "est"')
            pool.submit(exec, "import importlib, tasks; importlib.reload(tasks)", {}).result()
            start("ahead", tasks.task, pool)
    """
    assert play(script, engine, main, tasks=tasks, prompts="TEXT = 'old' * 2") == {
        "first": "OLD",
        "lazy": "oldold",
        "comment": "OLD",
        "set": "stopped: PROMPT in tasks.py",
        "version": "OLD",
        "ignored": "OLD",
        "code": "stopped: code of shout in tasks.py",
        "both": "stopped: PROMPT in tasks.py, code of shout in tasks.py",
        "lazy edited": "stopped: prompts.TEXT in prompts.py",
        "reloaded": "Newer",
        "lazy reloaded": "newernewer",
        "ahead": "stopped: PROMPT in tasks.py",
    }


def test_code_inside_a_librarys_object_is_compared_too(script):
    tasks = """
        import jinja2
        ENDING = "!"
        def loud(text):
            return text.upper() + ENDING
        TEMPLATES = jinja2.Environment()
        TEMPLATES.filters["loud"] = loud
        def task(n):
            return TEMPLATES.from_string("{{ 'a' | loud }}").render()
    """
    main = """
        import tasks
        # main
        with workers() as pool:
            start("first", tasks.task, pool)
            start("again", tasks.task, pool)
            edit("tasks.py", "upper", "title")
            importlib.reload(tasks)
            start("edited", tasks.task, pool)
    """
    found = play(script, "spawn", main, tasks=tasks)
    assert (found["first"], found["again"]) == ("A!", "A!")
    assert found["edited"].startswith("stopped: code of") and "loud" in found["edited"]


def test_a_new_worker_does_not_run_a_file_that_was_edited_after_the_driver_imported_it(script):
    main = """
        import tasks
        # main
        edit("tasks.py", "n + 1", "n + 100")
        with workers() as pool:
            start("run", tasks.task, pool)
    """
    found = play(script, "spawn", main, tasks="def task(n):\n    return n + 1")
    assert found == {"run": "stopped: the task's code"}


@pytest.mark.parametrize(("engine", "right"), [("fork", "brief"), ("spawn", None)])
def test_a_sweep_that_sets_a_global_saves_no_output_of_another_choice(script, engine, right):
    main = """
        SYSTEM = None
        def task(n):
            return SYSTEM
        def make_task(config):
            global SYSTEM
            SYSTEM = config["system"]
            return task
        # main
        import pyglove as pg
        config = {"system": pg.oneof(["brief", "long", None])}
        with workers() as pool, contextlib.suppress(evalckpt.RunStopped):
            evalckpt.sweep("runs", [1], make_task, config=config, executor=pool)
        for run in map(evalckpt.open_run, Path("runs").iterdir()):
            done = [r.output for r in run.results() if r.status != "pending"]
            print(json.dumps([run.config["system"], done]))
    """
    assert play(script, engine, main) == {"brief": [], "long": [], None: [], right: [right]}


def test_a_value_that_the_driver_has_cleared_is_not_taken_for_one_that_a_worker_has_set(script):
    tasks = """
        SYSTEM, SETTINGS = " be brief".strip(), {"stop": "."}
        def clear():
            global SYSTEM
            SYSTEM = SETTINGS["stop"] = None
        def task(n):
            return SYSTEM, SETTINGS["stop"]
    """
    main = """
        import tasks
        # main
        tasks.clear()
        with workers() as pool:
            start("run", tasks.task, pool)
    """
    found = play(script, "spawn", main, tasks=tasks)
    assert found == {"run": 'stopped: SETTINGS["stop"] in tasks.py, SYSTEM in tasks.py'}


@pytest.mark.parametrize("engine", ["fork", "spawn", "dask"])
def test_what_a_worker_sets_for_itself_is_no_difference(script, engine):
    tasks = """
        import dataclasses, os, random, time
        from pathlib import Path
        MODEL, CLIENT, STATE, SEEN = None, None, {}, []
        SEED = -1
        BEGAN, HERE, RANDOM = time.time(), Path(__file__).parent / "data", random.Random(0)
        def set_up():
            global MODEL, SEED
            MODEL, SEED, STATE["name"], os.environ["FLAVOUR"] = "model", 7, "state", "mint"
        def remember(n, into):
            for target in [into]:
                target.append(n)
        def task(n):
            global CLIENT
            CLIENT = CLIENT or "client"
            remember((RANDOM.random(), BEGAN, HERE), SEEN)
            return [MODEL, SEED, CLIENT, STATE["name"], os.environ.get("FLAVOUR")]
        class Dropping:
            def __init__(self):
                self.cache = {"large": 1}
            def __getstate__(self):
                return {"cache": None}
            def __call__(self, n):
                return "cached" if self.cache else "computed"
    """
    main = """
        import dataclasses, time, uuid, tasks
        RUN_ID = uuid.uuid4().hex
        @dataclasses.dataclass
        class Style:
            words: frozenset = frozenset("abc")
        STYLE = Style()
        def own(n):
            return ARGS["note"] if n < 0 else len(RUN_ID) + len(vars(STYLE))
        # main
        ARGS = {"note": "only here"}
        with workers(tasks.set_up) as pool:
            start("first", tasks.task, pool)
            start("again", tasks.task, pool)
            start("own", own, pool)
            start("dropping", tasks.Dropping(), pool)
            for word in "ab":
                start(word, lambda n: word + ARGS["note"], pool)
    """
    made = ["model", 7, "client", "state", "mint"]
    assert play(script, engine, main, tasks=tasks) == {
        "first": made,
        "again": made,
        "own": 33,
        "dropping": "computed",
        "a": "aonly here",
        "b": "bonly here",
    }


ELSEWHERE = """
    import pickle, subprocess, tasks
    SERVE = "import pickle, sys; f, a = pickle.load(sys.stdin.buffer); " \\
        "pickle.dump(f(*a), sys.stdout.buffer)"
    class Elsewhere(concurrent.futures.Executor):
        def submit(self, function, *args):
            future, sent = concurrent.futures.Future(), pickle.dumps((function, args))
            command = [*PYTHON, "-c", SERVE]
            out = subprocess.run(command, input=sent, cwd="../copy", stdout=-1, check=True).stdout
            future.set_result(pickle.loads(out))
            return future
    # main
    start("same", tasks.task, Elsewhere())
    edit("../copy/tasks.py", '"low"', '"lower"')
    start("outdated", tasks.task, Elsewhere())
"""


@pytest.mark.parametrize("is_other_python", [False, True])
def test_a_worker_may_have_the_project_at_another_path(script, is_other_python):
    python = list(map(str, needs.newest_python())) if is_other_python else [sys.executable]
    tasks = """
        from pathlib import Path
        DATA, EFFORT = Path(__file__).parent / "data", "low"
        def configure(effort):
            global EFFORT
            EFFORT = effort
        def task(n):
            return [f"{word}!" for word in (DATA.name, EFFORT)]
    """
    script.folder = script.folder / "project"
    script.folder.mkdir()
    (script.folder / "tasks.py").write_text(textwrap.dedent(tasks))
    shutil.copytree(script.folder, script.folder.parent / "copy")
    assert play(script, "", f"\n    PYTHON = {python!r}{ELSEWHERE}") == {
        "same": ["data!", "low!"],
        "outdated": "stopped: EFFORT in tasks.py",
    }
