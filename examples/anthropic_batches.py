"""Anthropic's batch API, at half price. Stop it at any time, and run it again to collect.

It needs `pip install anthropic` and ANTHROPIC_API_KEY.
"""

from typing import Any

import anthropic

import evalckpt

MODEL = "claude-haiku-4-5"
QUESTIONS = ["What is the capital of France?", "What do bees make?", "What is 7 times 8?"]

client = anthropic.Anthropic(max_retries=0)  # The SDK's retries could submit a batch twice.


def submit(questions: dict[str, str]) -> str:
    requests: list[Any] = [
        {
            "custom_id": request_id,
            "params": {
                "model": MODEL,
                "max_tokens": 256,
                "messages": [{"role": "user", "content": question}],
            },
        }
        for request_id, question in questions.items()
    ]
    try:
        return client.messages.batches.create(requests=requests).id
    except anthropic.APIStatusError as error:
        if error.status_code not in (400, 401, 402, 403, 404, 413, 429):
            raise  # After any other error, the batch may exist.
        seconds = error.response.headers.get("retry-after", "")
        raise evalckpt.NotAccepted(
            str(error),
            retry=error.status_code == 429,
            after=int(seconds) if seconds.isdigit() else None,
        ) from error


def collect(batch_id: str) -> dict[str, Any] | None:
    if client.messages.batches.retrieve(batch_id).processing_status != "ended":
        return None
    # A request that expired or was cancelled is left out, so evalckpt sends it again.
    outputs: dict[str, Any] = {}
    for line in client.messages.batches.results(batch_id):
        if line.result.type == "succeeded":
            message = line.result.message
            text = "".join(part.text for part in message.content if part.type == "text")
            outputs[line.custom_id] = evalckpt.Output(text, usage=message.usage)
        elif line.result.type == "errored":
            outputs[line.custom_id] = RuntimeError(str(line.result.error))
    return outputs


# Anthropic's batches have no label to search by. If a batch's id is ever lost, the run stops and
# says how to fill in `lost=`.
task = evalckpt.Batch(submit, collect, max_requests=100_000, max_bytes=200_000_000, lost={})
print(evalckpt.evaluate("runs/anthropic", QUESTIONS, task))
