"""The project's code is followed inside the objects of real frameworks.

No request is recorded here, so only inspection can notice an edit.
"""

import json
import os
import shutil
import textwrap
from unittest import mock

import pytest

from tests.rigs.preloaded import Preloaded
from tests.rigs.processes import Script, finish
from tests.rigs.programs import QUIET

pytestmark = [pytest.mark.slow, pytest.mark.posix]

LIBRARIES = """
    langgraph.prebuilt langchain_core.language_models.fake_chat_models pydantic_ai
    pydantic_ai.models.test dspy dspy.utils agents
""".split()
# The second run is inspected after the first has used the objects, or has found nothing to do.
ENDING = """
import json
def task(question):
    note("call")
    return ask(question)
try:
    for path in "first", "second", "first":
        run = evalckpt.evaluate(path, ["a", "b"], task)
        assert not run.counts.failed
except evalckpt.ConfigMismatch as error:
    print(json.dumps(str(error)), flush=True)
else:
    print('""', flush=True)
os._exit(0)
"""
PROGRAMS = {
    "LangChain": """
        import pydantic
        from langchain_core.callbacks import BaseCallbackHandler
        from langchain_core.language_models.fake_chat_models import FakeListChatModel
        from langchain_core.output_parsers import PydanticOutputParser
        class Answer(pydantic.BaseModel):
            text: str = pydantic.Field(description="The answer")
        class Watcher(BaseCallbackHandler):
            def __init__(self):
                self.calls, self.seen, self.most = 0, [], 500
            def on_llm_end(self, response, **more):
                print("a reply")
                self.calls += 1
                self.seen.append(response)
                assert self.calls < self.most
        def ending(mark):
            return lambda text: text + mark
        model = FakeListChatModel(responses=['{"text": "x"}'] * 3, callbacks=[Watcher()])
        chain = model | PydanticOutputParser(pydantic_object=Answer) | (lambda one: one.text)
        chain = (chain | ending("!") | ending("?")).with_retry()
        def ask(question):
            return chain.invoke(question)
    """,
    "LangGraph": '''
        import typing, uuid
        from langchain_core.tools import tool
        from langgraph.checkpoint.memory import MemorySaver
        from langgraph.graph import StateGraph
        from langgraph.prebuilt import ToolNode
        STYLE = "plain"
        class State(typing.TypedDict):
            text: str
        @tool
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        def draft(state):
            """Writes a draft."""
            return {"text": state["text"] + STYLE}
        def route(state):
            return "tools" if state["text"] == "rare" else "__end__"
        builder = StateGraph(State).add_node(draft).add_node("tools", ToolNode([search]))
        builder.set_entry_point("draft").add_conditional_edges("draft", route)
        graph = builder.compile(checkpointer=MemorySaver())
        def ask(question):
            config = {"configurable": {"thread_id": str(uuid.uuid4())}}
            return graph.invoke({"text": question}, config)["text"]
    ''',
    "pydantic-ai": '''
        import pydantic, pydantic_ai
        class Answer(pydantic.BaseModel):
            text: str = pydantic.Field(description="The answer")
        agent = pydantic_ai.Agent("test", output_type=Answer)
        @agent.tool_plain
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        @agent.instructions
        def rules():
            return "Be careful."
        def ask(question):
            return agent.run_sync(question).output.text
    ''',
    "DSPy": '''
        import dspy
        from dspy.utils import DummyLM
        class Shouting(dspy.ChatAdapter):
            def format_task_description(self, signature):
                return "NOW"
        replies = [{"reasoning": "r", "plan": "p", "answer": "x"}] * 20
        dspy.configure(lm=DummyLM(replies), adapter=Shouting())
        class Solve(dspy.Signature):
            """Be careful."""
            question: str = dspy.InputField()
            answer: str = dspy.OutputField(desc="The answer")
        class Solver(dspy.Module):
            def __init__(self):
                super().__init__()
                self.think = dspy.ChainOfThought(Solve)
            def forward(self, question):
                return self.think(question=question.lower())
        solver = Solver()
        def ask(question):
            return solver(question=question).answer
    ''',
    "Agents SDK": '''
        import agents
        @agents.function_tool
        def search(query: str) -> str:
            """Search the web."""
            return "page one"
        @agents.input_guardrail
        def guard(context, agent, text):
            return agents.GuardrailFunctionOutput(None, "secret" in text)
        helper = agents.Agent("Helper", tools=[search])
        agent = agents.Agent("Solver", handoffs=[agents.handoff(helper)], input_guardrails=[guard])
        def ask(question):
            return agent.clone().name
    ''',
}


def start(preloaded, folder, source):
    """Return the refusal, if any, and the number of calls."""
    script = Script(folder)
    script.write(textwrap.dedent(source) + ENDING)
    before = len(script.calls)
    done = finish(preloaded.start(script))
    assert "not followed" not in done.stderr
    return json.loads(done.stdout.splitlines()[-1]), len(script.calls) - before


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    root = tmp_path_factory.mktemp("frameworks")

    def again(name, folder, old="", new=""):
        if not (root / name).exists():
            (root / name).mkdir()
            assert start(preloaded, root / name, PROGRAMS[name]) == ("", 4)
        assert old in PROGRAMS[name]
        shutil.copytree(root / name, folder, dirs_exist_ok=True)
        return start(preloaded, folder, PROGRAMS[name].replace(old, new))

    quiet = mock.patch.dict(os.environ, QUIET, DSPY_CACHEDIR=str(root / "cache"))
    with quiet, Preloaded(*LIBRARIES) as preloaded:
        yield again


@pytest.mark.parametrize(
    ("name", "old", "new", "named"),
    [
        ("LangChain", "The answer", "A guess", "chain.Answer"),
        ("LangChain", "500", "400", "chain.Watcher.most"),
        ("LangChain", "one.text", "one.text[:1]", "code of chain.<lambda>"),
        ("LangChain", '"?"', '"."', "mark"),
        ("LangGraph", "page one", "page two", "code of graph.search"),
        ("LangGraph", "Search the web", "Search books", "graph.search.__doc__"),
        ("LangGraph", "plain", "fancy", "STYLE"),
        ("LangGraph", "rare", "odd", "code of graph.route"),
        ("pydantic-ai", "page one", "page two", "code of agent.search"),
        ("pydantic-ai", "Search the web", "Search books", "agent.search.__doc__"),
        ("pydantic-ai", "Be careful", "Be quick", "code of agent.rules"),
        ("pydantic-ai", "The answer", "A guess", "agent.Answer"),
        ("DSPy", "Be careful", "Be quick", "solver.signature"),
        ("DSPy", "The answer", "A guess", "solver.signature"),
        ("DSPy", "NOW", "SOON", "code of dspy.settings.Shouting"),
        ("Agents SDK", "page one", "page two", "code of agent.search"),
        ("Agents SDK", "Search the web", "Search books", "agent.search.__doc__"),
        ("Agents SDK", "secret", "private", "code of agent.guard"),
    ],
)
def test_an_edit_inside_an_object_is_refused_by_name(again, tmp_path, name, old, new, named):
    refusal, calls = again(name, tmp_path, old, new)
    assert f"task: {named}" in refusal
    assert calls == 0


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        *((name, "", "") for name in PROGRAMS),
        ("LangChain", "a reply", "one more reply"),
        ("LangGraph", "Writes a draft", "Drafts"),
    ],
)
def test_use_a_log_message_and_a_nodes_docstring_are_no_edits(again, tmp_path, name, old, new):
    assert again(name, tmp_path, old, new) == ("", 0)
