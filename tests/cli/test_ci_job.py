"""The manual's GitHub Actions job, with each commit in a fresh checkout at another path."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from evalckpt.cli.main import main
from tests.rigs.model_server import ModelServer
from tests.rigs.needs import ROOT

PAGE = (ROOT / "docs/gate.md").read_text("utf-8")
APP = """
import json, urllib.request

def parse(reply):
    return reply.split()[{word}]

def answer(example):
    body = {{"model": "m", "messages": [{{"role": "user", "content": "{prompt}" + example["q"]}}]}}
    data, headers = json.dumps(body).encode(), {{"Content-Type": "application/json"}}
    request = urllib.request.Request("{url}/v1/chat/completions", data, headers)
    with urllib.request.urlopen(request) as response:
        return parse(json.load(response)["choices"][0]["message"]["content"])
"""


def block(language):
    return re.search(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)[1]


def run_job(checkout, cache):
    """Do what a runner does with the steps, and return whether the job passed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "GITHUB_STEP_SUMMARY": str(checkout / "summary.md")}
    has_passed = True
    for step in yaml.safe_load(block("yaml"))["jobs"]["eval"]["steps"]:
        uses, given = step.get("uses", ""), step.get("with", {})
        if not (has_passed or step.get("if") == "always()"):
            continue
        if "cache/restore" in uses and cache.exists():
            assert given["key"].startswith(given["restore-keys"])
            shutil.copytree(cache, checkout / given["path"], copy_function=shutil.copyfile)
        elif "cache/save" in uses:
            assert step["if"] == "always()"
            shutil.rmtree(cache, ignore_errors=True)
            shutil.copytree(checkout / given["path"], cache)
        elif "run" in step and not step["run"].startswith("pip install"):
            command = ["bash", "-ec", step["run"]]
            has_passed = not subprocess.run(command, cwd=checkout, env=environment).returncode
    return has_passed


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="The job runs on Linux.")
def test_a_commit_pays_only_for_the_requests_that_it_changes(tmp_path):
    rows = [json.dumps({"id": n, "q": f"Question {n}", "answer": "Answer"}) for n in range(8)]
    baseline = tmp_path / "baseline.csv"
    baseline.write_text("key,score.exact\n" + "".join(f"{n},False\n" for n in range(8)))

    def commit(name, word=0, prompt="Say: "):
        (checkout := tmp_path / name).mkdir()
        (checkout / "eval.toml").write_text(block("toml"))
        (checkout / "questions.jsonl").write_text("\n".join(rows))
        (checkout / "app.py").write_text(APP.format(word=word, prompt=prompt, url=server.url))
        shutil.copy(baseline, checkout)
        server.requests.clear()
        return run_job(checkout, tmp_path / "cache"), len(server.requests)

    with ModelServer() as server:
        assert commit("first") == (True, 8)
        columns = ["--columns", "key,status,score"]
        assert main(["export", str(tmp_path / "cache"), str(baseline), *columns]) == 0
        assert commit("unchanged") == (True, 0)
        assert commit("parser", word=2) == (False, 0)
        assert "The gate fails: exact is worse" in (tmp_path / "parser/summary.md").read_text()
        assert commit("prompt", prompt="Tell: ") == (True, 8)
