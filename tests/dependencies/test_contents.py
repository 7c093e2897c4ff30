"""What is inside libraries' objects, on libraries that the tests install.

The classes of vLLM and llama.cpp are stand-ins, with the real ones' names and attributes.
"""

import importlib
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import jinja2
import pytest

import evalckpt
from evalckpt import ConfigMismatch
from evalckpt.dependencies import subjects
from evalckpt.dependencies.contents import Contents
from evalckpt.dependencies.findings import EarlierFindings, Findings, Reference, Shared
from evalckpt.dependencies.project import Project
from evalckpt.dependencies.subjects import Inspection, Subject
from evalckpt.store.settings import reconciliation

LIBRARIES = {
    "vllm": """
import msgspec
class Config:
    def __init__(self, **values):
        vars(self).update(values)
class LLM:
    def __init__(self, model, dtype="auto", commit=None, gpus=1):
        config = Config(model=model, tokenizer=model, dtype=dtype, generation_config="auto")
        config.hf_config = Config(_commit_hash=commit)
        self.llm_engine = Config(model_config=config, parallel_config=Config(size=gpus))
class SamplingParams(msgspec.Struct, dict=True):
    temperature: float = 1.0
    stop: list | None = None
class LoRARequest(msgspec.Struct):
    lora_name: str
    lora_path: str
""",
    "llama_cpp": """
class Llama:
    def __init__(self, model_path, lora_path=None, chat_format="llama-2", seed=0):
        self.model_path, self.lora_path, self.chat_format = model_path, lora_path, chat_format
        self._seed = self.n_tokens = seed
""",
    "framework": """
import dataclasses
class Box:
    def __init__(self, *held):
        self._held = {"all": [held]}
    def from_pretrained(path):
        pass
@dataclasses.dataclass
class Record:
    value: object
""",
}
CALLS = []


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    for name, content in ("one", b"1"), ("two", b"2"), ("moved", b"1"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.gguf").write_bytes(content)
    with mock.patch.dict(sys.modules), mock.patch.dict(subjects._changed_by_runs, clear=True):
        modules = map(importlib.import_module, LIBRARIES)
        yield {name: value for module in modules for name, value in vars(module).items()}


def task_with(model, parse=str):
    def ask(question):
        CALLS.append(question)
        return question * bool(model)

    return lambda question: parse(evalckpt.step("ask", ask, question))


def calls_of(task, on_change="refuse"):
    CALLS.clear()
    assert not evalckpt.evaluate("run", ["a"], task, on_change=on_change).counts.failed
    return len(CALLS)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("LLM('one')", "LLM('two')", "model.weights"),
        ("LLM('one')", "LLM('one', 'half')", "model.dtype"),
        ("LLM('org/a')", "LLM('org/b')", "model.weights"),
        ("LLM('org/a', commit='1')", "LLM('org/a', commit='2')", "model.weights"),
        ("SamplingParams()", "SamplingParams(stop=['.'])", "model.stop"),
        ("LoRARequest('a', 'one')", "LoRARequest('a', 'two')", "model.weights"),
        ("Llama('one/model.gguf')", "Llama('two/model.gguf')", "model.weights"),
        ("Llama('one/model.gguf')", "Llama('one/model.gguf', 'two/model.gguf')", "model.adapter"),
        ("Llama('one')", "Llama('one', chat_format='chatml')", "model.chat_format"),
        ("Box(Box(LLM('one')))", "Box(Box(LLM('two')))", "model.held.weights"),
    ],
)
def test_another_engine_is_refused_by_name_and_inherits_no_step(libraries, old, new, named):
    calls_of(task_with(eval(old, libraries)))
    with pytest.raises(ConfigMismatch, match=f"task: {named}"):
        calls_of(task_with(eval(new, libraries)))
    assert calls_of(task_with(eval(new, libraries)), "update") == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("LLM('one')", "LLM('moved', gpus=2)"),
        ("Llama('one/model.gguf')", "Llama('moved/model.gguf', seed=5)"),
    ],
)
def test_an_engines_path_device_and_progress_do_not_count(libraries, old, new):
    calls_of(task_with(eval(old, libraries)))
    assert calls_of(task_with(eval(new, libraries))) == 0


def test_a_large_file_of_weights_is_sampled_to_its_end(libraries):
    with open("large.gguf", "wb", buffering=0) as file:
        file.truncate(40 << 20)
        calls_of(task_with(libraries["Llama"]("large.gguf")))
        file.seek((40 << 20) - 1)
        file.write(b"1")
    with pytest.raises(ConfigMismatch, match=r"model\.weights"):
        calls_of(task_with(libraries["Llama"]("large.gguf")))


@contextmanager
def as_format_2():
    """Write a run that knows nothing of what is inside objects."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(reconciliation, "FORMAT", 2))
        for name in "add_to", "add_to_step":
            stack.enter_context(mock.patch.object(Contents, name))
        yield


@pytest.mark.parametrize("is_resumed_first", [False, True])
def test_an_earlier_step_is_inherited_until_the_model_changes(libraries, is_resumed_first):
    one, two = libraries["LLM"]("one"), libraries["LLM"]("two")
    with as_format_2():
        calls_of(task_with(one))
    if is_resumed_first:
        assert calls_of(task_with(one)) == 0
    assert calls_of(task_with(one, str.upper), "update") == 0
    assert calls_of(task_with(two, str.lower), "update") == 1
    assert calls_of(task_with(two, str.title), "update") == 0


def dependencies_of(task):
    return Inspection([Subject(task)], Project(), []).all_dependencies[0]


def test_only_what_cannot_be_vouched_for_is_named(libraries):
    box, record = libraries["Box"], libraries["Record"]
    model, flat, nested = libraries["LLM"]("one"), record(1), record([1])
    template, missing = jinja2.Template("{{ a }}"), libraries["Llama"]("gone.gguf")
    found = dependencies_of(lambda _: (model, flat, nested, template, missing, box.from_pretrained))
    assert sorted(name.split()[0] for name in found.opaque_objects) == ["missing", "nested", "what"]


def test_the_search_runs_no_code_and_ends_in_an_endless_object(libraries):
    class Watchful(libraries["Box"]):
        def __getattribute__(self, name):
            CALLS.append(name)
            return super().__getattribute__(name)

    def tool():
        return "found"

    loop = []
    loop.append(loop)
    wide = [[[SimpleNamespace() for _ in range(40)] for _ in range(40)] for _ in range(40)]
    box, large = libraries["Box"](loop, [Watchful([tool])]), libraries["Box"](wide)
    CALLS.clear()
    found = dependencies_of(lambda _: (box, large))
    assert any(label.startswith("code of box.tool") for label in found.labels.values())
    assert (CALLS, found.loud) == ([], [])


@pytest.mark.parametrize(("kind", "queued"), [(Findings, 1), (EarlierFindings, 0)])
def test_a_value_is_not_mistaken_for_a_holder_that_has_been_freed(kind, queued):
    found = kind(Shared(Project(), []), set(), [])
    found.read(Reference([], "temporary"))
    member = found.readings.pop().ref.member(None, "", ".member")
    found.read(member._replace(value=[]))
    assert len(found.readings) == queued
