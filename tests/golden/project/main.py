"""A project of several files. The runs beside this folder were written by running it."""

import functools
import math

import pandas
import prompts
import pydantic
from llm import Client

import evalckpt

MAX_TOKENS = 256
client = Client({"model": "small"})
judge_client = Client({"model": "large"})


class Question(pydantic.BaseModel):
    question: str
    source: pydantic.HttpUrl

    @functools.cached_property
    def words(self):
        return self.question.split()


def task(example):
    return client.ask(prompts.build(example["question"]))[-MAX_TOKENS:]


def judge(example, output):
    return len(judge_client.ask(output)) > 9


scorers = {"judge": evalckpt.Scorer(judge, config={"cache": "redis://me:made-up@cache/0"})}
keywords = {"scorers": scorers, "config": {"db": "postgres://me:made-up@db/x"}}

models = [Question(question=f"{n} + {n}", source="http://example.com/") for n in range(3)]
assert models[0].words
print(evalckpt.evaluate("run/models", models, task, inputs=["question"], **keywords).counts)

frame = pandas.DataFrame({"question": ["a", "b"], "note": ["x", math.nan]})
print(evalckpt.evaluate("run/frame", frame, task, **keywords).counts)
