"""Watching which files are opened must not show, and must not cost more than linear work."""

import builtins
import copy
import inspect
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

import evalckpt
from evalckpt.dependencies.project import Project
from evalckpt.store.write.user_files import UserFiles

PLACES = [(builtins, "open"), (os, "open"), (os, "replace"), (os, "rename")]


def in_a_task(path, function):
    """Calls the function while opens are watched, and returns its value as it is."""
    values = []
    run = evalckpt.evaluate(path, [0], lambda _: values.append(function()), key=int)
    assert run[0].error is None, run[0].error.traceback
    return values[0]


def test_open_as_a_class_attribute_is_not_bound_during_or_after_the_run(path):
    def make():
        class Store:
            opener = open

        Store().opener(__file__).close()
        return Store

    in_a_task(path, make)().opener(__file__).close()


@pytest.mark.parametrize(("module", "name"), PLACES)
def test_a_watched_function_passes_for_the_real_one(path, module, name):
    real = getattr(module, name)
    facts = repr(real), real.__name__, real.__doc__, real.__module__, inspect.signature(real)

    def check(function):
        assert function == real == function and hash(function) == hash(real)
        assert (function in os.supports_dir_fd) == (real in os.supports_dir_fd)
        assert inspect.isbuiltin(function)
        assert (repr(function), function.__name__, function.__doc__) == facts[:3]
        assert inspect.signature(function) == facts[4]
        assert copy.copy(function) is copy.deepcopy([function])[0] is function
        for dumps in (pickle.dumps, cloudpickle.dumps):
            assert pickle.loads(dumps(function)) == real

    def during():
        watched = getattr(module, name)
        assert watched is not real
        assert pickle.loads(pickle.dumps(watched)) is watched
        check(watched)
        check(real)
        return watched, pickle.dumps([watched, real])

    watched, pickled = in_a_task(path, during)
    check(watched)
    assert getattr(module, name) is real and real.__module__ == facts[3]
    assert all(function is real for function in pickle.loads(pickled))
    load = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'evalckpt' not in sys.modules"
    subprocess.run([sys.executable, "-c", load], input=pickled, check=True)


def test_shutil_removes_a_tree_as_safely_when_a_task_is_the_first_to_import_it(path, tmp_path):
    (tmp_path / "tree/inner").mkdir(parents=True)

    def remove():
        fresh = {"__name__": "shutil"}
        exec(inspect.getsource(shutil), fresh)
        fresh["rmtree"](tmp_path / "tree")
        return fresh["rmtree"].avoids_symlink_attacks

    assert in_a_task(path, remove) == shutil.rmtree.avoids_symlink_attacks
    assert not (tmp_path / "tree").exists()


def read_on_a_pool(number):
    def read():
        with open(f"doc{number}.txt") as file:
            return file.read()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result()


def reads_then_steps(example):
    return evalckpt.step("upper", str.upper, read_on_a_pool(example["number"]))


def reads_in_a_step(example):
    return evalckpt.step("read", read_on_a_pool, example["number"])


def reads_in_a_step_edited(example):
    return evalckpt.step("read", read_on_a_pool, example["number"]) + ""


@pytest.fixture
def work(monkeypatch):
    """Counts the file names that are spelled, located or offered to an owner."""
    done = []
    share = UserFiles.share

    def counted_share(self, source, owner, names=None):
        done.extend(self.owned_by(source) if names is None else names)
        share(self, source, owner, names)

    def counted(method):
        return lambda self, name, *more: done.append(name) or method(self, name, *more)

    monkeypatch.setattr(UserFiles, "share", counted_share)
    for name in ("spellings", "locate"):
        monkeypatch.setattr(Project, name, counted(getattr(Project, name)))
    return done


@pytest.mark.parametrize("is_named", [True, False])
@pytest.mark.parametrize(
    "tasks", [[reads_then_steps] * 2, [reads_in_a_step, reads_in_a_step_edited]]
)
def test_files_read_on_a_pool_cost_linear_work_and_edits_are_noticed(
    tmp_path, monkeypatch, work, is_named, tasks
):
    def evaluate(task):
        return evalckpt.evaluate("run", examples, task, key="number", on_change="update")

    amounts = []
    for size in (25, 100):
        (folder := tmp_path / str(size)).mkdir()
        monkeypatch.chdir(folder)
        examples = [{"number": n, "file": f"doc{n}.txt" if is_named else ""} for n in range(size)]
        for number in range(size):
            (folder / f"doc{number}.txt").write_text("old")
        work.clear()
        for task in tasks:
            evaluate(task)
        amounts.append(len(work))
    assert amounts[1] < 5 * amounts[0]
    (folder / "doc57.txt").write_text("edited")
    assert evaluate(tasks[1])[57].output.lower() == "edited"
