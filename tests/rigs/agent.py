"""The example in examples/agent, copied so that it can be edited."""

import os
import shutil

import evalckpt
from tests.rigs.needs import ROOT
from tests.rigs.processes import finish

EDITS = [
    ("agent.py", "reply.strip()", "reply.strip().rstrip('.')"),
    ("agent.py", "as a number alone", "in dollars"),
    ("agent.py", '"distilgpt2"', '"another"'),
    ("judge.py", "THRESHOLD = 7", "THRESHOLD = 10"),
]


class Agent:
    def __init__(self, script, url):
        shutil.copytree(ROOT / "examples/agent", script.folder, dirs_exist_ok=True)
        self.path = script.folder / "runs/agent"
        self._script = script
        self._environment = os.environ | {"OPENAI_BASE_URL": url, "PYTHONDONTWRITEBYTECODE": "1"}
        self._runs = []

    def start(self):
        return self._script.start(env=self._environment)

    def run(self, edit=None):
        if edit:
            file, old, new = self._script.folder / edit[0], *edit[1:]
            assert old in file.read_text()
            file.write_text(file.read_text().replace(old, new))
        self.said = finish(self.start()).stderr
        self._runs.append(evalckpt.open_run(self.path))
        assert self._runs[-1].counts.done == 4, self.said
        return self._runs[-1]

    def outputs_before(self, key):
        return [run[key].output for run in self._runs[:-1]]
