import ast
import dataclasses
import functools
import re

import nbclient
import nbformat
import pydantic
import pytest

import evalckpt
from evalckpt import ConfigMismatch
from tests.rigs.evals import records, rows, snapshot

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
        ("localhost", "node7"),
        ("False", "True"),
        ("CALLS = 0", "CALLS = 7"),
        ("CACHE = {}", "CACHE = {9: 9}"),
        ('UNUSED = "a"', 'UNUSED = "b"'),
    ],
)
def test_comments_layout_file_name_and_credentials_are_no_change(path, load, old, new):
    evalckpt.evaluate(path, [1], load(SOURCE))
    evalckpt.evaluate(path, [1], load(edited(old, new), "second.py"))
    assert len(records(path, "output")) == 1


def test_a_changed_port_keeps_outputs_with_a_note(path, load, capsys):
    evalckpt.evaluate(path, [1], load(SOURCE))
    run = evalckpt.evaluate(path, [1, 2], load(edited("8000", "8001"), "second.py"))
    assert "a new value of PORT" in capsys.readouterr().err
    assert (len(records(path, "output")), run.earlier_outputs) == (2, 0)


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
    seen = str(snapshot(path)) + str(result) + capsys.readouterr().err
    assert "refused ****" in seen and "sk-" not in seen


def test_a_password_in_a_url_is_in_no_file_and_may_be_rotated(path):
    def task(n):
        if n:
            raise ConnectionError("bad password first-word")

    for password in ("first-word", "second-word"):
        config = {"url": f"postgres://me:{password}@host/db"}
        run = evalckpt.evaluate(
            path, [0, 1], task, config=config, custom=config, retry_errors=False
        )
    assert len(records(path, "output")) == 1 and "me:****" in run.config["url"]
    assert b"-word" not in b"".join(snapshot(path).values())


def test_inspection_imports_nothing_and_runs_nothing(script):
    (script.folder / "late.py").write_text("open('calls', 'a').write('imported')\nX = 1")
    script.write("""
        class Meta(type):
            def __getattr__(cls, name): return note(name)
        class Odd(dict, metaclass=Meta):
            __class__ = property(lambda self: note("class"))
            value = property(lambda self: note("property"))
            def __getattr__(self, name): return note(name)
            def __iter__(self): return note("iter")
            def __eq__(self, other): return note("eq")
            def __repr__(self): return note("repr")
            def __len__(self): return note("len")
            def items(self): return note("items")
            def __call__(self): return note("call")
        class Proxy:
            def __getattribute__(self, name): return note(name)
        odd, held, proxy = Odd(a=1), [Odd(), Proxy()], Proxy()
        def task(e):
            import late
            return late.X, odd, odd.value, odd.missing, odd["a"], odd(), held, proxy, proxy.x, Odd
        evalckpt.evaluate("run", [1], task, limit=0)
    """)
    assert script.run().stderr == "" and script.calls == []


def test_a_dry_run_lists_what_is_followed_passed_over_and_unseen(path, load, capsys):
    source = edited("words = [", "words = [os.getenv('STYLE'), os.getenv(example), ENCODER] + [")
    source += "import os, msgspec\nENCODER = msgspec.json.Encoder()"
    evalckpt.evaluate(path, [1], load(source), dry_run=True, ignore=["TEMPERATURE"])
    printed = capsys.readouterr().out
    followed, passed_over, unseen = re.split("passed over:|cannot be seen:", printed)[:3]
    assert all(name in followed for name in ("PROMPT", "code of helper", "$STYLE", "msgspec"))
    for line in ("PORT: an address", "API_KEY: a credential", "CACHE: the task writes it"):
        assert line in passed_over
    assert "TEMPERATURE: it is ignored" in passed_over
    assert "ENCODER: it is a library's" in unseen and "works out a name" in unseen
    assert not path.exists() and "sk-first" not in printed


def test_a_refusals_names_can_be_ignored_and_come_back(path, load):
    task = load(edited('"plain"', '"fancy"'), "second.py")
    evalckpt.evaluate(path, [1], load(SOURCE))
    with pytest.raises(ConfigMismatch) as raised:
        evalckpt.evaluate(path, [1], task)
    names = ast.literal_eval(re.search(r"ignore=(.*)\.", str(raised.value))[1])
    assert names == ["style"]
    evalckpt.evaluate(path, [1], task, ignore=names)
    assert len(records(path, "output")) == 1
    with pytest.raises(ConfigMismatch, match="style"):
        evalckpt.evaluate(path, [1], task)


def test_a_function_and_a_prompt_can_be_ignored_by_name(path, load):
    evalckpt.evaluate(path, [1], load(SOURCE))
    task = load(edited("Be brief", "Be long").replace("Solve", "Say"), "second.py")
    evalckpt.evaluate(path, [1], task, ignore=["PROMPT", "helper"])
    assert len(records(path, "output")) == 1


@pytest.mark.parametrize(
    "edit", [("Be brief", "Be long"), ("Solve:", "Say:"), ("You add.", "Add"), ("0.5", "0.7")]
)
@pytest.mark.parametrize("style", ["plain", "fancy"])
def test_a_refusal_does_not_offer_to_ignore_code_a_prompt_or_sampling(path, load, edit, style):
    evalckpt.evaluate(path, [1], load(SOURCE))
    with pytest.raises(ConfigMismatch) as raised:
        evalckpt.evaluate(path, [1], load(edited(*edit).replace("plain", style), "second.py"))
    assert "ignore=" not in str(raised.value)


def test_a_changed_scorer_says_why_and_a_new_library_gives_a_note(attempt, capsys, monkeypatch):
    def scorer(limit):
        return lambda example, output: len(pydantic.VERSION + output) < limit

    attempt(rows(2), scorers={"s": scorer(1)})
    monkeypatch.setattr(pydantic, "__version__", "99.0")
    assert attempt(rows(2), scorers={"s": scorer(99)}).summary()["s"].mean == 1
    printed = capsys.readouterr().err
    assert "'s' has changed, and scores again: limit in" in printed and attempt.calls == []
    assert f"pydantic has gone from {pydantic.VERSION} to 99.0" in printed


def test_what_a_run_was_seen_to_change_is_state_although_the_code_hides_the_write(path):
    seen, prompt = [], ["a"]

    def task(n):
        (lambda: seen)().append(n)
        return prompt[0]

    for size in (1, 2):
        evalckpt.evaluate(path, range(size), task)
    assert seen == [0, 1]
    prompt[0] = "b"
    with pytest.raises(ConfigMismatch, match=r"settings:\n  task: prompt\[0\][^\n]*\nIts"):
        evalckpt.evaluate(path, range(2), task)


def test_a_value_that_is_too_large_is_reported_and_many_objects_all_count(path, capsys):
    @dataclasses.dataclass
    class Shot:
        text: str

    shots, huge = [Shot(str(n)) for n in range(5000)], [0] * 3_000_000
    evalckpt.evaluate(path, [1], lambda n: len(shots) + len(huge))
    assert (
        "huge in tests/dependencies/test_inspection.py is not followed" in capsys.readouterr().err
    )
    assert len(records(path, "run")[0]["task"]) < 400
    shots[-1].text = "edited"
    with pytest.raises(ConfigMismatch, match="shots"):
        evalckpt.evaluate(path, [1], lambda n: len(shots) + len(huge))


@pytest.mark.slow
def test_a_notebook_that_has_run_a_task_resumes_it_and_notices_edits(tmp_path):
    (tmp_path / "rules.md").write_text("a")
    (tmp_path / "late.py").write_text("SUFFIX = '!'")
    define = "def task(e):\n    import late\n    CALLS.append(STAMP)\n"
    define += "    return client.ask(e) + open(NAME + e[1:]).read() + late.SUFFIX"
    cells = [
        "import evalckpt, time, re\nCALLS, NAME = [], 'rules.md'\nSTAMP = str(time.time())",
        "class Client:\n    def ask(self, e): return re.sub('x', 'y', e)\nclient = Client()",
        define,
        "def go():\n    try: evalckpt.evaluate('run', list('ab'), task)\n"
        "    except evalckpt.ConfigMismatch as error: return str(error).split('\\n')[1]",
        "assert go() is None and go() is None and len(CALLS) == 2",
        "STAMP = str(time.time())",
        define,
        "assert go() is None and len(CALLS) == 2",
        "open('rules.md', 'w').write('b')\nassert 'rules.md' in go()",
        "open('rules.md', 'w').write('a')\nClient.ask = lambda self, e: e",
        "assert 'client.ask' in go()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(records(tmp_path / "run", "output")) == 2
