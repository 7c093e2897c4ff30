"""An eval whose settings count by other rules now than they did in format 2."""

import sys

import prompts  # noqa: F401

import evalckpt

MAX_TOKENS_PER_TURN = 100
API_MAX_RETRY = 3
TIME_LIMIT = 5
ROUNDS = 7
SETTINGS = {"model": "small", "tokens_per_chunk": 50, "max_retry": 2}
STAGES = [{"max_calls_per_episode": 11}]


def send(*args, **settings):
    with open("calls.log", "a") as log:
        log.write("call\n")
    return repr([args, settings])


def ask(number):
    from prompts import PROMPT

    given = MAX_TOKENS_PER_TURN, bool(API_MAX_RETRY), len(SETTINGS), STAGES
    return send(PROMPT, number, given, tokens_per_turn=13, calls_per_episode=ROUNDS)


def task(number):
    return evalckpt.step("ask", ask, number).strip()


def judge(number, output):
    return len(evalckpt.step("judge", lambda: send(number, TIME_LIMIT, timeout=9))) + 0


evalckpt.evaluate("run", [0, 1], task, key=int, scorers={"judge": judge}, on_change=sys.argv[1])
