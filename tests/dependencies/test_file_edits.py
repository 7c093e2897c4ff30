"""Edits to files that are made during a run, read through a cache, or opened in an unusual way."""

import bz2
import codecs
import configparser
import fileinput
import gzip
import linecache
import lzma
import os
import subprocess
import sys
import tarfile
import time
import tokenize
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest

import evalckpt
from evalckpt import ConfigMismatch
from tests.rigs.evals import outputs, records


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys.modules["__main__"], "__file__", None, raising=False)


def first_line(opener):
    def read(name):
        with opener(name) as file:
            return file.readline()

    return read


def in_zip(name):
    with zipfile.ZipFile(name) as archive:
        return archive.read("x")


def in_tar(name):
    with tarfile.open(name) as archive:
        return archive.getnames()


def zip_with(name, text):
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr("x", text)


def tar_with(name, text):
    with tarfile.open(name, "w") as archive:
        archive.addfile(tarfile.TarInfo(text))


def section_with(name, text):
    Path(name).write_text(f"[{text}]")


def sections(name):
    parser = configparser.ConfigParser()
    parser.read(name)
    return parser.sections()


def packed(module):
    return lambda name, text: Path(name).write_bytes(module.compress(text.encode()))


def plain(name, text):
    Path(name).write_text(text)


own_open = open
READERS = {
    "loadtxt": (plain, lambda name: float(np.loadtxt(name))),
    "genfromtxt": (plain, lambda name: float(np.genfromtxt(name))),
    "fromfile": (plain, lambda name: np.fromfile(name, sep=" ").tolist()),
    "bz2": (packed(bz2), first_line(bz2.open)),
    "lzma": (packed(lzma), first_line(lzma.open)),
    "gzip": (packed(gzip), first_line(gzip.open)),
    "tarfile": (tar_with, in_tar),
    "zipfile": (zip_with, in_zip),
    "codecs": (plain, first_line(codecs.open)),
    "tokenize": (plain, first_line(tokenize.open)),
    "linecache": (plain, lambda name: linecache.getline(os.path.abspath(name), 1)),
    "fileinput": (plain, first_line(fileinput.FileInput)),
    "configparser": (section_with, sections),
    "an alias": (plain, lambda name: first_line(own_open)(name)),
}


@pytest.mark.filterwarnings("ignore:codecs.open")
@pytest.mark.parametrize(("write", "read"), READERS.values(), ids=READERS)
def test_a_file_counts_however_it_is_opened(write, read):
    def evaluate(**keywords):
        return evalckpt.evaluate("run", [0], lambda _: read("TABLE".lower()), key=int, **keywords)

    write("table", "1")
    first = outputs(evaluate())
    write("table", "22")
    with pytest.raises(ConfigMismatch, match=r"table \(changed\)") as raised:
        evaluate()
    assert "ignore=" not in str(raised.value)
    assert first != outputs(evaluate(on_change="update")) == {0: read("table")}


def test_source_that_a_traceback_shows_does_not_count():
    Path("tool.py").write_text("1 / 0")
    code = compile("1 / 0", os.path.abspath("tool.py"), "exec")

    def task(_):
        try:
            exec(code)
        except ZeroDivisionError:
            return traceback.format_exc()

    assert "1 / 0" in evalckpt.evaluate("run", [0], task, key=int)[0].output
    assert not records(Path("run"), "file")


def save_as_an_editor(name, text):
    time.sleep(0.03)
    save = "import os, sys; open('.new', 'w').write(sys.argv[2]); os.replace('.new', sys.argv[1])"
    subprocess.run([sys.executable, "-S", "-c", save, name, text], check=True)
    time.sleep(0.03)


EDITED = """
    NAMES = ["rules"]
    def task(n):
        pay(n)
        return {read}
"""
READS = [
    "open('rules.txt').read()",
    "open(NAMES[n * 0] + '.txt').read()",
    "[__import__('os').system and open(name + '.txt').read() for name in NAMES][0]",
]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("done", [0, 2])
def test_a_file_that_an_editor_saves_before_its_first_read_counts(edited, monkeypatch, read, done):
    def evaluate(size=4, on_change="refuse"):
        return "".join(outputs(edited.run(range(size), on_change=on_change)).values())

    Path("rules.txt").write_text("A")
    edited.write(EDITED.format(read=read))
    assert not done or evaluate(done) == "AA"
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr("builtins.pay", lambda n: n == done and save_as_an_editor("rules.txt", "B"))
        evaluate()
    if done:
        assert "system" in read or any("rules.txt was edited" in str(w.message) for w in caught)
        with pytest.raises(ConfigMismatch, match=r"rules\.txt"):
            evaluate()
    assert evaluate(on_change="restart") == "BBBB"
    Path("rules.txt").write_text("C")
    with pytest.raises(ConfigMismatch, match=r"rules\.txt"):
        evaluate()


@pytest.mark.parametrize("name", ["'printed.txt'", "f'printed_{n}.txt'", "f'{n}.txt'"])
def test_a_file_that_a_subprocess_writes_over_does_not_count(edited, path, name):
    edited.write(f"""
        import subprocess, pathlib, time
        def task(n):
            time.sleep(0.02)
            subprocess.run(f"echo {{pay(n)}} > " + {name}, shell=True)
            return pathlib.Path({name}).read_text()
    """)
    for calls in ([0, 1], []):
        for run in ("first", "second", "third"):
            edited.path = path.with_name(run)
            assert edited.pays([0, 1], on_change="refuse") == calls


def notebook(source):
    """Runs a cell, and returns a function that evaluates its `task`."""
    Path("prompt.txt").write_text("old")
    prelude = "import functools, pathlib\ndef read(name): return pathlib.Path(name).read_text()\n"
    Path("cell.py").write_text(prelude + source)
    names = {"__name__": "cell"}
    exec(compile(prelude + source, os.path.abspath("cell.py"), "exec"), names)

    def evaluate():
        run = evalckpt.evaluate("run", [0, 1], names["task"], key=int, on_change="update")
        return list(outputs(run).values())

    return names, evaluate


CACHED = """
@functools.{}
def prompt(): return {}
def task(n): return {}
"""
LITERAL = "pathlib.Path('prompt.txt').read_text()"
CLEARED = {
    "cache": CACHED.format("cache", LITERAL, "prompt()"),
    "through a helper": CACHED.format("lru_cache(2)", "read('prompt' + '.txt')", "prompt()"),
    "in a step": CACHED.format("cache", LITERAL, "step('s', prompt)") + "from evalckpt import step",
    "cached_property": "class Task:\n    @functools.cached_property\n"
    "    def prompt(self): return read('prompt.txt')\n"
    "    def __call__(self, n): return self.prompt\ntask = Task()",
}


@pytest.mark.parametrize("source", CLEARED.values(), ids=CLEARED)
def test_an_update_in_the_same_process_gets_the_new_text_of_a_cached_file(source):
    _, evaluate = notebook(source)
    assert evaluate() == ["old"] * 2
    for text in ("newer", "newest"):
        Path("prompt.txt").write_text(text)
        assert evaluate() == [text] * 2


def test_a_cache_that_was_filled_before_any_run_is_cleared_after_an_edit():
    _, evaluate = notebook(CLEARED["cache"] + "prompt()")
    Path("prompt.txt").write_text("newer")
    assert evaluate() == ["newer"] * 2


def test_a_cache_whose_file_is_unchanged_is_left_alone():
    names, evaluate = notebook(CLEARED["cache"])
    evaluate()
    evaluate()
    assert names["prompt"].cache_info().currsize == 1


@pytest.mark.parametrize(
    "body",
    [
        "if 'p' not in KEPT: KEPT['p'] = read('prompt.txt')\n    return KEPT['p']",
        "global KEPT\n    if not KEPT: KEPT = read('prompt.txt')\n    return KEPT",
    ],
)
def test_a_cache_that_cannot_be_cleared_is_refused_until_it_is_emptied(body):
    names, evaluate = notebook(f"KEPT = {{}}\ndef task(n):\n    {body}")
    evaluate()
    Path("prompt.txt").write_text("old")
    assert evaluate() == ["old"] * 2
    Path("prompt.txt").write_text("newer")
    with pytest.raises(ConfigMismatch, match=r"prompt\.txt has changed.*Restart the kernel"):
        evaluate()
    names["KEPT"] = {}
    assert evaluate() == ["newer"] * 2


@pytest.mark.filterwarnings("ignore:prompt.txt was edited")
def test_a_cache_of_a_file_that_the_task_itself_writes_is_not_refused():
    body = """if 'p' not in KEPT: KEPT['p'] = read('prompt.txt')
    with open('prompt.txt', 'a') as file: file.write('more')
    return KEPT['p']"""
    _, evaluate = notebook(f"KEPT = {{}}\ndef task(n):\n    {body}")
    assert evaluate() == evaluate() == ["old"] * 2


def test_a_function_that_keeps_something_else_and_reads_each_time_is_not_refused():
    body = "if n not in SEEN: SEEN[n] = 1\n    return read('prompt.txt')"
    _, evaluate = notebook(f"SEEN = {{}}\ndef task(n):\n    {body}")
    evaluate()
    Path("prompt.txt").write_text("newer")
    assert evaluate() == ["newer"] * 2
