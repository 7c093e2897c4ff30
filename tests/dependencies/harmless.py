"""Edits that change no output, and so must cost no call."""

from tests.dependencies.matter import AGENT, DSPY, JINJA, LAZY, SAMPLER, SCHEMA, environment, main
from tests.rigs.edits import Case


def restarted(name, source, flag=""):
    return Case(name, {"main.py": source}, arguments=("", flag))


HARMLESS = [
    Case("a method that is never called", SAMPLER, [("sampler/chat.py", "a chat", "an LLM")]),
    Case("a client's time limit", SAMPLER, [("sampler/chat.py", "=60", "=600")]),
    Case("a model that is not chosen", SAMPLER, [("main.py", "large", "huge")]),
    Case("a report beside the prompt", SAMPLER, [("common.py", "<html>", "<body>")]),
    Case("a moved package", SAMPLER, moved=True),
    Case("a log line", AGENT, [("agent.py", "turn %d", "step %d")]),
    Case("a new print", AGENT, [("main.py", ": return", ":\n    print(e['id'])\n    return")]),
    Case("a template that is not used", JINJA, [("templates/unused.j2", "Hello", "Bye")]),
    Case("workers in a YAML file", JINJA, [("eval.yaml", "4", "16")]),
    Case("a comment in a YAML file", JINJA, [("eval.yaml", "model", "# cheap\nmodel")]),
    Case("moved templates", JINJA, moved=True),
    Case("a library's own code", DSPY, [("site-packages/minidspy.py", "pass", "x = 1")]),
    Case("a comment in a schema", SCHEMA, [("main.py", "class Reason", "# why\nclass Reason")]),
    Case("a function beside one imported late", LAZY, [("pkg/words.py", "return 1", "return 2")]),
    Case("a late import that has become early", LAZY, [("main.py", "def ", "import pkg\ndef ")]),
    Case("a function that has moved to a module", {
        "words.py": "def build(q): return 'a' + q",
        "main.py": "def build(q): return 'a' + q\ndef task(e): return build(e['question'])",
    }, [("main.py", "def build(q): return 'a' + q", "from words import build")]),
    Case("a moved project with its scripts in a folder", {"data/p.txt": "a", "main.py": """
        import os
        DATA = os.path.join(os.path.dirname(os.path.abspath(__file__)), "data")
        def task(e): return open(os.path.join(DATA, "p.txt")).read()
        """}, moved=True),
    Case("a flag that a helper does not read", {"main.py": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--model", default="small")
        parser.add_argument("--title")
        args = parser.parse_args()
        def ask(options, text): return [options.model, text]
        def task(e): return ask(args, e["question"])
        """}, arguments=("--title a", "--title b")),
    main("""
        def connect(**settings): return True
        def task(e): return connect(base_url="http://a:1/v1", api_key="one", timeout=5)
        """, '"http://a:1/v1", api_key="one", timeout=5', '"https://b", api_key="x", timeout=9',
        "an address, a key and a limit written into a call"),
    main("""
        class Client:
            def __init__(self): self.base_url, self.device, self.max_retries = "a:1", "cuda:0", 3
            def ask(self): return bool(self.base_url and self.device and self.max_retries)
        client = Client()
        def task(e): return client.ask()
        """, '"a:1", "cuda:0", 3', '"b:2", "cpu", 5', "where a client runs"),
    main("""
        import asyncio, time
        LIMIT, PAUSE_FOR = asyncio.Semaphore(4), 0.001
        async def task(e):
            async with LIMIT: await asyncio.sleep(PAUSE_FOR)
        """, "(4), 0.001", "(8), 0.002", "concurrency and a pause"),
    main("""
        import time
        class Bucket:
            def __init__(self, per_second): self.gap = 1 / per_second
            def wait(self): time.sleep(min(self.gap, 0) + self.gap * bool(self.gap))
        limiter = Bucket(500)
        def task(e): return limiter.wait()
        """, "500", "900", "a rate limiter"),
    main("""
        SHOW = False
        def task(e):
            if SHOW: print(e)
            return e["question"]
        """, "False", "True", "a flag that only prints"),
    main("""
        DOCS = {"q0": "a", "q1": "b", "q2": "c", "q3": "d"}
        def task(e): return DOCS[e["question"]]
        """, '"d"', '"d", "q4": "e"', "a new entry in a table that is looked up"),
    main("""
        NOTE = "Monday"
        def task(e): return bool(NOTE)
        KEYWORDS = {"ignore": ["NOTE"]}
        """, "Monday", "Tuesday", "an ignored value"),
    main("""
        def task(e): return bool(open("notes/a.md").read())
        KEYWORDS = {"ignore": ["notes"]}
        """, "a", "b", "an ignored folder", **{"notes/a.md": "a"}),
    main("""
        def task(e): return bool(open("rules.md").read())
        KEYWORDS = {"version": 1}
        """, "a", "b", "a file under a version", **{"rules.md": "a"}),
    main("def task(e): return bool(open('.env').read())", "1", "2", "a key in .env",
         **{".env": "KEY=1"}),
    environment("""
        import os
        K = os.environ["MY_API_KEY"]
        HEADERS = {"X-Auth": f"key={K}", "Accept": "text"}
        def task(e): return len(HEADERS) + bool(K)
        """, {"MY_API_KEY": "abc-1234567"}, {"MY_API_KEY": "xyz-7654321"}, "a key under any name"),
    environment("""
        import os
        def task(e): return all(map(os.getenv, ["HOME"])) and bool(
            os.getenv("CUDA_VISIBLE_DEVICES") + os.getenv("LOCAL_RANK") + os.getenv("VLLM_HOST"))
        """, {"CUDA_VISIBLE_DEVICES": "0", "LOCAL_RANK": "0", "VLLM_HOST": "a"},
        {"CUDA_VISIBLE_DEVICES": "1", "LOCAL_RANK": "1", "VLLM_HOST": "b"}, "another node"),
    restarted("names that are new at each start", """
        import os, random, tempfile, time, uuid
        RUN = f"run-{uuid.uuid4().hex[:6]}"
        NAME, BEGAN, ME = RUN + ".txt", time.monotonic(), os.getpid()
        WORK, TAG = tempfile.mkdtemp(dir="."), random.randint(0, 10**9)
        META = {"began": time.strftime("%c") + str(time.time()), "model": "small"}
        def task(e): return all([RUN, NAME, BEGAN, ME, WORK, TAG + 1, dict(META)])
        """),
    restarted("a closure over a name that is new at each start", """
        import time
        def make():
            now = time.time()
            tag = f"run-{now}"
            return lambda e: bool(tag)
        task = make()
        """),
    restarted("a dataclass with an id of its own", """
        import dataclasses, time, uuid
        @dataclasses.dataclass
        class Job:
            name: str = dataclasses.field(default_factory=lambda: str(uuid.uuid4()))
            began: float = dataclasses.field(default_factory=time.perf_counter)
        job = Job()
        def task(e): return len(dataclasses.asdict(job))
        """),
    restarted("state that a helper, a method and a scorer share", """
        import sys
        class Meter:
            def __init__(self): self.by_model, self.last, self.total = {}, None, 0
            def add(self, model):
                self.by_model.setdefault(model, []).append(1)
                self.last, self.total = model, self.total + 1
        meters, seen, traces = [Meter()], [], {}
        def note(into, item): into.append(item)
        def task(e):
            for meter in meters: meter.add(e["question"])
            note(seen, e)
            traces[e["id"]] = len(seen) + meters[0].total
            return e["question"]
        SCORERS = {"s": lambda e, output: traces.get(e["id"], 1) > 0}
        if sys.argv[1:]: task({"id": 9, "question": "warm up"})
        """, "--warm-up"),
    restarted("a model that is loaded on first use", """
        import functools, sys
        class Task:
            pipe = None
            @functools.cached_property
            def tokenizer(self): return [len(sys.modules)]
            def __call__(self, e):
                if self.pipe is None: self.pipe = {"loaded": len(sys.modules)}
                return bool(self.pipe and self.tokenizer)
        task = Task()
        if sys.argv[1:]: task({})
        """, "--warm-up"),
    restarted("a cache on disk", """
        import json, os
        def task(e):
            try: replies = json.load(open("replies.json"))
            except FileNotFoundError: replies = {}
            with open("partial", "w") as file: json.dump({**replies, e["question"]: 1}, file)
            os.replace("partial", "replies.json")
            return e["question"]
        """),
    restarted("a file that a subprocess writes", """
        import subprocess
        def task(e):
            subprocess.run(f"echo {e['question']} > printed.txt", shell=True)
            return open("printed.txt").read()
        """),
    restarted("a solution that the task writes and a scorer reads", """
        import pathlib
        def task(e): return pathlib.Path("solution.py").write_text(e["question"])
        SCORERS = {"s": lambda e, output: len(pathlib.Path("solution.py").read_text())}
        """),
]
