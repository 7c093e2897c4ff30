import re

import evalckpt

THRESHOLD = 7

judge = evalckpt.Chat("distilgpt2", max_tokens=8)


def is_right(example: dict[str, str], output: str) -> evalckpt.Score:
    question = f"The price is {example['answer']}. From 0 to 10, how right is this?\n{output}"
    reply = judge.complete(question)["content"]
    grade = re.search(r"\d+", reply)
    return evalckpt.Score(grade is not None and int(grade[0]) >= THRESHOLD, explanation=reply)
