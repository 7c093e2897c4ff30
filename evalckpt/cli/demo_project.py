"""The small project that `evalckpt demo` writes to a folder, runs and edits."""

EXAMPLES, WORKERS = 300, 8
MODEL = "stand-in (arithmetic with made-up slips; no real model)"
FILES = {
    "prompts.py": 'PROMPT = "What is {a} x {b}?"\n',
    "answers.py": "def parse(reply):\n    return reply.split()[-1]\n",
    "model.py": """
import random, re, threading, time

lock = threading.Lock()

def ask(key, prompt):
    with lock, open("calls", "a") as file:  # Calls are counted here, outside evalckpt.
        file.write(f"{key}\\n")
    time.sleep(0.04)
    a, b = map(int, re.findall(r"\\d+", prompt))
    dice = random.Random(a * b)
    return f"{a} x {b} is {a * b + 10 * (dice.random() < 0.2)}{dice.choice(['', '.'])}"
""",
    "main.py": f"""
import random, sys
import answers, evalckpt, model, prompts

def solve(example):
    reply = evalckpt.step("ask", model.ask, example["id"], prompts.PROMPT.format(**example))
    return answers.parse(reply)

def is_correct(example, output):
    return output == str(example["a"] * example["b"])

number = random.Random(0).randint
examples = [dict(id=n, a=number(11, 99), b=number(11, 99)) for n in range({EXAMPLES})]
try:
    run = evalckpt.evaluate(
        sys.argv[1], examples, solve, scorers=dict(correct=is_correct), key="id",
        config=dict(model={MODEL!r}), workers={WORKERS}, on_change=sys.argv[2],
    )
except evalckpt.ConfigMismatch as refusal:
    sys.exit(str(refusal))
print(run.recovery.restored)
""",
}
EDITED_PROMPT = 'PROMPT = "Think it through. What is {a} x {b}?"\n'
MENDED_PARSER = "def parse(reply):\n    return reply.split()[-1].rstrip('.')\n"
