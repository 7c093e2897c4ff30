import functools
import glob
import os
import shutil
import subprocess
import sys
import textwrap

import pydantic
import pytest

import evalckpt
from evalckpt import ConfigMismatch
from tests.rigs import needs
from tests.rigs.evals import records, snapshot
from tests.rigs.needs import ROOT

SOURCE = '''
import functools, re

PROMPT = "Solve: {}"
TEMPERATURE = 0.5
PORT = 8000
DEBUG = False
URL = "http://localhost:1/v1"
API_KEY = "sk-first"
CACHE = {}
CALLS = 0
UNUSED = "a"

def helper(text):
    return text + " Be brief."

def logged(function):
    @functools.wraps(function)
    def wrapper(example):
        return function(example)
    return wrapper

class Model:
    SYSTEM = "You add."

    def ask(self, text):
        return self.SYSTEM + text + "?"

MODEL = Model()

def make(style):
    @logged
    def task(example, suffix="Answer:"):
        """Asks."""
        global CALLS
        CALLS += 1
        CACHE[example] = (TEMPERATURE, PORT, DEBUG, URL, API_KEY)  # a comment
        words = [f"{word}!" for word in (style, "Go")]
        return MODEL.ask(helper(PROMPT.format(example))) + words[0] + suffix
    return task

task = make("plain")
'''


@pytest.fixture
def load(tmp_path):
    def load(source, name="first.py"):
        (tmp_path / name).write_text(source)
        namespace = {"__name__": name.removesuffix(".py")}
        exec(compile(source, str(tmp_path / name), "exec"), namespace)
        return namespace["task"]

    return load


def edited(old, new):
    assert old in SOURCE
    return SOURCE.replace(old, new)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"Go"', '"Stop"', "task: code (changed)"),
        ("{word}!", "{word}?", "task: code (changed)"),
        ("Be brief", "Be long", "code of helper"),
        ("Solve:", "Work out:", "PROMPT"),
        ("= 0.5", "= 0.7", "TEMPERATURE"),
        ('"plain"', '"fancy"', "style"),
        ('"Answer:"', '"A:"', "argument suffix"),
        ('text + "?"', 'text + "."', "MODEL.ask"),
        ("You add", "You subtract", "SYSTEM"),
        ("return function(example)", "return function(example)[:9]", "decorator"),
    ],
)
def test_an_edit_that_may_change_outputs_is_refused_by_name(path, load, old, new, named):
    evalckpt.evaluate(path, [1], load(SOURCE))
    with pytest.raises(ConfigMismatch) as raised:
        evalckpt.evaluate(path, [1], load(edited(old, new), "second.py"))
    assert named in str(raised.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# a comment", "# another"),
        ('"""Asks."""', '"""Asks the model."""\n\n'),
        ('(style, "Go")', "(\n style,\n 'Go',\n)"),
        ("def helper(text):", "\n\ndef helper(text: str) -> str:"),
        ("sk-first", "sk-second"),
        ("CALLS = 0", "CALLS = 7"),
        ("CACHE = {}", "CACHE = {9: 9}"),
        ('UNUSED = "a"', 'UNUSED = "b"'),
    ],
)
def test_comments_layout_file_name_and_credentials_are_no_change(path, load, old, new):
    evalckpt.evaluate(path, [1], load(SOURCE))
    evalckpt.evaluate(path, [1], load(edited(old, new), "second.py"))
    assert len(records(path, "output")) == 1


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [("8000", "8001", "PORT"), ("False", "True", "DEBUG"), ("localhost", "node7", "URL")],
)
def test_a_changed_integer_flag_or_url_keeps_outputs_and_warns(path, load, old, new, named):
    evalckpt.evaluate(path, [1], load(SOURCE))
    with pytest.warns(UserWarning, match=f"reads {named}, which changed") as caught:
        run = evalckpt.evaluate(path, [1, 2], load(edited(old, new), "second.py"))
    assert caught[0].filename == __file__
    assert (len(records(path, "output")), run.earlier_outputs) == (2, 1)


def test_the_loaded_code_counts_and_not_its_file(path, load, tmp_path):
    task = load(SOURCE)
    (tmp_path / "first.py").write_text(edited("Be brief", "Be long"))
    evalckpt.evaluate(path, [1], task)
    with pytest.raises(ConfigMismatch):
        evalckpt.evaluate(path, [1], load(edited("Be brief", "Be long")))
    evalckpt.evaluate(path, [1], load(SOURCE, "third.py"))
    assert len(records(path, "output")) == 1


def test_a_task_with_no_source_works_and_its_edits_show(path, tmp_path):
    for _ in range(2):
        evalckpt.evaluate(path, [1], eval("lambda n: n + 1"))
        evalckpt.evaluate(tmp_path / "builtin", [1], str)
    assert len(records(path, "output")) == len(records(tmp_path / "builtin", "output")) == 1
    with pytest.raises(ConfigMismatch):
        evalckpt.evaluate(path, [1], eval("lambda n: n + 2"))
    with pytest.raises(ConfigMismatch):
        evalckpt.evaluate(tmp_path / "builtin", [1], repr)


class Caller:
    def __init__(self, model):
        self.model = model

    def __call__(self, example):
        return self.model


@pytest.mark.parametrize(
    "make", [Caller, lambda m: Caller(m).__call__, lambda m: functools.partial(max, [m], key=str)]
)
def test_bound_arguments_and_attributes_count(path, make):
    for _ in range(2):
        evalckpt.evaluate(path, [1], make("small"))
    with pytest.raises(ConfigMismatch):
        evalckpt.evaluate(path, [1], make("large"))


def test_version_stands_in_for_the_code(path):
    evalckpt.evaluate(path, [1], lambda n: "a", version=1, key=int)
    assert evalckpt.evaluate(path, [1], lambda n: "b", version=1, key=int)[1].output == "a"
    with pytest.raises(ConfigMismatch, match="version"):
        evalckpt.evaluate(path, [1], lambda n: "a", version=2, key=int)


def test_only_hashes_of_what_a_task_reads_are_stored(path, load):
    evalckpt.evaluate(path, [1], load(edited("return MODEL", "return 1 or MODEL")))
    stored = b"".join(snapshot(path).values())
    assert not any(text in stored for text in (b"Solve", b"localhost", b"sk-first"))


def test_credentials_are_in_no_file_or_message_and_may_be_rotated(path, capsys):
    def run(secret, examples):
        config = {
            "api_key": secret + "a",
            "client": {"headers": [{"Authorization": f"Bearer {secret}b"}]},
            "login": pydantic.SecretStr(secret + "c"),
            "max_tokens": 5,
            "answer_key": "k",
        }
        told = [f"refused {secret}a {secret}b {secret}c"]

        def task(n):
            if n:
                raise PermissionError(told[0])

        return evalckpt.evaluate(path, examples, task, config=config, key=int)

    run("sk-old", [0, 1])
    result = run("sk-new", [0, 1])
    assert len(records(path, "output")) == 1
    assert result.config == {"client": {"headers": [{}]}, "max_tokens": 5, "answer_key": "k"}
    seen = b"".join(snapshot(path).values()).decode() + str(result) + capsys.readouterr().err
    assert "refused ****" in seen and "sk-" not in seen


def other_python():
    folder = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    for minor in {10, 11, 12, 13} - {sys.version_info.minor}:
        found = [
            *glob.glob(f"{folder}/versions/3.{minor}.*/bin/python"),
            f"python3.{minor}",
            ROOT / f".tools/bin/python3.{minor}",
        ]
        for program in filter(None, map(shutil.which, found)):
            if subprocess.run([program, "-V"], capture_output=True).returncode == 0:
                yield program
                break


def test_the_source_hash_is_the_same_on_other_pythons(tmp_path):
    programs = list(other_python()) or needs.absent("needs a second Python, 3.10 to 3.13")
    (tmp_path / "subject.py").write_text(SOURCE)
    # msgspec is compiled for one Python, so the other gets a stand-in for its JSON encoder.
    (tmp_path / "show.py").write_text(
        textwrap.dedent(f"""
        import json, sys, types
        package = sys.modules["evalckpt"] = types.ModuleType("evalckpt")
        package.__path__ = {evalckpt.__path__!r}
        encode = lambda value: json.dumps(value, sort_keys=True).encode()
        encoder = lambda **_: types.SimpleNamespace(encode=encode)
        msgspec = sys.modules["msgspec"] = types.ModuleType("msgspec")
        msgspec.json = types.SimpleNamespace(Encoder=encoder)
        ignore = lambda *_, **__: None
        msgspec.Struct = type("Struct", (), dict(__init_subclass__=ignore, __init__=ignore))
        from evalckpt.records.inspection import makeup_of
        import subject
        makeup = makeup_of(subject.task)
        print(sorted((name, part.split("/")[0]) for name, part in makeup.parts.items()))
        print(sorted(makeup.switches.items()))
        """)
    )
    printed = {
        subprocess.check_output([program, tmp_path / "show.py"], text=True)
        for program in [sys.executable, *programs]
    }
    assert len(printed) == 1 and "''" not in printed.pop()
