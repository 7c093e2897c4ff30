"""An eval on a plain SDK, which swallows errors. The environment can edit its parser."""

import os

import openai

import evalckpt

SUFFIX = os.environ.get("SUFFIX", "")
client = openai.OpenAI(max_retries=0)


def task(word):
    try:
        reply = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": word}], temperature=0
        )
    except openai.APIError:
        return None
    return reply.choices[0].message.content + SUFFIX


prices = {"m": {"input": 1, "output": 2}}
evalckpt.evaluate("run", ["a", "b", "down"], task, key=str, prices=prices, on_change="update")
