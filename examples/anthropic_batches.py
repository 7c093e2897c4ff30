"""Anthropic's batch API, at half price. Stop it at any time, and run it again to collect.

It needs `pip install anthropic` and ANTHROPIC_API_KEY.
"""

from typing import Any

import anthropic

import evalckpt

MODEL = "claude-haiku-4-5"
QUESTIONS = ["What is the capital of France?", "What do bees make?", "What is 7 times 8?"]

client = anthropic.Anthropic(max_retries=0)  # A retry of its own could submit a batch twice.


def submit(questions: dict[str, str]) -> str:
    requests: list[Any] = [
        {
            "custom_id": ticket,
            "params": {
                "model": MODEL,
                "max_tokens": 256,
                "messages": [{"role": "user", "content": question}],
            },
        }
        for ticket, question in questions.items()
    ]
    return client.messages.batches.create(requests=requests).id


def collect(batch_id: str) -> dict[str, Any] | None:
    if client.messages.batches.retrieve(batch_id).processing_status != "ended":
        return None
    outputs: dict[str, Any] = {}  # One that expired or was cancelled is left out, and sent again.
    for line in client.messages.batches.results(batch_id):
        if line.result.type == "succeeded":
            message = line.result.message
            text = "".join(part.text for part in message.content if part.type == "text")
            outputs[line.custom_id] = evalckpt.Output(text, usage=message.usage)
        elif line.result.type == "errored":
            outputs[line.custom_id] = RuntimeError(str(line.result.error))
    return outputs


# These batches carry no label to find them by. If an id is ever lost, the run stops and says how
# to fill in `lost=`.
task = evalckpt.Batch(submit, collect, max_requests=100_000, max_bytes=200_000_000, lost={})
print(evalckpt.evaluate("runs/anthropic", QUESTIONS, task))
