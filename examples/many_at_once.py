"""A model that takes many prompts in one call. Kill it and run it again: only the rest are sent.

It needs a server that takes a list of prompts, as vLLM and llama.cpp do; scripts/serve-model starts
a small one. With vLLM in the same process, the task is
`lambda prompts: [one.outputs[0].text for one in llm.generate(prompts)]`.
"""

import argparse

import openai

import evalckpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--base-url", default="http://127.0.0.1:8080/v1")
parser.add_argument("--batch-size", type=int, default=8)
arguments = parser.parse_args()

client = openai.OpenAI(base_url=arguments.base_url, api_key="unset", max_retries=0)


def complete(prompts: list[str]) -> list[str]:
    reply = client.completions.create(model="distilgpt2", prompt=prompts, max_tokens=16)
    # llama.cpp answers a list of prompts with a list of replies, and vLLM with one reply.
    replies = reply if isinstance(reply, list) else [reply]
    choices = [choice for one in replies for choice in one.choices]
    return [choice.text for choice in sorted(choices, key=lambda choice: choice.index)]


run = evalckpt.evaluate(
    "runs/many",
    [f"The number after {n} is" for n in range(40)],
    complete,
    scorers={"has a number": lambda prompt, output: any(map(str.isdigit, output))},
    batch_size=arguments.batch_size,
)
print(run)
