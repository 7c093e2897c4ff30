"""A small open model behind llama.cpp. Replies vary with batching, so counts are checked."""

import socket
import sys
import urllib.request

import pytest

import evalckpt
from tests.rigs import needs
from tests.rigs.agent import EDITS, Agent
from tests.rigs.evals import counts
from tests.rigs.processes import finish, wait_until

pytestmark = pytest.mark.slow


WORKERS = 4


class Server:
    def __init__(self, script):
        if not (needs.ROOT / ".tools/model.gguf").exists():
            needs.absent("needs a model: run scripts/install-tools")
        self._script = script
        self._log = script.folder / "server.log"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/v1"
        self.start()

    def start(self):
        with self._log.open("a") as log:
            command = needs.ROOT / "scripts/serve-model", self._port
            self.process = self._script.spawn(*command, stdout=log, stderr=log)
        wait_until(self._is_ready)

    def _is_ready(self):
        assert self.process.poll() is None, self._log.read_text()
        try:
            return urllib.request.urlopen(self.url.replace("/v1", "/health")).status == 200
        except OSError:
            return False

    @property
    def requests(self):
        return self._log.read_bytes().count(b"launch_slot_")


@pytest.fixture
def server(script):
    return Server(script)


def test_forty_questions_outlive_a_killed_client_and_a_killed_server(script, server):
    command = [sys.executable, "-m", "evalckpt"]
    settings = [needs.ROOT / "examples/gsm8k.toml", "--data", needs.data("gsm8k/test.jsonl")]
    client = script.spawn(*command, "run", "run", *settings, "--base-url", server.url)
    wait_until(lambda: server.requests >= 12 or client.poll() is not None, 300)
    client.kill()
    assert finish(client, -9)

    client = script.spawn(*command, "resume", "run", "--retries", "0")
    wait_until(lambda: server.requests >= 26 or client.poll() is not None, 300)
    server.process.kill()
    assert "No answer from" in finish(client, 1).stderr

    server.start()
    assert "40 of 1,319 done, 0 failed" in script.evalckpt("resume", "run").stdout
    assert 40 <= server.requests <= 40 + 2 * WORKERS
    run = evalckpt.open_run(script.folder / "run")
    assert counts(run) == (1319, 40, 0, 1279) and run.summary()["number"].n == 40
    for result in run.filter(lambda result: result.status == "done").values():
        assert result.output and result.usage["completion_tokens"] > 0
        assert result.metadata["finish_reason"] in ("stop", "length")


def test_the_example_with_a_judge_pays_for_each_call_once(script, server):
    for _ in range(2):
        command = [sys.executable, needs.ROOT / "examples/judge.py", "--base-url", server.url]
        assert "3 of 3 done" in finish(script.spawn(*command)).stdout
        assert server.requests == 9
    run = evalckpt.open_run(script.folder / "runs/judged")
    assert all(result.explanations["agrees"] for result in run.values())


def test_the_agent_pays_only_for_what_each_edit_changes(script, server):
    agent = Agent(script, server.url)
    child = agent.start()
    wait_until(lambda: server.requests >= 5 or child.poll() is not None, 300)
    child.kill()
    assert finish(child, -9)
    first = agent.run()
    turns = sum(len(result.steps) for result in first.values())
    assert turns + 4 <= server.requests <= turns + 4 + 1
    for edit, task_requests in zip(EDITS, [0, 4, None, 0], strict=True):
        before, run = server.requests, agent.run(edit)
        if task_requests is None:
            task_requests = sum(len(result.steps) for result in run.values())
        changed = sum(run[key].output not in agent.outputs_before(key) for key in run)
        assert server.requests - before == task_requests + changed, edit


def test_lists_of_prompts_are_killed_and_resumed_in_another_size(script, server):
    command = [sys.executable, needs.ROOT / "examples/many_at_once.py", "--base-url", server.url]
    child = script.spawn(*command)
    wait_until(lambda: server.requests > 16 or child.poll() is not None, 300)
    child.kill()
    assert finish(child, -9)
    done = evalckpt.open_run(script.folder / "runs/many").counts.done
    assert "40 of 40 done" in finish(script.spawn(*command, "--batch-size", 5)).stdout
    assert done >= 16 and 40 <= server.requests <= 40 + 8
    assert all(r.output for r in evalckpt.open_run(script.folder / "runs/many").values())
