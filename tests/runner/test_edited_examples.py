"""Examples that carry settings and credentials, and examples whose files are edited."""

import dataclasses

import pydantic
import pytest

import evalckpt
from evalckpt.records.example_credentials import ExampleCredentials
from tests.rigs.evals import counts

KEY, OTHER_KEY = "first-made-up-key", "second-made-up-key"


@dataclasses.dataclass
class Question:
    id: int
    api_key: str


class Settings(pydantic.BaseModel):
    key: pydantic.SecretStr


SHAPES = {
    "flat": lambda n, key: {"id": n, "api_key": key},
    "nested": lambda n, key: {"id": n, "settings": {"openaiApiKey": key, "temperature": 0.5}},
    "header": lambda n, key: {"id": n, "headers": {"Authorization": f"Bearer {key}"}},
    "token": lambda n, key: {"id": n, "token": f"hf_{key}"},
    "dataclass": Question,
    "secret type": lambda n, key: {"id": n, "settings": Settings(key=key)},
}


class Task:
    def __init__(self):
        self.given = []

    def __call__(self, example):
        self.given.append(example)
        return "answer"


def run(path, examples, **keywords):
    """Return the examples that the task was given."""
    evalckpt.evaluate(path, examples, task := Task(), version=1, **keywords)
    return task.given


def stored(path):
    return b"".join(file.read_bytes() for file in path.rglob("*") if file.is_file())


@pytest.mark.parametrize("key", ["id", None])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_credential_in_an_example_is_not_stored_and_changing_it_costs_nothing(path, shape, key):
    first, second = ([SHAPES[shape](n, text) for n in range(4)] for text in (KEY, OTHER_KEY))
    assert run(path, first, key=key, limit=3) == first[:3]
    assert run(path, iter(second), key=key) == second[3:]
    assert run(path, first, key=key) == []
    assert b"made-up" not in stored(path)


@pytest.mark.parametrize("given", [list, iter])
def test_errors_do_not_show_an_examples_credential(path, given):
    def refuse(example, *_):
        raise ValueError(f"{example['api_key']} is wrong")

    run(path, [{"id": 0, "api_key": KEY}])
    examples = given([{"id": n, "api_key": OTHER_KEY} for n in range(2)])
    done = evalckpt.evaluate(path, examples, refuse, version=1, scorers={"s": refuse})
    assert [r.error.message for r in done.results() if r.error] == ["********** is wrong"]
    assert b"made-up" not in stored(path)


def test_a_loop_stores_no_credential_of_an_example(path):
    for key, left in ((KEY, 2), (OTHER_KEY, 0)):
        with evalckpt.PerExampleCheckpointer(path) as checkpointer:
            examples = [{"id": n, "api_key": key} for n in range(3)]
            checkpointer.save(2, "answer", input=examples[2])
            pending = list(checkpointer.pending(examples, "id"))
            assert len(pending) == left
            for name, _ in pending:
                checkpointer.save(name, "answer")
    assert b"made-up" not in stored(path)


def test_words_that_begin_like_an_authorization_header_are_data(path):
    for text in ("Basic training", "Basic clearance"):
        examples = [{"id": 0, "authorization": text}]
        assert run(path, examples, key="id") == examples
        assert evalckpt.open_run(path)[0].input == examples[0]


@pytest.mark.parametrize("name", ["token", "secret", "password", "secret_key", "target_password"])
def test_a_field_that_is_only_named_like_a_credential_is_data(path, name):
    scorers = {"length": lambda example, output: len(example[name])}
    for word in ("banana", "plum"):
        examples = [{"id": n, name: word} for n in range(2)]
        assert run(path, examples, key="id", scorers=scorers) == examples
        result = evalckpt.open_run(path)[0]
        assert (result.input, result.scores) == (examples[0], {"length": len(word)})


def test_many_different_credentials_get_a_warning(path):
    with pytest.warns(UserWarning, match="many different values of 'api_key'"):
        run(path, [{"id": n, "api_key": f"key-{n}"} for n in range(30)])


@pytest.mark.parametrize("inputs", [None, ["id", "api_key"], ["id"]])
@pytest.mark.parametrize("key", ["id", None])
def test_examples_that_were_hashed_with_their_credentials_resume(path, monkeypatch, key, inputs):
    def start(text, **keywords):
        examples = [{"id": n, "api_key": text, "answer": 1} for n in range(4)]
        scorers = {"judge": evalckpt.Scorer(lambda e, _: judged.append(e) or 1, version=1)}
        return len(run(path, examples, key=key, inputs=inputs, scorers=scorers, **keywords))

    judged = []
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(ExampleCredentials, "hide", lambda _, fields: fields)
        assert start(KEY, limit=2) == 2
    assert [start(KEY, limit=3), start(OTHER_KEY), start(KEY), len(judged)] == [1, 1, 0, 4]


@pytest.mark.parametrize("key", ["id", None])
@pytest.mark.parametrize("given", [list, iter])
def test_a_start_that_redoes_most_examples_first_names_the_field(path, capsys, key, given):
    def start(parallel, last="?"):
        settings = {"parallel": parallel, "api_key": f"key-{parallel}"}
        examples = [{"id": n, "q": last if n == 4 else "?", "args": settings} for n in range(5)]
        said = []
        task = lambda _: said.append(capsys.readouterr().err)  # noqa: E731
        evalckpt.evaluate(path, given(examples), task, key=key, version=1, progress=None)
        return said

    start(1)
    assert "will run again" not in start(1, last="!")[0]
    assert "because the field 'args.parallel' has changed" in start(8, last="!")[0]
    assert start(1) == []


@pytest.mark.parametrize("given", [list, iter])
@pytest.mark.parametrize("selection", [{"limit": 1}, {"only": ["a"]}, {"shard": (0, 999)}])
def test_an_example_that_is_left_out_is_pending_once_its_file_is_edited(
    path, tmp_path, selection, given
):
    examples = [{"id": name, "file": str(tmp_path / name)} for name in "abc"]
    for name in "abc":
        (tmp_path / name).write_text("old")

    def start(**keywords):
        return evalckpt.evaluate(path, given(examples), read, key="id", repeats=2, **keywords)

    start()
    (tmp_path / "c").write_text("edited")
    assert counts(start(**selection)) == counts(evalckpt.open_run(path)) == (6, 4, 0, 2)
    assert [result.output for result in start().results()] == ["old"] * 4 + ["edited"] * 2


def read(example):
    with open(example["file"]) as file:
        return file.read()
