from tools import TOOLS, Basket

import evalckpt

MODEL = "distilgpt2"
LAST_TURN = "Now give the price, as a number alone."
MAX_TURNS = 8

chat = evalckpt.Chat(MODEL, system="Fill the basket, then say what it costs.", max_tokens=32)


def parse(reply: str) -> str:
    return reply.strip()


def solve(example: dict[str, str]) -> str:
    basket = Basket()
    messages = [{"role": "user", "content": example["question"]}]
    for _ in range(MAX_TURNS):
        reply = chat.complete(messages, tools=TOOLS)  # saved as a step, keyed by the request
        messages.append(reply)
        if not reply.get("tool_calls"):
            break
        # Tool calls are not saved. They run again on a resume, which rebuilds the basket.
        messages += [basket.answer(call) for call in reply["tool_calls"]]
    else:
        raise evalckpt.GiveUp("turn limit")
    messages.append({"role": "user", "content": LAST_TURN})
    return parse(chat.complete(messages)["content"])
