"""An agent and a judge. The runs beside this folder were written with each of `make.AGENT_RUNS`."""

import os

import evalckpt

SUFFIX = os.environ["SUFFIX"]
PRICE = {"input": 1, "output": 2}
chat = evalckpt.Chat("m", system="Be brief.", batch="BATCH" in os.environ, price=PRICE)


def talk(question):
    messages = [{"role": "user", "content": question}]
    messages += [chat.complete(messages), {"role": "user", "content": f"{question}, surely?"}]
    return chat.complete(messages)["content"]


def task(question):
    answer = evalckpt.step("talk", talk, question)
    if question == "hard":
        raise evalckpt.GiveUp("turn limit")
    return answer + SUFFIX * (question == "b")


def judge(question, output):
    return evalckpt.Score(True, chat.complete(f"is {output} right?")["content"])


rerun = {"rerun": True, "only": ["a"]} if os.environ.get("RERUN") else {}
examples, scorers = ["a", "b", "hard"], {"judge": judge}
evalckpt.evaluate("run", examples, task, scorers=scorers, key=str, on_change="update", **rerun)
