"""A Python task that drafts and revises, with a model as judge. Each call is paid for once.

It needs an OpenAI-compatible server; scripts/serve-model starts a small one.
"""

import argparse

import evalckpt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--base-url", default="http://127.0.0.1:8080/v1")
parser.add_argument("--model", default="distilgpt2")
arguments = parser.parse_args()


def chat(prompt: str) -> evalckpt.Chat:
    return evalckpt.Chat(arguments.model, prompt, base_url=arguments.base_url, max_tokens=32)


DRAFT = chat("{question}")
REVISE = chat("Say this in one short sentence: {draft}")
JUDGE = chat("Reference: {reference}\nAnswer: {answer}\nDo they agree? Reply yes or no.")

EXAMPLES = [
    {"question": "What is the capital of France?", "reference": "Paris"},
    {"question": "Which planet is nearest to the Sun?", "reference": "Mercury"},
    {"question": "What do bees make?", "reference": "Honey"},
]


def answer(example: dict[str, str]) -> str:
    draft = DRAFT(example).value  # After a crash, this comes from the log.
    return REVISE({"draft": draft}).value


def agrees(example: dict[str, str], output: str) -> evalckpt.Score:
    reply = JUDGE({"reference": example["reference"], "answer": output})
    words = reply.value.lower().replace(",", " ").replace(".", " ").split()
    verdict = next((word == "yes" for word in words if word in ("yes", "no")), None)
    return evalckpt.Score(verdict, explanation=reply.value)


run = evalckpt.evaluate(
    "runs/judged", EXAMPLES, answer, scorers={"agrees": agrees}, inputs=["question"], retries=4
)
print(run)
