"""Calls of openai's client to a server that answers at once: bare, recorded and replayed."""

import json
import multiprocessing
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
from workload import Example, Workload, is_correct

import evalckpt
from evalckpt.recording import price_table

PORT = 38417  # vcrpy matches a request by its address, so that must be the same in each process.
work = Workload()
case = work.case
SOLUTIONS = {example["question"]: example["solution"] for example in work.examples}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # One write for each reply, which no delayed acknowledgement can hold up.

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        question = body["messages"][-1]["content"]
        message = {"role": "assistant", "content": SOLUTIONS[question]}
        usage = {"prompt_tokens": len(question), "completion_tokens": len(message["content"])}
        reply = {"id": "c", "object": "chat.completion", "created": 1, "model": body["model"]}
        reply["choices"] = [{"index": 0, "message": message, "finish_reason": "stop"}]
        data = json.dumps(reply | {"usage": usage | {"total_tokens": sum(usage.values())}}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_: object) -> None:
        pass


with HTTPServer(("127.0.0.1", PORT), Handler) as server:
    multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True).start()
client = openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="made-up")


def ask(example: Example) -> str:
    messages = [
        {"role": "system", "content": "Solve the problem, and end with A: and the number."},
        {"role": "user", "content": example["question"]},
    ]
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, temperature=0)
    return reply.choices[0].message.content


def mended(example: Example) -> str:
    return ask(example).strip()


def bare() -> int:
    return sum(is_correct(example, ask(example)) for example in work.examples)


def evaluate(task=ask, **keywords) -> int:
    keywords |= {"key": "id", "progress": False, "record": case.option != "unrecorded"}
    run = evalckpt.evaluate(case.folder, work.examples, task, **keywords)
    if run.counts.done != case.examples:
        sys.exit(repr(run))
    return run.counts.done


def update() -> int:
    return evaluate(mended, on_change="update", offline=True)


def with_cassette(mode: str) -> int:
    import vcr

    matched = ["method", "uri", "body"]
    with vcr.use_cassette(f"{case.folder}/calls.yaml", record_mode=mode, match_on=matched):
        return bare()


# Imports are outside the times.
ask(work.examples[0])
client.close()
client = openai.OpenAI(base_url=client.base_url, api_key="made-up")
price_table.load_table()
jobs = {"bare": bare, "evaluate": evaluate, "update": update}
jobs |= {"vcr_record": lambda: with_cassette("all"), "vcr_replay": lambda: with_cassette("none")}
work.measure(jobs[case.do])
