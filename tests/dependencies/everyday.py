"""Edits that people make between two runs. Each task returns what it would have sent."""

from tests.rigs.edits import Case

MATTER = [
    Case("a prompt in the script", {"main.py": """
        PROMPT = "Answer: {}"
        def task(e): return PROMPT.format(e["question"])
        """}, [("main.py", "Answer:", "Think, then answer:")]),
    Case("a prompt imported by name", {"prompts.py": 'PROMPT = "Answer: {}"', "main.py": """
        from prompts import PROMPT
        def task(e): return PROMPT.format(e["question"])
        """}, [("prompts.py", "Answer:", "Solve:")]),
    Case("a prompt read through its module", {"prompts.py": 'PROMPT = "Answer: {}"', "main.py": """
        import prompts
        def task(e): return prompts.PROMPT.format(e["question"])
        """}, [("prompts.py", "Answer:", "Solve:")]),
    Case("a function in another module", {"prompts.py": """
        def build(question): return "Answer: " + question
        """, "main.py": """
        from prompts import build
        def task(e): return build(e["question"])
        """}, [("prompts.py", "Answer:", "Solve:")]),
    Case("a client class in another module", {"llm.py": """
        class Client:
            def ask(self, text): return ["You are terse.", text]
        """, "main.py": """
        from llm import Client
        client = Client()
        def task(e): return client.ask(e["question"])
        """}, [("llm.py", "terse", "thorough")]),
    Case("a module imported inside the task", {"prompts.py": """
        def build(question): return "Answer: " + question
        """, "main.py": """
        def task(e):
            from prompts import build
            return build(e["question"])
        """}, [("prompts.py", "Answer:", "Solve:")]),
    Case("a dict of settings", {"main.py": """
        CONFIG = {"model": "small", "temperature": 0.0}
        def task(e): return [CONFIG["model"], e["question"]]
        """}, [("main.py", "small", "large")]),
    Case("a list of few-shot examples", {"main.py": """
        SHOTS = [("1 + 1", "2"), ("2 + 2", "4")]
        def task(e): return "".join(f"{q} = {a}; " for q, a in SHOTS) + e["question"]
        """}, [("main.py", ', ("2 + 2", "4")', "")]),
    Case("a dataclass of settings", {"main.py": """
        from dataclasses import dataclass
        @dataclass
        class Settings:
            model: str = "small"
            temperature: float = 0.0
        settings = Settings(temperature=0.2)
        def task(e): return [settings.model, settings.temperature, e["question"]]
        """}, [("main.py", "0.2", "0.9")]),
    Case("a command-line flag", {"main.py": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--model")
        args = parser.parse_args()
        def task(e): return [args.model, e["question"]]
        """}, arguments=("--model small", "--model large")),
    Case("a token limit", {"main.py": """
        MAX_TOKENS = 256
        def task(e): return [MAX_TOKENS, e["question"]]
        """}, [("main.py", "256", "2048")]),
    Case("a flag that chooses the prompt", {"main.py": """
        USE_COT = False
        def task(e): return e["question"] + (" Think first." if USE_COT else "")
        """}, [("main.py", "False", "True")]),
    Case("a prompt file read by the task", {"prompt.txt": "Answer: {}", "main.py": """
        from pathlib import Path
        def task(e): return Path("prompt.txt").read_text().format(e["question"])
        """}, [("prompt.txt", "Answer:", "Solve:")]),
    Case("a prompt file read once and cached", {"prompt.txt": "Answer: {}", "main.py": """
        import functools
        @functools.cache
        def prompt():
            with open("prompt.txt") as file: return file.read()
        def task(e): return prompt().format(e["question"])
        KEYWORDS = {"workers": 2}
        """}, [("prompt.txt", "Answer:", "Solve:")]),
    Case("a settings file loaded at the start", {
        "eval.json": '{"sampling": {"top_p": 0.9}}', "main.py": """
        import json
        settings = json.load(open("eval.json"))
        def task(e): return [settings["sampling"], e["question"]]
        """}, [("eval.json", "0.9", "0.5")]),
    Case("a model named in the environment", {"main.py": """
        import os
        def task(e): return [os.environ["MODEL"], e["question"]]
        """}, environments=({"MODEL": "small"}, {"MODEL": "large"})),
    Case("a list of tools on a task object", {"main.py": """
        class Agent:
            def __init__(self, tools): self.tools = tools
            def __call__(self, e): return [self.tools, e["question"]]
        task = Agent([{"name": "search"}])
        """}, [("main.py", '"search"', '"browse"')]),
    Case("a compiled pattern", {"main.py": """
        import re
        PATTERN = re.compile("[0-9]")
        def task(e): return PATTERN.findall(e["question"])
        """}, [("main.py", "[0-9]", "[a-z]")]),
    Case("a scorer's helper in another module", {"grading.py": """
        def normalise(text): return text.strip()
        """, "main.py": """
        from grading import normalise
        def task(e): return e["question"].upper()
        SCORERS = {"correct": lambda e, output: normalise(output) == e["question"]}
        """}, [("grading.py", "strip", "lower")]),
    Case("a judge's rubric file", {"rubric.md": "Be strict.", "main.py": """
        def task(e): return e["question"]
        def judge(e, output): return len(open("rubric.md").read())
        SCORERS = {"judge": judge}
        """}, [("rubric.md", "strict", "generous")]),
    Case("a file that one example names", {
        "pages/0.txt": "red", "pages/1.txt": "blue", "main.py": """
        EXAMPLES = [{"id": n, "page": f"pages/{n}.txt"} for n in range(2)]
        def task(e): return open(e["page"]).read()
        """}, [("pages/1.txt", "blue", "green")]),
]

HARMLESS = [
    Case("a comment in another module", {"prompts.py": """
        def build(question): return "Answer: " + question
        """, "main.py": """
        from prompts import build
        def task(e): return build(e["question"])
        """}, [("prompts.py", "def build", "# Builds the prompt.\ndef build")]),
    Case("a function beside the one in use", {"utils.py": """
        def build(question): return "Answer: " + question
        def plot(run): return "bars"
        """, "main.py": """
        import utils
        def task(e): return utils.build(e["question"])
        """}, [("utils.py", "bars", "lines")]),
    Case("a flag that the task does not read", {"main.py": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--model")
        parser.add_argument("--jobs", type=int)
        args = parser.parse_args()
        def task(e): return [args.model, e["question"]]
        KEYWORDS = {"workers": args.jobs}
        """}, arguments=("--model small --jobs 1", "--model small --jobs 4")),
    Case("a setting that the task does not read", {"main.py": """
        CONFIG = {"model": "small", "plot_title": "Monday"}
        def task(e): return [CONFIG["model"], e["question"]]
        """}, [("main.py", "Monday", "Tuesday")]),
    Case("a new key in the environment", {"main.py": """
        import os
        def task(e): return os.environ["OPENAI_API_KEY"] and e["question"]
        """}, environments=({"OPENAI_API_KEY": "one"}, {"OPENAI_API_KEY": "two"})),
    Case("a server on another port", {"main.py": """
        PORT = 8000
        def task(e): return f"http://localhost:{PORT}/v1" and e["question"]
        """}, [("main.py", "8000", "8001")]),
    Case("another rank", {"main.py": """
        import os
        RANK = int(os.environ["RANK"])
        def task(e): return f"cuda:{RANK}" and e["question"]
        """}, environments=({"RANK": "0"}, {"RANK": "1"})),
    Case("a tally and a cache, filled by an earlier call", {"main.py": """
        import collections, sys
        tally, cache = collections.Counter(), {}
        def task(e):
            tally["calls"] += 1
            return cache.setdefault(e["question"], e["question"].upper())
        if sys.argv[1:]: task({"question": "warm up"})
        """}, arguments=("", "--warm-up")),
    Case("a log that the task appends to", {"main.py": """
        def task(e):
            with open("calls.log", "a+") as log: log.write(e["question"])
            return e["question"]
        """}),
    Case("a scratch file for each example", {"main.py": """
        import pathlib, tempfile
        def task(e):
            with tempfile.TemporaryDirectory() as folder:
                file = pathlib.Path(folder, "answer.py")
                file.write_text(e["question"])
                return file.read_text()
        """}),
    Case("a moved project", {"prompt.txt": "Answer: {}", "main.py": """
        from pathlib import Path
        HERE = Path(__file__).resolve().parent
        def task(e): return (HERE / "prompt.txt").read_text().format(e["question"])
        """}, moved=True),
    Case("a prompt file saved again unchanged", {"prompt.txt": "Answer: {}", "main.py": """
        def task(e): return open("prompt.txt").read().format(e["question"])
        """}, [("prompt.txt", "Answer", "Answer")]),
    Case("a set of words", {"main.py": """
        STOP = {"a", "an", "the", "of", "to"}
        def task(e): return e["question"] in STOP
        """}, environments=({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})),
    Case("a log named after the time", {"main.py": """
        import datetime
        STAMP = datetime.datetime.now().isoformat()
        def task(e):
            with open(f"calls-{STAMP}.log", "a") as log: log.write(e["question"])
            return e["question"]
        """}),
    Case("a client with a session of its own", {"llm.py": """
        import threading, time, uuid
        class Client:
            def __init__(self):
                self.lock, self.calls, self.last_call = threading.Lock(), 0, time.time()
                self.session_id = uuid.uuid4()
            def ask(self, text):
                with self.lock: self.calls, self.last_call = self.calls + 1, time.time()
                return text.upper()
        """, "main.py": """
        from llm import Client
        client = Client()
        def task(e): return client.ask(e["question"])
        """}),
]
