"""Edits that change outputs or scores, in the styles of real eval code."""

from tests.rigs.edits import Case

SAMPLER = {"sampler/__init__.py": "", "sampler/base.py": """
    class SamplerBase:
        __prefix = "v1"
        def _pack(self, role, content): return {"role": role, "content": self.__prefix + content}
        def __call__(self, messages): return [self._pack("system", "Be kind."), *messages]
    """, "sampler/chat.py": """
    from .base import SamplerBase
    class ChatSampler(SamplerBase):
        def __init__(self, model, temperature=0.5, timeout=60):
            self.model, self.temperature, self.timeout = model, temperature, timeout
        def __call__(self, messages):
            return [self.model, self.temperature, super().__call__(messages)]
        def describe(self): return "a chat model"
    """, "common.py": """
    QUERY = "Answer this: {question}"
    def format_question(row): return QUERY.format(**row)
    def make_report(results): return "<html>"
    """, "main.py": """
    import common
    from sampler.chat import ChatSampler
    MODELS = {"a": ChatSampler("small"), "b": ChatSampler("large")}
    class Eval:
        def __call__(self, sampler):
            def fn(row): return sampler([sampler._pack("user", common.format_question(row))])
            return fn
    task = Eval()(MODELS["a"])
    """}

AGENT = {"tools.py": '''
    TOOLS = {}
    def tool(function):
        TOOLS[function.__name__] = function
        return function
    @tool
    def search(query):
        """Looks things up."""
        return "found " + query
    @tool
    def add(query):
        """Adds."""
        return len(query)
    ''', "agent.py": """
    import logging
    from dataclasses import dataclass, field
    from tools import TOOLS
    log = logging.getLogger(__name__)
    @dataclass
    class State:
        turns: int = 0
        notes: list = field(default_factory=list)
    class Agent:
        max_turns = 2
        def run(self, question):
            state = State()
            while state.turns < self.max_turns:
                name = ["search", "add"][state.turns % 2]
                log.debug("turn %d", state.turns)
                state.notes.append(TOOLS[name](question))
                state.turns += 1
            return [[f.__doc__ for f in TOOLS.values()], state.notes]
    """, "main.py": """
    from agent import Agent
    def task(e): return Agent().run(e["question"])
    """}

JINJA = {
    "templates/ask.j2": "{% include 'rules.j2' %} {{ q }}", "templates/rules.j2": "Be brief.",
    "templates/unused.j2": "Hello", "eval.yaml": "model: small\nworkers: 4\nstop: [END]\n",
    "main.py": """
    import jinja2, pathlib, yaml
    HERE = pathlib.Path(__file__).parent
    config = yaml.safe_load((HERE / "eval.yaml").read_text())
    env = jinja2.Environment(loader=jinja2.FileSystemLoader(HERE / "templates"))
    env.filters["loud"] = lambda text: text.upper()
    TAIL = env.from_string("{% if n == 1 %}one{% else %}many{% endif %} {{ 'go' | loud }}")
    def request(settings, text): return {**settings, "prompt": text, "workers": None}
    def task(e):
        text = env.get_template("ask.j2").render(q=e["question"]) + TAIL.render(n=e["id"])
        return request(config, text)
    """}

DSPY = {"site-packages/minidspy.py": """
    class Signature: pass
    class Field:
        def __init__(self, desc): self.desc = desc
    class Predict:
        def __init__(self, signature): self.signature = signature
        def __call__(self, **given): return [self.signature.__doc__, self.signature.style, given]
    class Module:
        def __call__(self, *args): return self.forward(*args)
    """, "main.py": '''
    import sys; sys.path.insert(0, "site-packages")
    import minidspy
    class Answer(minidspy.Signature):
        """Answer in one word."""
        style = "plain"
    class Program(minidspy.Module):
        def __init__(self): self.predict = minidspy.Predict(Answer)
        def forward(self, e): return self.predict(question=e["question"] + "?")
    task = Program()
    '''}

SCHEMA = {"main.py": '''
    from typing import Literal
    import pydantic
    class Reason(pydantic.BaseModel):
        text: str = pydantic.Field(description="Why so")
    class Verdict(pydantic.BaseModel):
        """A grade."""
        grade: Literal["good", "bad"]
        reasons: list[Reason] = []
    class Sampling(pydantic.BaseModel):
        top_p: float = 0.9
    sampling = Sampling(top_p=0.8)
    def task(e): return [Verdict.model_json_schema(), sampling.model_dump()]
    '''}

LAZY = {"pkg/__init__.py": "from .words import greeting", "pkg/words.py": """
    import os
    from . import style
    NAME = "world"
    def greeting(): return style.loud("hello " + NAME + os.getenv("SUFFIX", ""))
    def unused(): return 1
    """, "pkg/style.py": "def loud(text): return text.upper()", "main.py": """
    def task(e):
        import pkg
        return pkg.greeting()
    """}


def main(source, old, new, name, named="", **files):
    edits = [(next(iter(files), "main.py"), old, new)]
    return Case(name, {"main.py": source, **files}, edits, named=named)


def environment(source, before, after, name, named=""):
    return Case(name, {"main.py": source}, environments=(before, after), named=named)


MATTER = [
    Case("a parent's method", SAMPLER, [("sampler/base.py", "kind", "curt")]),
    Case("a private attribute of a class", SAMPLER, [("sampler/base.py", "v1", "v2")]),
    Case("a constructor's default", SAMPLER, [("sampler/chat.py", "0.5", "0.7")]),
    Case("another model from a table", SAMPLER, [("main.py", '["a"]', '["b"]')]),
    Case("a shared template", SAMPLER, [("common.py", "Answer", "Solve")], named="common.QUERY"),
    Case("a shared function", SAMPLER, [("common.py", "row)\n", "row) * 2\n")],
         named="common.format_question in common.py"),
    Case("a registered tool", AGENT, [("tools.py", "found", "got")]),
    Case("a tool's description", AGENT, [("tools.py", "Adds.", "Counts.")]),
    Case("a new tool", AGENT, [("tools.py", "@tool", "@tool\ndef quit(query): pass\n@tool")]),
    Case("an agent's turn limit", AGENT, [("agent.py", "= 2", "= 3")], named="max_turns"),
    Case("a dataclass's default", AGENT, [("agent.py", "= 0", "= 1")]),
    Case("an included template", JINJA, [("templates/rules.j2", "brief", "long")],
         named="templates/rules.j2"),
    Case("a YAML setting", JINJA, [("eval.yaml", "END", "STOP")], named='config["stop"]'),
    Case("a new YAML setting", JINJA, [("eval.yaml", "stop:", "seed: 1\nstop:")]),
    Case("a template's text in a string", JINJA, [("main.py", "many", "more")], named="TAIL"),
    Case("a template's logic in a string", JINJA, [("main.py", "n == 1", "n != 1")]),
    Case("a template's filter", JINJA, [("main.py", "upper", "title")]),
    Case("a signature's docstring", DSPY, [("main.py", "one word", "a sentence")]),
    Case("a signature's attribute", DSPY, [("main.py", "plain", "ornate")]),
    Case("a method that only a library calls", DSPY, [("main.py", '"?"', '"!"')]),
    Case("a nested schema's description", SCHEMA, [("main.py", "Why so", "Why not")]),
    Case("a schema's choices", SCHEMA, [("main.py", '"bad"', '"poor"')]),
    Case("a schema's docstring", SCHEMA, [("main.py", "A grade", "A mark")]),
    Case("a pydantic setting", SCHEMA, [("main.py", "0.8", "0.7")], named="sampling.top_p"),
    Case("a value in a package imported late", LAZY, [("pkg/words.py", "world", "all")]),
    Case("its sibling", LAZY, [("pkg/style.py", "upper", "title")], named="pkg/style.py"),
    Case("its variable", LAZY, environments=({}, {"SUFFIX": "!"}), named="$SUFFIX"),
    Case("another module with the same names", {
        "one.py": "P = 'a'\ndef build(q): return P + q",
        "two.py": "P = 'b'\ndef build(q): return P + q",
        "main.py": "from one import build\ndef task(e): return build(e['question'])",
    }, [("main.py", "one", "two")]),
    main("""
        import functools
        def retry(times):
            def decorate(function):
                def wrapper(*args, **kwargs): return [times, function(*args, **kwargs)]
                return wrapper
            return decorate
        class Client:
            system = "terse"
            @retry(3)
            @functools.cache
            def ask(self, text): return self.system + text
        client = Client()
        def task(e): return client.ask(e["question"])
        """, "terse", "long", "a method under two decorators"),
    main("""
        class Client:
            def __init__(self, model): self.model = model
            def ask(self): return self.model
        solver = Client("a"); critic = solver
        def task(e): return [solver.ask(), critic.ask()]
        """, "critic = solver", "critic = Client('b')", "one client that becomes two"),
    main("""
        class Client:
            def ask(self): return "terse"
        _client = None
        def client():
            global _client
            _client = _client or Client()
            return _client
        def task(e): return client().ask()
        """, "terse", "long", "a client made on first use"),
    main("""
        class Tools:
            def do_q(self): return 1
        tools = Tools()
        def task(e): return getattr(tools, "do_" + e["question"][0])()
        """, "return 1", "return 2", "a method found by name"),
    main("""
        import enum
        class Mode(enum.Enum):
            A, B = "plain", "ornate"
        MODE = Mode.A
        def task(e): return MODE.value
        """, "Mode.A", "Mode.B", "an enum"),
    main("""
        import pandas
        SHOTS = pandas.DataFrame({"q": ["a", None], "n": [1, 2]})
        def task(e): return SHOTS.head(2).to_csv()
        """, "[1, 2]", "[1, 3]", "a frame", "SHOTS"),
    main("""
        import numpy
        WEIGHTS = numpy.arange(9.0).reshape(3, 3).T
        def task(e): return float(WEIGHTS[2, 2])
        """, "arange(9.0)", "arange(1.0, 10)", "an array"),
    main("""
        import string
        class Prompts:
            @property
            def ask(self): return string.Template("Say $q")
        prompts = Prompts()
        def task(e): return prompts.ask.substitute(q=1)
        """, "Say", "Tell", "a property"),
    main("""
        import datetime
        SYSTEM = f"It is {datetime.date.today().year}. Be brief."
        def task(e): return SYSTEM
        """, "brief", "long", "the words around a date"),
    main("""
        import random
        random.seed(1); ORDER = random.randint(0, 10**9)
        def task(e): return ORDER
        """, "seed(1)", "seed(2)", "a seeded choice"),
    main("""
        RANK_PROMPT, DEVICE, LORA_RANK = "Rank these", "a phone", 8
        def task(e): return [RANK_PROMPT, DEVICE, LORA_RANK]
        """, "a phone", "a watch", "a name that only looks harmless"),
    main("""
        import time
        class Client:
            def __init__(self, name): self.name = name
        def save(): name = f"{time.time()}.json"; return name
        client = Client("small".upper())
        def task(e): return client.name
        """, "small", "large", "a name that another function makes from the clock"),
    main("""
        import subprocess
        CHECKS = "print(1)"
        def task(e):
            with open("program.py", "w") as file: file.write("")
            with open("program.py", "a") as file: file.write(CHECKS)
            return subprocess.check_output(["cat", "program.py"], text=True)
        """, "print(1)", "print(2)", "what is appended to a program"),
    main("LORA_RANK = 8\ndef task(e): return LORA_RANK", "8", "16", "a rank of a matrix"),
    main("""
        stats = {"calls": 0, "model": "small"}
        def task(e):
            stats["calls"] += 1
            return stats["model"]
        """, "small", "large", "a setting beside a tally"),
    main("""
        DOCS = {"q0": "red", "q1": "b", "q2": "c", "q3": "d"}
        def task(e): return DOCS[e["question"]]
        """, "red", "blue", "an entry that is looked up"),
    main("""
        import types
        settings = types.SimpleNamespace(llm=types.SimpleNamespace(model="small"))
        def ask(llm): return llm.model
        async def task(e):
            llm = settings.llm
            return ask(llm)
        """, "small", "large", "a setting that is passed on", "settings.llm.model"),
    environment("""
        from os import environ
        def setting(name): return environ.get(name, "none")
        def task(e): return setting("STYLE")
        """, {}, {"STYLE": "plain"}, "a variable that was unset", "$STYLE"),
    environment("""
        import os
        NAMES = ["STYLE", "TONE"]
        def task(e): return {name: os.environ.get(name) for name in NAMES}
        """, {}, {"TONE": "dry"}, "a variable from a list", "$TONE"),
    main("""
        import pydantic
        def task(e):
            class Verdict(pydantic.BaseModel):
                grade: int
            return Verdict.model_json_schema()
        """, "grade: int", "grade: str", "a schema inside the task"),
    main("""
        import functools
        @functools.singledispatch
        def show(value): return ""
        @show.register
        def _(value: str): return value.upper()
        def task(e): return show(e["question"])
        """, "upper", "title", "a function that is chosen by type"),
    main("""
        REGION, HOST = "Europe", "Alice"
        def task(e): return [REGION, HOST]
        """, "Europe", "Asia", "a region of the world"),
    environment("""
        import os
        def task(e): return "THINK" in os.environ
        """, {"THINK": ""}, {}, "a variable that is only asked for"),
    main("""
        import functools
        @functools.cache
        def prompt(): return open("prompt.txt").read()
        def task(e): return prompt()
        prompt()
        """, "a", "b", "a file that was cached before the run", **{"prompt.txt": "a"}),
    main("""
        import asyncio
        def load(name): return open(name + ".md").read()
        async def task(e):
            return await asyncio.get_running_loop().run_in_executor(None, load, "rules")
        KEYWORDS = {"workers": 2}
        """, "a", "b", "a file read on another thread", "rules.md", **{"rules.md": "a"}),
    main("""
        import concurrent.futures as futures, multiprocessing
        def task(e): return [open(n + ".md").read() for n in ["rules"]]
        pool = futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork"))
        KEYWORDS = {"executor": pool}
        """, "a", "b", "a file read in a worker", "rules.md", **{"rules.md": "a"}),
    main("""
        import functools
        EXAMPLES = [{"id": n, "doc": "ab"[n // 2]} for n in range(4)]
        load = functools.cache(lambda name: open(f"docs/{name}.txt").read())
        def task(e): return load(e["doc"])
        """, "1", "3", "a cached file of two examples", **{"docs/a.txt": "1", "docs/b.txt": "2"}),
    main("""
        def task(e): return 1
        SCORERS = {"s": lambda e, output: len(open(f"gold/{e['id'] % 1}.txt").read())}
        """, "1", "22", "a scorer's file that one example seems to name", **{"gold/0.txt": "1"}),
    main("""
        import subprocess
        def task(e): return subprocess.check_output(["cat", "rules/a.md"], text=True)
        KEYWORDS = {"watch": ["rules"]}
        """, "a", "b", "a watched folder", "rules (changed)", **{"rules/a.md": "a"}),
]
